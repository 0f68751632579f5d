"""The compiled kernel in csrc/, where the install could build it and this processor can run it."""

import ctypes
import importlib.util
from collections.abc import Sequence
from ctypes import c_int, c_int32, c_int64, c_void_p
from enum import IntEnum
from functools import cache

import torch
from torch import Tensor

DTYPES = (torch.bfloat16, torch.float32)


class InstructionSet(IntEnum):
    """What the kernel runs on. With `NONE`, torch does its work."""

    NONE = 0
    AVX2 = 1
    AVX512 = 2


class KernelPool(ctypes.Structure):
    """`Pool` in low_rank.c. It holds addresses only, so its owner keeps those tensors alive."""

    _fields_ = (
        ("a", c_void_p),
        ("b", c_void_p),
        ("a_step", c_int64),
        ("b_step", c_int64),
        ("ranks", c_void_p),
        ("sizes", c_void_p),
        ("projections", c_int32),
        ("inputs", c_int32),
        ("is_bfloat16", c_int32),
    )


def kernel_runs(runs: Sequence[tuple[int, int, int]]) -> "ctypes.Array[c_int32]":
    """An array of `Run` in low_rank.c."""
    return (c_int32 * (3 * len(runs)))(*(number for run in runs for number in run))


@cache
def _library() -> ctypes.CDLL | None:
    spec = importlib.util.find_spec(f"{__package__}._kernels")
    if spec is None:
        return None
    # torch has loaded its OpenMP library by now, so the kernel runs on torch's own threads.
    library = ctypes.CDLL(spec.origin)
    library.add_low_rank.argtypes = (c_void_p, c_int64) * 2 + (c_void_p,) * 2 + (c_int,) * 3
    library.add_low_rank.restype = None
    return library


def best_instruction_set() -> InstructionSet:
    library = _library()
    return InstructionSet(library.best_instruction_set() if library else 0)


def add_low_rank(
    y: Tensor, x: Tensor, pool: KernelPool, runs: "ctypes.Array[c_int32]", instructions: InstructionSet
) -> None:
    """The caller has checked the types and shapes, as the kernel checks nothing."""
    library, width = _library(), x.element_size()
    assert library, "there is no instruction set without it"
    library.add_low_rank(
        y.data_ptr(),
        y.stride(0) * width,
        x.data_ptr(),
        x.stride(0) * width,
        ctypes.addressof(pool),
        runs,
        len(runs) // 3,
        torch.get_num_threads(),
        instructions,
    )
