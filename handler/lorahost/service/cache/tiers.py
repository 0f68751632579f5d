"""Moves adapters between the disk cache, host memory and device slots. Everything here goes by digest."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from lorahost.adapters.prepared import CODE_FILE, PreparedAdapter
from lorahost.engine.frontend.client import DamagedFile, Engine, HostAdapterHandle
from lorahost.errors import AdapterRefused, StorageUnavailable
from lorahost.service.adapter_gate import AdapterGate
from lorahost.service.background_tasks import SingleFlight, spawn_background
from lorahost.service.cache.disk import DiskCache
from lorahost.service.formatters import Formatters, load_formatters
from lorahost.service.metrics import Metrics
from lorahost.settings import Settings

# Puts that digest on the disk again, through `Tiers.add`.
Refetch = Callable[[], Awaitable[None]]


@dataclass(frozen=True)
class LoadedAdapter:
    handle: HostAdapterHandle
    formatters: Formatters


@dataclass(frozen=True)
class Claim:
    """One reason to keep a digest: a name that points to it."""

    digest: str
    # What dropping it from the disk risks: 0 if a copy is kept elsewhere, 1 if only its source may still
    # be there, None if it would be lost.
    risk: int | None


class TieredCache:
    def __init__(self, engine: Engine, settings: Settings, work: Path, metrics: Metrics) -> None:
        self._engine, self._metrics, self._work = engine, metrics, work
        self._host_slots = settings.host_slots
        self.disk = DiskCache(work / "adapters", settings.adapter_cache_size)
        self._host_gate, self._slot_gate = AdapterGate(settings.host_slots), AdapterGate(settings.max_loras)
        self._vocabulary_gate = AdapterGate(settings.max_vocabulary_adapters)
        # Least recently used first.
        self._host: OrderedDict[str, asyncio.Task[LoadedAdapter]] = OrderedDict()
        self._claims: dict[str, list[Claim]] = {}
        self._users: Counter[str] = Counter()
        self._pinned: frozenset[str] = frozenset()
        self._fetching: SingleFlight[None] = SingleFlight()

    def add(self, prepared: PreparedAdapter) -> None:
        """The caller is `using` it, or it would go at once."""
        self.disk.add(prepared, self._reluctance)

    def has(self, digest: str) -> bool:
        return digest in self._host or self.disk.get(digest) is not None

    def claim(self, claim: Claim) -> None:
        self._claims.setdefault(claim.digest, []).append(claim)

    def release(self, claim: Claim) -> None:
        self._claims[claim.digest].remove(claim)
        if not self._claims[claim.digest]:
            del self._claims[claim.digest]
        self._drop_if_unwanted(claim.digest)

    def pin(self, digests: Sequence[str]) -> None:
        if frozenset(digests) != self._pinned:
            self._pinned = frozenset(digests)
            self._host_gate.pin(digests)
            self._slot_gate.pin(digests)
            spawn_background(self._tell_pins())

    @contextmanager
    def using(self, digest: str) -> Iterator[None]:
        self._users[digest] += 1
        try:
            yield
        finally:
            self._users[digest] -= 1
            if not self._users[digest]:
                del self._users[digest]
            self._drop_if_unwanted(digest)

    async def on_disk(self, digest: str, refetch: Refetch) -> PreparedAdapter:
        """The caller is `using` it."""

        async def fetch() -> None:
            with self.using(digest):
                await refetch()

        while (prepared := self.disk.get(digest)) is None:
            await self._fetching.join(digest, fetch)
        return prepared

    @asynccontextmanager
    async def in_host(self, digest: str, refetch: Refetch) -> AsyncIterator[LoadedAdapter]:
        with self.using(digest):
            self._metrics.looked_up("host", hit=digest in self._host)
            if digest not in self._host:
                self._metrics.looked_up("disk", hit=self.has(digest))
                # Before the gate, so that a slow download holds no place in memory.
                await self.on_disk(digest, refetch)
            async with self._host_gate.hold(digest):
                if digest not in self._host:
                    self._make_room_in_host()
                    self._host[digest] = spawn_background(self._load(digest, refetch))
                self._host.move_to_end(digest)
                yield await asyncio.shield(self._host[digest])

    @asynccontextmanager
    async def on_device(self, loaded: LoadedAdapter) -> AsyncIterator[None]:
        """Holds a slot, which the engine fills in the step that first needs it."""
        prepared = loaded.handle.prepared
        async with AsyncExitStack() as gates:
            with self._metrics.load_seconds.labels("device").time():
                if "vocabulary" in prepared.summary.features:
                    await gates.enter_async_context(self._vocabulary_gate.hold(prepared.digest))
                await gates.enter_async_context(self._slot_gate.hold(prepared.digest))
            yield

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
                spawn_background(self._engine.forget(handle.number))
        if digest in self._pinned:
            spawn_background(self._tell_pins())
        return loaded

    async def _read(self, digest: str, refetch: Refetch) -> HostAdapterHandle:
        for _ in range(2):
            try:
                return await self._engine.load(await self.on_disk(digest, refetch), self._work)
            except DamagedFile:
                self.disk.remove(digest)
        raise StorageUnavailable("The server's disk keeps damaging this adapter. Replace the instance.")

    def _make_room_in_host(self) -> None:
        idle = [
            digest for digest in self._host if digest not in self._host_gate and digest not in self._pinned
        ]
        for digest in idle[: max(0, len(self._host) + 1 - self._host_slots)]:
            spawn_background(self._forget(self._host.pop(digest)))

    def _drop_if_unwanted(self, digest: str) -> None:
        if digest not in self._claims and digest not in self._users:
            self.disk.remove(digest)
            if loading := self._host.pop(digest, None):
                spawn_background(self._forget(loading))

    async def _forget(self, loading: asyncio.Task[LoadedAdapter]) -> None:
        await self._engine.forget((await loading).handle.number)

    async def _tell_pins(self) -> None:
        loads = (self._host[digest] for digest in self._pinned & self._host.keys())
        await self._engine.pin(load.result().handle.number for load in loads if load.done())

    def _reluctance(self, digest: str) -> int | None:
        if digest in self._users or digest in self._pinned:
            return None
        risks = [claim.risk for claim in self._claims.get(digest, ())]
        return None if None in risks else max(filter(None, risks), default=0)
