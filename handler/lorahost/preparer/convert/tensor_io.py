"""Reads an adapter's tensors from its local folder, running none of its code."""

import math
import mmap
import pickle
import struct
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from lorahost.adapters.prepared import peak_of
from lorahost.adapters.sources.file_names import is_indexed_file
from lorahost.adapters.text_files import read_json
from lorahost.checkpoint.safetensors_io import TensorRun, bytes_of, read_header, runs_of
from lorahost.errors import AdapterRefused, StorageError, StorageUnavailable, safe_repr
from lorahost.storage.folder import FolderStorage

MAX_TENSORS = 200_000
MAX_KEY_LENGTH = 512

_HUGE_PAGE = 2 * 2**20
# Tensors are read, checked and freed in runs of this size, which the processor's cache holds.
_RUN_BYTES = 4 * _HUGE_PAGE
# A file up to this size is read into the heap, which has most of those pages from the last adapter.
_LARGEST_ON_HEAP = 32 * 2**20
# The threads that read a larger one. Their time goes to page faults and copying, which need no GIL.
_READERS = 2
_WIDE_TYPES = (torch.float16, torch.bfloat16, torch.float32)
# torch's restricted unpickler lets whatever a damaged file trips over pass through.
_DAMAGED_PICKLE = (
    pickle.UnpicklingError, zipfile.BadZipFile, struct.error, RuntimeError, EOFError, OSError, ValueError,
    LookupError, TypeError, AttributeError, AssertionError, ArithmeticError, MemoryError,
)  # fmt: skip


def read_weights(path: Path, max_size: int) -> dict[str, Tensor]:
    """Reads a weights file into tensors of their own. Each is finite, and float16, bfloat16 or float32."""
    read = {".bin": _read_pickle, ".json": _read_indexed}.get(path.suffix, _read_safetensors)
    tensors = dict(read(path, max_size))
    if not tensors:
        raise AdapterRefused(
            f"{path.name} holds no tensors. Save the adapter again with save_pretrained, without "
            "replacing the model's state_dict."
        )
    return dict(sorted(tensors.items()))


def checked(key: str, tensor: Tensor, *, is_known_finite: bool = False) -> Tensor:
    if len(key) > MAX_KEY_LENGTH:
        raise AdapterRefused(f"The name {safe_repr(key)} is over {MAX_KEY_LENGTH} characters. Save it again.")
    if not tensor.is_floating_point() or tensor.dtype == torch.float4_e2m1fn_x2:
        raise AdapterRefused(
            f"{safe_repr(key)} has the type {tensor.dtype}. Save the adapter alone, in floats, unquantised."
        )
    if tensor.dtype not in _WIDE_TYPES:
        tensor = tensor.float()
    if not (is_known_finite or math.isfinite(peak_of(tensor))):
        raise AdapterRefused(
            f"{safe_repr(key)} holds NaN or infinity. Training diverged or overflowed: use an earlier "
            "checkpoint."
        )
    return tensor


def _read_safetensors(path: Path, max_size: int) -> Iterator[tuple[str, Tensor]]:
    storage = FolderStorage(path.parent, "adapter")
    try:
        spans = read_header(storage, path.name).tensors
        _check_count(len(spans), path)
        # A file that is read where it lies may have grown since it was listed.
        _check_size(size := sum(span.size for span in spans.values()), path, max_size)
        is_large, runs = size > _LARGEST_ON_HEAP, list(runs_of(spans, _RUN_BYTES))
        read = partial(_read_run, storage, path.name, is_large=is_large)
        with ThreadPoolExecutor(_READERS, "read") as pool:
            for tensors in pool.map(read, runs) if is_large else map(read, runs):
                yield from tensors.items()
    except StorageUnavailable:
        raise
    except StorageError as error:
        raise AdapterRefused(str(error).replace(storage.describe(path.name), path.name)) from None
    except RuntimeError:
        # An empty tensor may claim any extents, even ones whose product overflows.
        raise AdapterRefused(f"{path.name} describes a tensor that cannot exist. Save it again.") from None


def _read_run(storage: FolderStorage, name: str, run: TensorRun, *, is_large: bool) -> dict[str, Tensor]:
    if is_large and run.size >= _HUGE_PAGE:
        data = _in_huge_pages(run.size)
    else:
        data = bytes_of(torch.empty(run.size, dtype=torch.uint8))
    storage.read_into(name, data, run.offset)
    is_finite = _is_all_finite(run, data)
    return {key: checked(key, tensor, is_known_finite=is_finite) for key, tensor in run.views(data).items()}


def _is_all_finite(run: TensorRun, data: memoryview) -> bool:
    """Whether one pass over a whole run proves it finite. That spares small tensors a call each."""
    dtype, *others = {getattr(torch, span.dtype) for span in run.tensors.values()}
    if others or dtype not in _WIDE_TYPES or not run.size:
        return False
    return math.isfinite(peak_of(torch.frombuffer(data, dtype=dtype)))


def _in_huge_pages(size: int) -> memoryview:
    """Memory of its own, as faulting in small pages costs more than reading what fills them."""
    try:
        data = mmap.mmap(-1, size + -size % _HUGE_PAGE, mmap.MAP_PRIVATE)
    except OSError:
        raise MemoryError from None
    # Not every system has them.
    with suppress(AttributeError, OSError):
        data.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(data)[:size]


def _read_indexed(index: Path, max_size: int) -> Iterator[tuple[str, Tensor]]:
    """Reads the files that an index lists, each of which must hold just the tensors listed for it."""
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise AdapterRefused(f"{index.name} must have a `weight_map` from tensors to files. Save it again.")
    _check_count(len(files), index)
    missing, size = set(files), 0
    for name in sorted(set(files.values())):
        if not is_indexed_file(name) or not index.with_name(name).exists():
            raise AdapterRefused(
                f"{index.name} lists {safe_repr(name)}, which is not beside it. Copy all the files, named "
                "as in adapter_model-00001-of-00002.safetensors."
            )
        for key, tensor in _read_safetensors(index.with_name(name), max_size):
            if files.get(key) != name:
                raise AdapterRefused(
                    f"{name} has tensors that {index.name} does not list for it. Save it again."
                )
            _check_size(size := size + tensor.nbytes, index, max_size)
            missing.remove(key)
            yield key, tensor
    if missing:
        raise AdapterRefused(
            f"{index.name} lists {safe_repr(min(missing))}, which no file has. Save it again."
        )


def _read_pickle(path: Path, max_size: int) -> Iterator[tuple[str, Tensor]]:
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as records:
                _check_size(sum(record.file_size for record in records.infolist()), path, max_size)
        # Given a name, torch would pick another reader by the file's suffix.
        with path.open("rb") as file:
            loaded = torch.load(file, map_location="cpu", weights_only=True)
    except _DAMAGED_PICKLE:
        raise AdapterRefused(
            f"{path.name} is empty, is cut off, or holds Python objects other than tensors, which are "
            "never loaded. Copy it again, or save the adapter as safetensors."
        ) from None
    if not isinstance(loaded, dict) or not all(
        isinstance(k, str) and _is_dense(v) for k, v in loaded.items()
    ):
        raise AdapterRefused(f"{path.name} must map names to tensors. Save it with PEFT's save_pretrained.")
    _check_count(len(loaded), path)
    # Views can describe far more elements than the file stores.
    _check_size(sum(tensor.numel() * tensor.element_size() for tensor in loaded.values()), path, max_size)
    for key in sorted(loaded):
        tensor = loaded.pop(key).detach()
        # A copy, because a pickle's tensors may share elements. `checked` converts or refuses the others.
        yield key, checked(key, tensor.clone() if tensor.dtype in _WIDE_TYPES else tensor)


def _is_dense(value: object) -> bool:
    return (
        isinstance(value, Tensor) and value.layout == torch.strided and value.is_cpu and not value.is_nested
    )


def _check_count(count: int, path: Path) -> None:
    if count > MAX_TENSORS:
        raise AdapterRefused(f"{path.name} holds more than {MAX_TENSORS:,} tensors. Save the adapter alone.")


def _check_size(size: int, path: Path, max_size: int) -> None:
    if size > max_size:
        raise AdapterRefused(
            f"{path.name} expands to {size:,} bytes, more than option.max_adapter_size={max_size} allows. "
            "Raise that option."
        )
