"""Asks Linux for huge pages, as faulting memory in 4 KiB at a time costs more than reading what fills it.

All of it is advice: memory for which the kernel declines works as before.
"""

import ctypes
import mmap
import os
from collections.abc import Iterable

import numpy
import torch

_HUGE_PAGE = 2 * 2**20
# Linux's numbers. MADV_COLLAPSE came with Linux 6.1.
_MAP_FIXED, _MADV_COLLAPSE, _MADV_HUGEPAGE = 0x10, 25, 14
_libc = ctypes.CDLL(None, use_errno=True)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.mmap.restype = ctypes.c_void_p


def prefer_huge_pages(tensor: torch.Tensor) -> None:
    """For a tensor on the CPU that is about to be filled."""
    if tensor.nbytes >= _HUGE_PAGE:
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        _libc.madvise(start, tensor.data_ptr() + tensor.nbytes - start, _MADV_HUGEPAGE)


def prefer_huge_pages_for_model(tensors: Iterable[torch.Tensor]) -> None:
    """Also for the pages that a model's tensors share at their ends, as they lie side by side."""
    for tensor in tensors:
        if tensor.is_cpu and tensor.nbytes >= _HUGE_PAGE:
            start = tensor.data_ptr() // _HUGE_PAGE * _HUGE_PAGE
            length = tensor.data_ptr() + tensor.nbytes - start
            _libc.madvise(start, length + -length % _HUGE_PAGE, _MADV_HUGEPAGE)
            # malloc has written its header there, which has given that part small pages already.
            _libc.madvise(start, _HUGE_PAGE, _MADV_COLLAPSE)


def map_aligned(descriptor: int, offset: int, size: int, sharing: int) -> memoryview:
    """Maps bytes of a file so that its huge pages stay whole. The mapping ends with the last view of it.

    `sharing` is MAP_SHARED or MAP_PRIVATE. Unlike Python's own mapping of a file, it holds no descriptor.
    """
    lead = offset % _HUGE_PAGE
    length = lead + size + -(lead + size) % _HUGE_PAGE
    reserved = memoryview(mmap.mmap(-1, length + _HUGE_PAGE, mmap.MAP_PRIVATE))
    gap = -_address(reserved) % _HUGE_PAGE
    start, access = _address(reserved) + gap, mmap.PROT_READ | mmap.PROT_WRITE
    if _libc.mmap(start, length, access, sharing | _MAP_FIXED, descriptor, offset - lead) != start:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return reserved[gap + lead : gap + lead + size]


def make_huge(memory: memoryview) -> None:
    """For a part of a shared mapping whose content may be lost. By default it has small pages."""
    # The kernel collapses only what has a page already.
    numpy.asarray(memory)[::_HUGE_PAGE] = 0
    _libc.madvise(_address(memory), len(memory), _MADV_COLLAPSE)


def free_pages(memory: memoryview) -> None:
    """Frees a part of a shared mapping for every process. Pages that were copied on write stay."""
    _libc.madvise(_address(memory), len(memory), mmap.MADV_REMOVE)


def _address(memory: memoryview) -> int:
    return numpy.asarray(memory).ctypes.data
