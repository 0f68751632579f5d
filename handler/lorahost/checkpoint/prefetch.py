"""Fetches chunks into shared memory while the server is still importing vLLM.

The memory is an anonymous file: a stop flag, then for each chunk the number of engines that have yet to take
it, then a place for each chunk.
The loader checks every checksum and falls back to the storage, so no race here can corrupt a weight.
"""

import mmap
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import zip_longest

from lorahost.checkpoint.chunks import CONNECTIONS, for_each
from lorahost.checkpoint.manifest import Chunk, Manifest
from lorahost.errors import StorageError
from lorahost.storage import Storage

_NAME = "lorahost-weights"
_STOP = 0


def create_shared_memory() -> tuple[int, str]:
    """A descriptor, and the path by which other processes on this machine open it."""
    descriptor = os.memfd_create(_NAME)
    return descriptor, f"/proc/{os.getpid()}/fd/{descriptor}"


def open_shared_memory(path: str) -> int | None:
    """None if this process cannot reach it, or if that path is something else."""
    try:
        return os.open(path, os.O_RDWR) if _NAME in os.readlink(path) else None
    except OSError:
        return None


class PrefetchedChunks:
    """The shared memory that the prefetch process fills with chunks, and the workers take them from."""

    def __init__(self, descriptor: int, manifest: Manifest) -> None:
        self._manifest = manifest
        self._descriptor = descriptor
        count = sum(len(rank.checksums) for rank in manifest.ranks)
        self._first = (count // mmap.PAGESIZE + 1) * mmap.PAGESIZE
        size = self._first + count * manifest.chunk_size
        os.ftruncate(descriptor, size)
        self._memory = mmap.mmap(descriptor, size)

    @classmethod
    def take_over(cls, path: str, manifest: Manifest) -> "PrefetchedChunks | None":
        """Stops the fetching. None if that path is not the shared memory."""
        if (descriptor := open_shared_memory(path)) is None:
            return None
        try:
            prefetched = cls(descriptor, manifest)
        except OSError:
            return None
        prefetched._memory[_STOP] = 1
        return prefetched

    def fill(self, storage: Storage, budget: int, ranks: slice = slice(None), engines: int = 1) -> None:
        """Fetches up to `budget` bytes of these ranks' chunks, each to be taken once by every engine."""

        def fetch(chunk: Chunk) -> None:
            if self._memory[_STOP]:
                return
            start = self._place(chunk)
            storage.read_into(chunk.name, memoryview(self._memory)[start : start + chunk.size])
            if self._memory[_STOP]:
                self._free(chunk)
            else:
                self._memory[1 + chunk.number] = min(engines, 255)

        by_turns = zip_longest(*map(self._manifest.chunks, self._manifest.ranks[ranks]))
        chunks = [chunk for turn in by_turns for chunk in turn if chunk]
        # The loader meets the same failure, and reports it.
        with suppress(StorageError):
            for_each(chunks[: budget // self._manifest.chunk_size], fetch, CONNECTIONS)

    def take(self, chunk: Chunk, targets: Sequence[memoryview]) -> bool:
        if not self._memory[1 + chunk.number]:
            return False
        position = self._place(chunk)
        for target in targets:
            position += os.preadv(self._descriptor, [target], position)
        # If two engines count down at once, the chunk is only freed later, when start-up ends.
        if (waiting := self._memory[1 + chunk.number] - 1) > 0:
            self._memory[1 + chunk.number] = waiting
        else:
            self._free(chunk)
        return True

    def close(self) -> None:
        self._memory.close()
        os.close(self._descriptor)

    def _place(self, chunk: Chunk) -> int:
        return self._first + chunk.number * self._manifest.chunk_size

    def _free(self, chunk: Chunk) -> None:
        self._memory[1 + chunk.number] = 0
        self._memory.madvise(mmap.MADV_REMOVE, self._place(chunk), self._manifest.chunk_size)
