"""Checksums that tell whether the cache's disk has damaged a prepared adapter.

A worker checks these and not the digest, as SHA-256 would take longer than all the rest of its reading.
They are no proof against forgery, so they are taken from the bytes that gave the digest, and never stored.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import xxhash


@dataclass(frozen=True)
class Checksums:
    """XXH3-128 of a file's header and of its tensors. They are apart so that no damaged header is parsed."""

    header: str
    tensors: str


class FileHasher:
    """Works out the digest and the checksums of a prepared adapter in one pass."""

    def __init__(self, header: bytes) -> None:
        self._digest, self._tensors = hashlib.sha256(header), xxhash.xxh3_128()
        self._header = xxhash.xxh3_128_hexdigest(header)

    def update(self, pieces: Iterable[bytes | memoryview]) -> None:
        for piece in pieces:
            self._digest.update(piece)
            self._tensors.update(piece)

    @property
    def digest(self) -> str:
        return self._digest.hexdigest()

    @property
    def checksums(self) -> Checksums:
        return Checksums(self._header, self._tensors.hexdigest())
