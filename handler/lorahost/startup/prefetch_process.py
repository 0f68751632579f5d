"""A process that fetches chunks from S3 while the server is still importing."""

import multiprocessing
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from lorahost.checkpoint.model_files import ModelFiles
from lorahost.checkpoint.prefetch import PrefetchedChunks, create_shared_memory
from lorahost.processes.lifetime import die_with_parent
from lorahost.settings.topology import Topology
from lorahost.storage.folder import FolderStorage

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@contextmanager
def prefetching(model: ModelFiles, topology: Topology) -> Iterator[str | None]:
    """The path by which the loaders find what has arrived. None where there is nothing to gain."""
    manifest, storage = model.manifest, model.chunks
    if manifest is None or storage is None or isinstance(storage, FolderStorage):
        yield None
        return
    descriptor, path = create_shared_memory()

    def fetch() -> None:
        die_with_parent()
        ranks = topology.own_ranks(len(manifest.ranks))
        PrefetchedChunks(descriptor, manifest).fill(storage, shared_memory_budget(), ranks, topology.engines)

    process = multiprocessing.get_context("fork").Process(target=fetch, name="lorahost-prefetch")
    process.start()
    try:
        yield path
    finally:
        process.kill()
        process.join()
        # Forked processes hold the descriptor too, so closing it would free nothing.
        os.ftruncate(descriptor, 0)
        os.close(descriptor)


def shared_memory_budget() -> int:
    """Half of the free memory. The size of /dev/shm does not bound an anonymous file."""
    free: int = psutil.virtual_memory().available
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            free = min(free, int(Path(path).read_text()))
    return free // 2
