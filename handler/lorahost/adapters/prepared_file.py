"""Writes tensors as a safetensors file, and hashes it meanwhile.

The bytes are those that the safetensors library writes. That library gives none of them before the file is
whole, so the file would have to be read again for its digest.
"""

import json
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from lorahost.adapters.checksums import FileHasher
from lorahost.checkpoint.safetensors_io import DTYPES, bytes_of

if TYPE_CHECKING:
    from torch import Tensor

# The library's order of tensors is this order of types, and then that of the names.
_ORDER = ("I64", "F32", "I32", "BF16", "F16", "U8")
_NAMES = {f"torch.{DTYPES[name][0]}": name for name in _ORDER}
# Small writes take small pages. Large pages are the first that a virtual machine gives back to its host,
# and so are often slow to get.
_BUFFER_BYTES = 2**18
# The writing thread is given batches of this size, and may fall this many behind the hash.
_BATCH_BYTES = 2**20
_MOST_WAITING = 8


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
    with path.open("wb", buffering=_BUFFER_BYTES) as file, ThreadPoolExecutor(1, "write") as writer:
        file.write(header)
        writes: deque[Future[None]] = deque()
        for batch in _batches(tensors, keys):
            writes.append(writer.submit(file.writelines, batch))
            hasher.update(batch)
            if len(writes) > _MOST_WAITING:
                writes.popleft().result()
        for write in writes:
            write.result()
    return hasher


def _batches(tensors: dict[str, "Tensor"], keys: list[str]) -> Iterator[list[memoryview]]:
    batch: list[memoryview] = []
    size = 0
    for key in keys:
        batch.append(bytes_of(tensors.pop(key).contiguous()))
        if (size := size + len(batch[-1])) >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch
