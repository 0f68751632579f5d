"""Writes and reads the chunks of one rank, in parallel, with a checksum on each."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager
from typing import Protocol

import xxhash

from lorahost.checkpoint.manifest import Chunk, Manifest
from lorahost.errors import CheckpointError, StorageError, StorageUnavailable
from lorahost.storage import Storage
from lorahost.storage.folder import FolderStorage

# S3 gives one connection about 90 MB/s.
CONNECTIONS = 24
_WRITES_IN_FLIGHT = 8


class Destination(Protocol):
    """The memory that a rank's chunks are read into."""

    def receive(self, chunk: Chunk) -> AbstractContextManager[Sequence[memoryview]]:
        """Memory to read the chunk into. A block that ends without an error has delivered it."""


class ChunkCache(Protocol):
    """Chunks that were fetched before the loader asked for them."""

    def take(self, chunk: Chunk, targets: Sequence[memoryview]) -> bool: ...


def checksum(views: Iterable[bytes | memoryview]) -> str:
    hasher = xxhash.xxh3_64()
    for view in views:
        hasher.update(view)
    return hasher.hexdigest()


def reader_count(storage: Storage) -> int:
    if isinstance(storage, FolderStorage):
        return min(CONNECTIONS, 2 * (os.cpu_count() or 1))
    return CONNECTIONS


def read_chunk(storage: Storage, manifest: Manifest, chunk: Chunk, targets: Sequence[memoryview]) -> None:
    remedy = f"Copy that file again, or run {manifest.remedy}."
    # A second read tells damage on the way from damage at rest.
    for _ in range(2):
        try:
            storage.read_scattered(chunk.name, targets)
        except StorageUnavailable:
            raise
        except StorageError as error:
            raise CheckpointError(f"{error} {remedy}") from None
        if checksum(targets) == chunk.checksum:
            return
    raise CheckpointError(f"{storage.describe(chunk.name)} is damaged: its checksum is wrong. {remedy}")


def read_chunks(
    storage: Storage,
    manifest: Manifest,
    chunks: Sequence[Chunk],
    destination: Destination,
    prefetched: ChunkCache | None = None,
) -> None:
    def deliver(chunk: Chunk) -> None:
        with destination.receive(chunk) as targets:
            if not (prefetched and prefetched.take(chunk, targets) and checksum(targets) == chunk.checksum):
                read_chunk(storage, manifest, chunk, targets)

    for_each(chunks, deliver, reader_count(storage))


def for_each(chunks: Sequence[Chunk], action: Callable[[Chunk], None], threads: int) -> None:
    """Stops at the first failure."""
    pool = ThreadPoolExecutor(threads, "chunk")
    try:
        for finished in as_completed([pool.submit(action, chunk) for chunk in chunks]):
            finished.result()
    finally:
        pool.shutdown(cancel_futures=True)


def write_chunks(
    storage: Storage, chunks: Iterable[tuple[str, bytes]], written: Callable[[int], None]
) -> tuple[str, ...]:
    """Returns the checksums. Only a few chunks are in memory at once."""
    checksums = []
    pending: deque[Future[None]] = deque()
    with ThreadPoolExecutor(_WRITES_IN_FLIGHT, "chunk") as pool:
        for name, data in chunks:
            checksums.append(checksum([data]))
            pending.append(pool.submit(storage.write, name, data))
            if len(pending) == _WRITES_IN_FLIGHT:
                pending.popleft().result()
            written(len(data))
        for write in pending:
            write.result()
    return tuple(checksums)
