"""Moves adapters, by digest, between the disk and host memory. The engine fills slots as steps need."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from lorahost.adapter_features import Feature
from lorahost.adapters.prepared import CODE_FILE, PreparedAdapter
from lorahost.engine.interface import DamagedFile, Engine, HostAdapterHandle
from lorahost.errors import AdapterRefused, StorageUnavailable
from lorahost.service.admission.admission import Admission
from lorahost.service.background_tasks import SingleFlight, spawn_background
from lorahost.service.cache.disk import DiskCache, EvictionCost
from lorahost.service.counting import counted
from lorahost.service.formatters import Formatters, load_formatters
from lorahost.service.metrics import Metrics
from lorahost.settings import Settings

# Puts that digest on the disk again, through `TieredCache.add`.
Refetch = Callable[[], Awaitable[None]]
Tier = Literal["device", "host", "disk"]
# Of one adapter in host memory.
MOST_NAMES = 16


@dataclass(frozen=True)
class LoadedAdapter:
    """An adapter in the workers' host memory, with the formatters of its model.py."""

    handle: HostAdapterHandle
    formatters: Formatters
    # How it was last asked for, the latest last: NAME or NAME@VERSION, and for each the NAME.
    names: dict[str, str] = field(default_factory=dict, compare=False)

    def note_name(self, name: str, spelling: str | None = None) -> None:
        for one in (spelling or name, name):
            self.names.pop(one, None)
            self.names[one] = name
        while len(self.names) > MOST_NAMES:
            del self.names[next(iter(self.names))]


@dataclass(frozen=True)
class Claim:
    """One reason to keep a digest: a name that points to it."""

    digest: str
    eviction_cost: EvictionCost


class TieredCache:
    """The cache of adapters over three tiers. It keeps a digest while a name claims it or a call uses it."""

    def __init__(
        self, engine: Engine, admission: Admission, settings: Settings, work: Path, metrics: Metrics
    ) -> None:
        self._engine, self._metrics = engine, metrics
        self._host_slots, self._vocabulary_slots = settings.host_slots, settings.max_vocabulary_adapters
        self.disk = DiskCache(work / "adapters", settings.adapter_cache_size)
        self._host_gate, self._scheduler = admission.host, admission.scheduler
        # Least recently used first.
        self._host: OrderedDict[str, asyncio.Task[LoadedAdapter]] = OrderedDict()
        # Those of them that have finished loading, and how often that set has changed.
        self.loaded: dict[str, LoadedAdapter] = {}
        self.host_changes = 0
        self._claims: dict[str, Counter[EvictionCost]] = {}
        self._users: Counter[str] = Counter()
        self._pinned: Sequence[str] = ()
        self._fetching: SingleFlight[None] = SingleFlight()
        # Is given the digests that want host memory, and says which to evict before the least recently used.
        self.first_to_leave_host: Callable[[Sequence[str]], Collection[str]] = lambda _digests: ()

    def add(self, prepared: PreparedAdapter) -> None:
        """Moves a prepared file into the disk cache. Call it inside `using(digest)`, or it may be evicted."""
        self.disk.add(prepared, self._eviction_cost)

    def has(self, digest: str) -> bool:
        return digest in self._host or self.disk.get(digest) is not None

    @property
    def pinned(self) -> Sequence[str]:
        return self._pinned

    def tier_of(self, digest: str, in_slots: Collection[int]) -> Tier | None:
        """The fastest tier that holds a digest. `in_slots` is the engine's."""
        if adapter := self.loaded.get(digest):
            return "device" if adapter.handle.lora_id in in_slots else "host"
        return "disk" if digest in self.disk else None

    def claim(self, claim: Claim) -> None:
        self._claims.setdefault(claim.digest, Counter())[claim.eviction_cost] += 1

    def release(self, claim: Claim) -> None:
        self._claims[claim.digest] -= Counter([claim.eviction_cost])
        if not self._claims[claim.digest]:
            del self._claims[claim.digest]
        self._drop_if_unclaimed(claim.digest)

    def pin(self, digests: Sequence[str]) -> None:
        """Replaces the set of pinned digests, which no tier evicts."""
        if list(digests) != list(self._pinned):
            self._pinned = digests
            self._host_gate.pin(digests)
            self._scheduler.pin(ordinary=digests)
            spawn_background(self._send_pins())

    def pinned_with_vocabulary(self) -> list[str]:
        """The pinned digests that have a whole embedding or head, and so need a vocabulary slot too."""
        in_host = self._handles()
        files = (
            in_host[digest].prepared if digest in in_host else self.disk.get(digest)
            for digest in self._pinned
        )
        entries = filter(None, files)
        return [entry.digest for entry in entries if Feature.VOCABULARY in entry.summary.features]

    @contextmanager
    def using(self, digest: str) -> Iterator[None]:
        """Keeps a digest on the disk during the block, and drops it afterwards if no name claims it."""
        try:
            with counted(self._users, digest):
                yield
        finally:
            self._drop_if_unclaimed(digest)

    async def on_disk(self, digest: str, refetch: Refetch) -> PreparedAdapter:
        """The file in the disk cache, fetched again if it is not there. Call it inside `using(digest)`."""

        async def fetch() -> None:
            with self.using(digest):
                await refetch()

        while (prepared := self.disk.get(digest)) is None:
            await self._fetching.join(digest, fetch)
        return prepared

    @asynccontextmanager
    async def in_host(self, digest: str, refetch: Refetch) -> AsyncIterator[LoadedAdapter]:
        """Holds an adapter in host memory during the block, after waiting for room and loading it."""
        with self.using(digest):
            self._metrics.looked_up("host", hit=digest in self._host)
            if digest not in self._host:
                self._metrics.looked_up("disk", hit=self.has(digest))
                # Before the gate, so that a slow download holds no place in memory.
                await self.on_disk(digest, refetch)
            async with self._host_gate.hold(digest):
                if digest not in self._host:
                    self._make_room_in_host(digest)
                    self._host[digest] = spawn_background(self._load(digest, refetch))
                self._host.move_to_end(digest)
                yield await asyncio.shield(self._host[digest])

    async def preload(self, digest: str, refetch: Refetch) -> None:
        async with self.in_host(digest, refetch):
            pass

    async def _load(self, digest: str, refetch: Refetch) -> LoadedAdapter:
        handle = loaded = None
        try:
            with self.using(digest), self._metrics.load_seconds.labels("host").time():
                handle = await self._read(digest, refetch)
                formatters = Formatters()
                if CODE_FILE in handle.prepared.files:
                    source = await asyncio.to_thread(handle.prepared.read_file, CODE_FILE)
                    formatters = await load_formatters(source, AdapterRefused)
                loaded = LoadedAdapter(handle, formatters)
        finally:
            if not loaded and self._host.get(digest) is asyncio.current_task():
                del self._host[digest]
            if handle and not loaded:
                spawn_background(self._engine.unload(handle))
        if self._host.get(digest) is asyncio.current_task():
            self.loaded[digest] = loaded
            self.host_changes += 1
        if digest in self._pinned:
            spawn_background(self._send_pins())
        return loaded

    async def _read(self, digest: str, refetch: Refetch) -> HostAdapterHandle:
        for _ in range(2):
            try:
                return await self._engine.load(await self.on_disk(digest, refetch))
            except DamagedFile:
                self.disk.remove(digest)
        raise StorageUnavailable("The server's disk keeps damaging this adapter. Replace the instance.")

    def _make_room_in_host(self, incoming: str) -> None:
        if (excess := len(self._host) + 1 - self._host_slots) <= 0:
            return
        idle = [
            digest for digest in self._host if digest not in self._host_gate and digest not in self._pinned
        ]
        first = self.first_to_leave_host([*self._host, incoming])
        for digest in sorted(idle, key=lambda one: one not in first)[:excess]:
            self._drop_from_host(digest)

    def _drop_if_unclaimed(self, digest: str) -> None:
        if digest not in self._claims and digest not in self._users:
            self.disk.remove(digest)
            self._drop_from_host(digest)

    def _drop_from_host(self, digest: str) -> None:
        if loading := self._host.pop(digest, None):
            self.loaded.pop(digest, None)
            self.host_changes += 1
            spawn_background(self._unload(loading))

    async def _unload(self, loading: asyncio.Task[LoadedAdapter]) -> None:
        await self._engine.unload((await loading).handle)

    def _handles(self) -> dict[str, HostAdapterHandle]:
        """The pinned adapters that have finished loading into host memory."""
        return {digest: self.loaded[digest].handle for digest in self._pinned if digest in self.loaded}

    async def _send_pins(self) -> None:
        """Tells the engine which loaded adapters are pinned."""
        # As with ordinary slots, one vocabulary slot stays free, or other adapters would wait for ever.
        with_vocabulary = self.pinned_with_vocabulary()[: self._vocabulary_slots - 1]
        self._scheduler.pin(vocabulary=with_vocabulary)
        loaded = self._handles()
        await self._engine.pin(
            [loaded[digest] for digest in self._pinned if digest in loaded],
            [loaded[digest] for digest in with_vocabulary if digest in loaded],
        )

    def _eviction_cost(self, digest: str) -> EvictionCost:
        if digest in self._users or digest in self._pinned:
            return EvictionCost.PROHIBITIVE
        return max(self._claims.get(digest, ()), default=EvictionCost.STORED)
