"""Prunes the CUDA fat binaries inside a shared library to one compute capability.

NVIDIA's `nvprune` does this for object files only, and refuses a linked library.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

# A fat binary starts with a magic number, a version and the size of its header, then its entries' size.
_SIGNATURE = struct.pack("<IHH", 0xBA55ED50, 1, 16)
_SIZE = struct.Struct("<Q")
# An entry starts with its kind, the sizes of its header and of its code, and its compute capability.
_ENTRY = struct.Struct("<H2xIQ12xI")
_PTX, _CUBIN = 1, 2


class _Entry(NamedTuple):
    kind: int
    capability: int
    content: bytes


def prune(library: bytes, capability: int) -> bytes:
    """The library with only the GPU code that `capability` (90 for 9.0) can run.

    Zeros take the place of the rest, so that no address changes and the file compresses well.
    """
    fatbins = list(_fatbins(library))
    # nvcc never writes an empty fat binary. One with nothing to keep gets the smallest entry that cannot run.
    unusable = [entry for _, _, entries in fatbins if not _needed(entries, capability) for entry in entries]
    placeholder = sorted(unusable, key=lambda entry: len(entry.content))[:1]
    pruned = bytearray(library)
    for start, size, entries in fatbins:
        kept = b"".join(entry.content for entry in _needed(entries, capability) or placeholder)
        pruned[start - _SIZE.size : start + size] = _SIZE.pack(len(kept)) + kept.ljust(size, b"\0")
    return bytes(pruned)


def _fatbins(library: bytes) -> Iterator[tuple[int, int, list[_Entry]]]:
    """Each fat binary that has entries: where they start, how many bytes they take, and the entries."""
    position = library.find(_SIGNATURE)
    while position >= 0:
        (size,) = _SIZE.unpack_from(library, position + len(_SIGNATURE))
        start = position + len(_SIGNATURE) + _SIZE.size
        if size:
            yield start, size, list(_entries(library, start, start + size))
        position = library.find(_SIGNATURE, start + size)


def _entries(library: bytes, position: int, end: int) -> Iterator[_Entry]:
    while position < end:
        kind, header, code, capability = _ENTRY.unpack_from(library, position)
        following = position + header + code
        if kind not in (_PTX, _CUBIN) or header < _ENTRY.size or following > end:
            raise ValueError(f"The fat binary's entry at byte {position} has an unknown layout.")
        yield _Entry(kind, capability, library[position:following])
        position = following


def _needed(entries: list[_Entry], capability: int) -> list[_Entry]:
    """What the driver chooses from: machine code of the same major version, or else PTX to compile."""
    older = [entry for entry in entries if entry.capability <= capability]
    cubins = [entry for entry in older if entry.kind == _CUBIN and entry.capability // 10 == capability // 10]
    return cubins or [entry for entry in older if entry.kind == _PTX]
