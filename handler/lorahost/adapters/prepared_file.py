"""Writes tensors as a safetensors file, and hashes it meanwhile.

The bytes are those that the safetensors library writes. That library gives none of them before the file is
whole, so the file would have to be read again for its digest.
"""

import json
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from lorahost.adapters.checksums import FileHasher
from lorahost.checkpoint.safetensors_io import DTYPES, bytes_of

if TYPE_CHECKING:
    from torch import Tensor

# The library's order of tensors is this order of types, and then that of the names.
_ORDER = ("I64", "F32", "I32", "BF16", "F16", "U8")
_NAMES = {f"torch.{DTYPES[name][0]}": name for name in _ORDER}
_BATCH_BYTES = 4 * 2**20
_MOST_PIECES = os.sysconf("SC_IOV_MAX")


def write_hashed(path: Path, tensors: dict[str, "Tensor"], metadata: Mapping[str, str]) -> FileHasher:
    """Empties `tensors` as it goes, so that the file's pages take the place of theirs."""
    types = {key: _NAMES[str(tensor.dtype)] for key, tensor in tensors.items()}
    keys = sorted(tensors, key=lambda key: (_ORDER.index(types[key]), key))
    described: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for key in keys:
        start, end = end, end + tensors[key].nbytes
        described[key] = {"dtype": types[key], "shape": tensors[key].shape, "data_offsets": (start, end)}
    text = json.dumps(described, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    hasher = FileHasher(header)
    with path.open("wb", buffering=0) as file, ThreadPoolExecutor(1, "write") as writer:
        _write_all(file.fileno(), [memoryview(header)])
        for batch in _batches(tensors, keys):
            writing = writer.submit(_write_all, file.fileno(), batch)
            hasher.update(batch)
            writing.result()
    return hasher


def _batches(tensors: dict[str, "Tensor"], keys: list[str]) -> Iterator[list[memoryview]]:
    batch: list[memoryview] = []
    size = 0
    for key in keys:
        batch.append(bytes_of(tensors.pop(key).contiguous()))
        if (size := size + len(batch[-1])) >= _BATCH_BYTES or len(batch) == _MOST_PIECES:
            yield batch
            batch, size = [], 0
    yield batch


def _write_all(descriptor: int, pieces: list[memoryview]) -> None:
    written = os.writev(descriptor, pieces)
    # After a short write, the next one either goes on or gives the reason.
    for piece in pieces:
        rest, written = piece[written:], max(0, written - len(piece))
        while rest:
            rest = rest[os.write(descriptor, rest) :]
