"""Reads safetensors headers and tensors from any storage, without mapping the file."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, NamedTuple

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from lorahost.errors import MissingFile, StorageError, safe_repr
from lorahost.storage import Storage
from lorahost.text import json_object

if TYPE_CHECKING:
    from torch import Tensor

MAX_HEADER_BYTES = 32 * 2**20

# safetensors' name -> torch's name, and bytes an element
DTYPES = {
    "F64": ("float64", 8), "F32": ("float32", 4), "F16": ("float16", 2), "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1), "F8_E5M2": ("float8_e5m2", 1), "F8_E8M0": ("float8_e8m0fnu", 1),
    "I64": ("int64", 8), "I32": ("int32", 4), "I16": ("int16", 2), "I8": ("int8", 1),
    "U64": ("uint64", 8), "U32": ("uint32", 4), "U16": ("uint16", 2), "U8": ("uint8", 1), "BOOL": ("bool", 1),
}  # fmt: skip

_WIDTHS = dict(DTYPES.values())
_Extent = Annotated[int, Field(ge=0, lt=2**31)]


class TensorSpan(NamedTuple):
    """A tensor's type and shape, and where its bytes are in its file."""

    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int


@dataclass(frozen=True)
class SafetensorsHeader:
    """The checked header of a safetensors file."""

    tensors: dict[str, TensorSpan]
    metadata: dict[str, str]
    raw: bytes


class TensorRun(NamedTuple):
    """Consecutive tensors of a file, which are read together, and where their bytes are."""

    tensors: dict[str, TensorSpan]
    offset: int
    size: int

    def views(self, data: memoryview) -> dict[str, "Tensor"]:
        """The tensors, in the memory that the run was read into. It is freed with the last of them."""
        import torch

        tensors = {}
        for key, (name, shape, offset, size) in self.tensors.items():
            dtype, start = getattr(torch, name), offset - self.offset
            flat = torch.frombuffer(data[start : start + size], dtype=dtype) if size else None
            tensors[key] = torch.empty(shape, dtype=dtype) if flat is None else flat.view(shape)
        return tensors


class _Described(BaseModel):
    """One tensor's entry, as the header's JSON has it."""

    dtype: str
    shape: Annotated[tuple[_Extent, ...], Field(max_length=8)]
    data_offsets: tuple[int, int]


_TENSORS = TypeAdapter(dict[str, _Described])
_METADATA = TypeAdapter(dict[str, str])


def read_header(storage: Storage, name: str) -> SafetensorsHeader:
    subject = storage.describe(name)
    entry = storage.stat(name)
    if entry is None:
        raise MissingFile(f"{subject} does not exist.")
    if entry.size < 10:
        raise StorageError(f"{subject} is empty or cut off ({entry.size} bytes). Copy it again.")
    start = bytearray(min(entry.size, 2**16))
    storage.read_into(name, memoryview(start))
    if start.startswith(b"version https://git-lfs"):
        raise StorageError(f"{subject} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    end = 8 + int.from_bytes(start[:8], "little")
    if end > MAX_HEADER_BYTES:
        raise StorageError(f"{subject} is not a safetensors file, or its header is over 32 MiB.")
    if end > entry.size:
        raise StorageError(f"{subject} is cut off inside its header. Copy it again.")
    raw = start[:end] + bytes(max(0, end - len(start)))
    storage.read_into(name, memoryview(raw)[len(start) :], len(start))
    try:
        described = json_object(bytes(raw[8:]))
        metadata = _METADATA.validate_python(described.pop("__metadata__", None) or {})
        listed = _TENSORS.validate_python(described)
    except (ValueError, ValidationError):
        raise StorageError(f"{subject} has a damaged safetensors header. Save or copy it again.") from None

    tensors, position = {}, 0
    for key, item in sorted(listed.items(), key=lambda pair: pair[1].data_offsets):
        if item.dtype not in DTYPES:
            raise StorageError(f"{safe_repr(key)} in {subject} has the unknown type {safe_repr(item.dtype)}.")
        dtype, width = DTYPES[item.dtype]
        size = math.prod(item.shape) * width
        if item.data_offsets != (position, position + size):
            raise StorageError(f"{safe_repr(key)} in {subject} has offsets that do not fit its shape.")
        tensors[key] = TensorSpan(dtype, item.shape, end + position, size)
        position += size
    if end + position != entry.size:
        raise StorageError(
            f"{subject} is cut off or damaged: it has {entry.size:,} bytes and its header describes "
            f"{end + position:,}. Copy it again."
        )
    return SafetensorsHeader(tensors, metadata, bytes(raw))


def read_tensor(storage: Storage, name: str, span: TensorSpan) -> "Tensor":
    import torch

    tensor = torch.empty(span.shape, dtype=getattr(torch, span.dtype))
    storage.read_into(name, bytes_of(tensor), span.offset)
    return tensor


def runs_of(tensors: Mapping[str, TensorSpan], limit: int) -> Iterator[TensorRun]:
    """Cuts all of a file's tensors, in its order, into runs of one tensor or of at most `limit` bytes."""
    run: dict[str, TensorSpan] = {}
    start = size = 0
    for key, span in tensors.items():
        # The format lets a tensor start at any byte, and torch needs it aligned.
        if run and (size + span.size > limit or size % _WIDTHS[span.dtype]):
            yield TensorRun(run, start, size)
            run, size = {}, 0
        if not run:
            start = span.offset
        run[key], size = span, size + span.size
    if run:
        yield TensorRun(run, start, size)


def bytes_of(tensor: "Tensor") -> memoryview:
    """A writable view of a contiguous CPU tensor's memory."""
    import torch

    return (
        tensor.detach().view(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(bytearray())
    )
