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
from lorahost.storage import Store
from lorahost.storage.folder import FolderStore

# S3 gives one connection about 90 MB/s.
CONNECTIONS = 24
_WRITES_IN_FLIGHT = 8


class Destination(Protocol):
    def receive(self, chunk: Chunk) -> AbstractContextManager[Sequence[memoryview]]:
        """Memory to read the chunk into. A block that ends without an error has delivered it."""


class Head(Protocol):
    """Chunks that were fetched ahead."""

    def take(self, chunk: Chunk, targets: Sequence[memoryview]) -> bool: ...


def checksum(views: Iterable[bytes | memoryview]) -> str:
    hasher = xxhash.xxh3_64()
    for view in views:
        hasher.update(view)
    return hasher.hexdigest()


def reader_count(store: Store) -> int:
    if isinstance(store, FolderStore):
        return min(CONNECTIONS, 2 * (os.cpu_count() or 1))
    return CONNECTIONS


def read_chunk(store: Store, manifest: Manifest, chunk: Chunk, targets: Sequence[memoryview]) -> None:
    mend = f"Copy that file again, or run {manifest.remedy}."
    # A second read tells damage on the way from damage at rest.
    for _ in range(2):
        try:
            store.read_scattered(chunk.name, targets)
        except StorageUnavailable:
            raise
        except StorageError as error:
            raise CheckpointError(f"{error} {mend}") from None
        if checksum(targets) == chunk.checksum:
            return
    raise CheckpointError(f"{store.describe(chunk.name)} is damaged: its checksum is wrong. {mend}")


def read_chunks(
    store: Store,
    manifest: Manifest,
    chunks: Sequence[Chunk],
    destination: Destination,
    ahead: Head | None = None,
) -> None:
    def deliver(chunk: Chunk) -> None:
        with destination.receive(chunk) as targets:
            if not (ahead and ahead.take(chunk, targets) and checksum(targets) == chunk.checksum):
                read_chunk(store, manifest, chunk, targets)

    for_each(chunks, deliver, reader_count(store))


def for_each(chunks: Sequence[Chunk], action: Callable[[Chunk], None], threads: int) -> None:
    """Stops at the first failure."""
    pool = ThreadPoolExecutor(threads, "chunk")
    try:
        for finished in as_completed([pool.submit(action, chunk) for chunk in chunks]):
            finished.result()
    finally:
        pool.shutdown(cancel_futures=True)


def write_chunks(
    store: Store, chunks: Iterable[tuple[str, bytes]], written: Callable[[int], None]
) -> tuple[str, ...]:
    """Returns the checksums. Only a few chunks are in memory at once."""
    checksums = []
    pending: deque[Future[None]] = deque()
    with ThreadPoolExecutor(_WRITES_IN_FLIGHT, "chunk") as pool:
        for name, data in chunks:
            checksums.append(checksum([data]))
            pending.append(pool.submit(store.write, name, data))
            if len(pending) == _WRITES_IN_FLIGHT:
                pending.popleft().result()
            written(len(data))
        for write in pending:
            write.result()
    return tuple(checksums)
