"""Prepared adapters on the local disk, named by digest, within a size limit."""

import asyncio
import uuid
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lorahost.adapters.prepared import PreparedAdapter
from lorahost.errors import NoRoom
from lorahost.service.background_tasks import spawn_background
from lorahost.storage.interfaces import disk_errors

# How readily an entry is given up: lower goes first, and None stays.
Reluctance = Callable[[str], int | None]


class DiskCache:
    def __init__(self, folder: Path, limit: int) -> None:
        folder.mkdir(exist_ok=True)
        self._folder, self._limit = folder, limit
        # Least recently used first.
        self._entries: OrderedDict[str, PreparedAdapter] = OrderedDict()
        self.size = 0

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, digest: str) -> PreparedAdapter | None:
        if digest in self._entries:
            self._entries.move_to_end(digest)
        return self._entries.get(digest)

    def add(self, prepared: PreparedAdapter, reluctance: Reluctance) -> PreparedAdapter:
        """Moves the file in. A copy that is there already is replaced, in case it is damaged."""
        if prepared.digest not in self._entries:
            self._make_room(prepared.size, reluctance)
        path = self._folder / f"{prepared.digest}.safetensors"
        with disk_errors("The adapter cache"):
            self._folder.mkdir(exist_ok=True)
            prepared.path.replace(path)
        self.size += 0 if prepared.digest in self._entries else prepared.size
        self._entries[prepared.digest] = replace(prepared, path=path)
        return self._entries[prepared.digest]

    def remove(self, digest: str) -> None:
        if entry := self._entries.pop(digest, None):
            self.size -= entry.size
            # Out of the way at once, and unlinked in a thread, as freeing a large file takes a while.
            with suppress(FileNotFoundError):
                discarded = entry.path.replace(entry.path.with_suffix(f".{uuid.uuid4().hex}"))
                spawn_background(asyncio.to_thread(discarded.unlink))

    def _make_room(self, size: int, reluctance: Reluctance) -> None:
        excess = self.size + size - self._limit
        if excess <= 0:
            return
        costs = {digest: cost for digest in self._entries if (cost := reluctance(digest)) is not None}
        if sum(self._entries[digest].size for digest in costs) < excess:
            raise NoRoom(
                f"The adapter takes {size:,} bytes, and option.adapter_cache_size={self._limit} has no "
                "room for it beside those pinned, in use or stored nowhere else. Raise that option."
            )
        for digest in sorted(costs, key=costs.__getitem__):
            if self.size + size > self._limit:
                self.remove(digest)
