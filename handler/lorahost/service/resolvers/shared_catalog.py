"""The names in the registry. A replica reads each only when it is asked for it."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from lorahost.adapters.records import UPLOAD, Record, Registration, Version
from lorahost.adapters.registry.index import Snapshot
from lorahost.adapters.registry.name_change import NameChange
from lorahost.adapters.registry.reader import DamagedContent, Registry
from lorahost.errors import StorageError, own_storage, safe_repr
from lorahost.service.admission.admission import REGISTRY_CHANGES, REGISTRY_LOOKUPS, Admission
from lorahost.service.background_tasks import SingleFlight, spawn_background
from lorahost.service.cache.disk import EvictionCost
from lorahost.service.cache.loader import CacheLoader
from lorahost.service.cache.tiers import Claim, TieredCache
from lorahost.service.metrics import Metrics
from lorahost.service.resolvers.catalog import (
    Catalog,
    Edit,
    Edited,
    Page,
    Pins,
    claimed_versions,
    unstored_claims,
)
from lorahost.service.resolvers.name_cache import NameCache
from lorahost.service.resolvers.name_order import NameOrder
from lorahost.tenants.tenant import Tenant

log = logging.getLogger(__name__)
T = TypeVar("T")

_LOOK_AGAIN_SECONDS = 0.5
# How long a request waits for the registry, where there is an older answer to fall back on.
_MAX_WAIT_SECONDS = 1.0


@dataclass
class _Seen:
    """A name's record in one snapshot, of which it keeps the `number` and the `last_change`."""

    name: str
    record: Record | None
    number: int
    last_change: str
    # After a failed look, the record answers until then without another.
    trusted_until: float = 0


class SharedCatalog(Catalog):
    """Keeps the records that were asked for, and learns from the index's log which of them have changed."""

    def __init__(
        self,
        registry: Registry,
        interval: float,
        admission: Admission,
        tiers: TieredCache,
        loader: CacheLoader,
        metrics: Metrics,
    ) -> None:
        super().__init__(tiers, loader, metrics)
        self._registry, self._interval, self._admission = registry, interval, admission
        self._at_start: Mapping[str, Record] = {}
        # The replica's local names, which listings show among the registry's.
        self.unshared: Mapping[str, Record] = {}
        # Start-up adapters are in no registry until they are changed, so their files are kept until then.
        self._start_up_claims: dict[str, list[Claim]] = {}
        self._seen: NameCache[_Seen] = NameCache(tiers, lambda seen: metrics.forget(seen.name))
        # Their own threads, and one for the index, so that a stalled registry holds up nothing else.
        self._threads = ThreadPoolExecutor(REGISTRY_LOOKUPS + REGISTRY_CHANGES + 1, "registry")
        self._looking: SingleFlight[Record | None] = SingleFlight()
        self._reading: SingleFlight[None] = SingleFlight()
        self._followed = registry.snapshot
        # When the index was last asked for, and when that last succeeded.
        self._read_at = self._confirmed_at = 0.0
        # Digests whose stored copy is bad. The next change to their adapter stores them again.
        self._damaged: set[str] = set()

    @property
    def pins(self) -> Pins:
        return self._registry.snapshot.pins

    async def open(self, at_start: Mapping[str, Record]) -> None:
        self._at_start = at_start
        for name, record in at_start.items():
            self._start_up_claims[name] = unstored_claims(record)
            for claim in self._start_up_claims[name]:
                self._tiers.claim(claim)
        await self._refresh()
        self._metrics.registry_age.set_function(lambda: time.monotonic() - self._confirmed_at)
        spawn_background(self._poll())

    async def find(self, name: str) -> Record | None:
        seen, snapshot = self._seen.get(name), self._registry.snapshot
        if seen and snapshot.is_unchanged(name, seen.last_change):
            seen.number, seen.last_change = snapshot.number, snapshot.last_change
            return seen.record
        if seen and time.monotonic() < seen.trusted_until:
            return seen.record
        # A look that began under an older index would not do.
        looking = self._looking.join(f"{snapshot.number} {name}", partial(self._look_up, name))
        if not seen:
            return await looking
        try:
            return await asyncio.wait_for(looking, _MAX_WAIT_SECONDS)
        except (TimeoutError, StorageError) as error:
            log.warning("Serving %s as it was last seen in the registry. %s", safe_repr(name), error)
            seen.trusted_until = time.monotonic() + self._interval
            return (self._seen.get(name) or seen).record

    def peek(self, name: str) -> Record | None:
        return seen.record if (seen := self._seen.peek(name)) else None

    async def look_again(self) -> None:
        if time.monotonic() - self._read_at > _LOOK_AGAIN_SECONDS:
            reading = self._reading.join("index", self._refresh_or_warn)
            await asyncio.wait([reading], timeout=_MAX_WAIT_SECONDS)

    async def latest(self, name: str) -> Record | None:
        async with self._admission.registry_changes.hold():
            await self._refresh()
        return await self._look_up(name)

    async def change(self, name: str, edit: Edit, *, fresh: Version | None = None) -> Edited:
        loop = asyncio.get_running_loop()

        def registration(snapshot: Snapshot) -> Registration:
            edited = edit(self._record(snapshot, name), snapshot.pins)
            return edited or ("removed" if name in self._at_start else None)

        def local_file(version: Version) -> Path:
            holding = self._intact_file(name, version, holds)
            return asyncio.run_coroutine_threadsafe(holding, loop).result()

        with ExitStack() as holds:
            async with self._admission.registry_changes.hold():
                if fresh:
                    await self._in_thread(partial(self._note_if_lost, fresh.digest))
                damaged = set(filter(self._tiers.has, self._damaged.copy()))
                change = NameChange(
                    self._registry, name, registration, local_file, damaged=damaged, base=self._loader.base
                )
                stored_in = await self._in_thread(change.commit)
            record = change.result if isinstance(change.result, Record) else None
            self._damaged -= damaged & record.digests if record else set()
            # An index that was read since the write may have the same number, and later changes.
            if (seen := self._seen.peek(name)) is None or seen.number < stored_in.number:
                self._remember(name, record, stored_in)
        self._follow()
        return None if change.result == "removed" else change.result

    async def page(self, tenant: Tenant | None, start: int, limit: int) -> Page:
        def look(snapshot: Snapshot) -> Page:
            names, has_more = self._order(snapshot).page(tenant, start, limit)
            records = {name: self.unshared.get(name) or self._record(snapshot, name) for name in names}
            return Page({name: record for name, record in records.items() if record}, has_more)

        return await self._read(look)

    async def names(self, tenant: Tenant | None, start: int, limit: int) -> tuple[list[str], bool]:
        return await self._read(lambda snapshot: self._order(snapshot).page(tenant, start, limit))

    async def count(self, tenant: Tenant, most: int) -> int:
        return await self._read(lambda snapshot: self._order(snapshot).count(tenant, most))

    async def refetch(self, name: str, version: Version) -> None:
        download = partial(self._registry.download, version.digest)
        with own_storage():
            try:
                is_stored = await self._loader.from_copy(download, f"Adapter {safe_repr(name)}")
            except DamagedContent:
                self._damaged.add(version.digest)
                raise
            if not is_stored and version.src == UPLOAD:
                raise StorageError(f"This version of {safe_repr(name)} has just been removed. Try again.")
        if not is_stored:
            await super().refetch(name, version)

    def _record(self, snapshot: Snapshot, name: str) -> Record | None:
        found = snapshot.get(name) or self._at_start.get(name)
        return found if isinstance(found, Record) else None

    def _order(self, snapshot: Snapshot) -> NameOrder:
        at_start = self._at_start.keys() - snapshot.index.markers.keys()
        return NameOrder(at_start.union(self.unshared), snapshot.names)

    async def _look_up(self, name: str) -> Record | None:
        record, snapshot = await self._read(lambda snapshot: (self._record(snapshot, name), snapshot))
        return self._remember(name, record, snapshot)

    def _remember(self, name: str, record: Record | None, snapshot: Snapshot) -> Record | None:
        """Keeps the record unless a newer one is known, and returns the newer of the two."""
        if (seen := self._seen.peek(name)) and seen.number > snapshot.number:
            return seen.record
        claims = (
            [Claim(one.digest, EvictionCost.STORED) for one in claimed_versions(record)] if record else None
        )
        self._seen.put(name, _Seen(name, record, snapshot.number, snapshot.last_change), claims)
        if record is not self._at_start.get(name):
            for claim in self._start_up_claims.pop(name, ()):
                self._tiers.release(claim)
        return record

    def _note_if_lost(self, digest: str) -> None:
        """So that uploading an adapter again replaces a file that has gone from the registry."""
        content = self._registry.read(lambda snapshot: snapshot.content(digest))
        if content and self._registry.storage.stat(content.file) is None:
            self._damaged.add(digest)

    async def _intact_file(self, name: str, version: Version, holds: ExitStack) -> Path:
        holds.enter_context(self._tiers.using(version.digest))
        refetch = partial(self.refetch, name, version)
        prepared = await self._tiers.on_disk(version.digest, refetch)
        # What the registry holds outlives every other copy, so it must be intact.
        if not await asyncio.to_thread(prepared.is_intact):
            await refetch()
        return prepared.path

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(self._interval)
            try:
                await self._reading.join("index", self._refresh_or_warn)
            except Exception:
                log.exception("Reading the registry failed. It is read again at the next poll.")

    async def _refresh_or_warn(self) -> None:
        try:
            await self._refresh()
        except StorageError as error:
            log.warning("Serving the adapters that were last seen in the registry. %s", error)

    async def _refresh(self) -> None:
        self._read_at = started = time.monotonic()
        await self._in_thread(self._registry.refresh)
        self._confirmed_at = max(started, self._confirmed_at)
        self._follow()

    def _follow(self) -> None:
        """Reads again the known names that the log shows as changed, which frees what they no longer name."""
        if (snapshot := self._registry.snapshot) is self._followed:
            return
        self._followed = snapshot
        for name in {change.name for change in snapshot.index.changes}:
            if (seen := self._seen.peek(name)) and not snapshot.is_unchanged(name, seen.last_change):
                seen.trusted_until = 0
                spawn_background(self.find(name))
        self.on_change()

    async def _read(self, look: Callable[[Snapshot], T]) -> T:
        async with self._admission.registry_lookups.hold():
            return await self._in_thread(partial(self._registry.read, look))

    async def _in_thread(self, work: Callable[[], T]) -> T:
        with own_storage():
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
