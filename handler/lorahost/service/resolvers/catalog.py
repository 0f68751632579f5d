"""The registered names: the start-up adapters, overlaid by what has been changed since."""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Mapping
from functools import partial

from lorahost.adapters.records import UPLOAD, Record, Version
from lorahost.adapters.registry import Change, DamagedContent, Index, Registry, Snapshot
from lorahost.errors import Overloaded, StorageError, StorageUnavailable, safe_repr
from lorahost.service.background_tasks import SingleFlight, spawn_background
from lorahost.service.cache.disk import EvictionCost
from lorahost.service.cache.loader import CacheLoader
from lorahost.service.cache.tiers import Claim, TieredCache
from lorahost.service.metrics import Metrics
from lorahost.settings import Settings
from lorahost.tenants.tenant import Tenant

log = logging.getLogger(__name__)

# From a name's record to its next one; None is no record. It may be called again after a lost race.
Edit = Callable[[Record | None], Record | None]

_WRITE_ATTEMPTS = 30
# An unknown name may have been registered a moment ago on another replica.
_LOOK_AGAIN_SECONDS = 0.5
_MAX_WAIT_SECONDS = 1.0


class Catalog:
    """This replica's view of the registered names, kept in step with the registry if there is one."""

    def __init__(self, settings: Settings, tiers: TieredCache, loader: CacheLoader, metrics: Metrics) -> None:
        self._settings, self._tiers, self._loader, self._metrics = settings, tiers, loader, metrics
        self._registry = Registry(settings.adapter_registry) if settings.adapter_registry else None
        self._snapshot = Snapshot(Index(), None)
        self._at_start: dict[str, Record] = {}
        self.records: dict[str, Record] = {}
        self._claims: dict[str, list[Claim]] = {}
        # Reads and writes of the index take turns, so that an older one never replaces a newer.
        self._index_lock = asyncio.Lock()
        self._reading: SingleFlight[None] = SingleFlight()
        # When the index was last asked for, and when that last succeeded.
        self._read_at = self._confirmed_at = 0.0
        # Digests whose stored copy is bad. The next change to their adapter stores them again.
        self._damaged: set[str] = set()

    async def open(self, at_start: Mapping[str, Record]) -> None:
        self._at_start = dict(at_start)
        self._adopt(self._snapshot)
        if self._registry:
            await self._refresh()
            self._metrics.registry_age.set_function(lambda: time.monotonic() - self._confirmed_at)
            spawn_background(self._poll())

    async def find(self, name: str) -> Record | None:
        """A name's record. For an unknown name it briefly waits for a new look at the registry."""
        if (
            name not in self.records
            and self._registry
            and time.monotonic() - self._read_at > _LOOK_AGAIN_SECONDS
        ):
            reading = self._reading.join("index", self._refresh_or_warn)
            await asyncio.wait([reading], timeout=_MAX_WAIT_SECONDS)
        return self.records.get(name)

    def names(self, tenant: Tenant | None) -> list[str]:
        """The names in order: all of them, or those that a tenant may know of."""
        return sorted(tenant.own_names(self.records) if tenant else self.records)

    async def latest(self, name: str) -> Record | None:
        """A name's record as the registry has it now, for a call that is about to change it."""
        await self._refresh()
        return self.records.get(name)

    async def change(self, name: str, edit: Edit) -> Record | None:
        """Edits a name's record, and returns once that is stored. Call it inside `using` any new digest."""
        if self._registry:
            return await self._change_shared(self._registry, name, edit)
        record = edit(self.records.get(name))
        self._adopt(Snapshot(Index.model_construct(adapters=self._records_with(name, record)), None))
        return record

    async def refetch(self, name: str, version: Version) -> None:
        """Brings an evicted or damaged version back to the disk, from the registry or else its source."""
        label, key = f"Adapter {safe_repr(name)}", self._snapshot.state.contents.get(version.digest)
        if self._registry and key:
            try:
                await self._loader.from_copy(partial(self._registry.download, version.digest, key), label)
            except DamagedContent:
                self._damaged.add(version.digest)
                raise
        elif version.src == UPLOAD:
            raise StorageError(f"This server's only copy of {safe_repr(name)} is damaged. Upload it again.")
        else:
            await self._loader.again_from_source(version.src, label, version.digest)

    async def preload(self, name: str, version: Version) -> None:
        async with self._tiers.in_host(version.digest, partial(self.refetch, name, version)):
            pass

    def pinned(self) -> dict[str, str]:
        """For each pinned digest, one name that pins it."""
        names = sorted(name for name, record in self.records.items() if record.pin)
        return {self.records[name].current.digest: name for name in names}

    async def _change_shared(self, registry: Registry, name: str, edit: Edit) -> Record | None:
        change, record = Change(), None
        try:
            for attempt in range(_WRITE_ATTEMPTS):
                async with self._index_lock:
                    await self._read(registry)
                    if self._was_stored(change, name, record):
                        return record
                    before, record = self._snapshot, edit(self.records.get(name))
                    stored = self._intact_contents(change)
                    versions = record.versions if record else []
                    missing = [
                        v for v in versions if v.digest not in stored and v.digest not in change.uploaded
                    ]
                    if not missing:
                        index = change.next_index(before, self._records_with(name, record), stored)
                        if written := await asyncio.to_thread(registry.write, index, before):
                            self._adopt(written)
                            self._damaged -= change.uploaded.keys()
                            return record
                for version in missing:
                    change.uploaded[version.digest] = await self._upload(registry, name, version)
                if not missing:
                    await asyncio.sleep(random.uniform(0, min(1.0, 0.02 * 2**attempt)))
            raise Overloaded("Too many writers are changing the registry at once. Try again.")
        finally:
            if keys := change.unreferenced(self._snapshot):
                await asyncio.to_thread(registry.discard, keys)

    def _was_stored(self, change: Change, name: str, record: Record | None) -> bool:
        """Whether an earlier attempt to give `name` this record has landed."""
        outcome = change.outcome(self._snapshot)
        if outcome == "unknown" and self.records.get(name) != record:
            # A second write could undo a later change, or name content that one has deleted.
            raise StorageUnavailable(
                f"The registry did not confirm the change to {safe_repr(name)}, and has changed much since. "
                "Look at the adapter, and try again."
            )
        return outcome != "not stored"

    def _intact_contents(self, change: Change) -> dict[str, str]:
        """The registry's content by digest, without the damaged copies that this server can replace."""
        contents = dict(self._snapshot.state.contents)
        for digest in self._damaged:
            if digest in change.uploaded or self._tiers.has(digest):
                contents.pop(digest, None)
        return contents

    async def _upload(self, registry: Registry, name: str, version: Version) -> str:
        with self._tiers.using(version.digest):
            refetch = partial(self.refetch, name, version)
            prepared = await self._tiers.on_disk(version.digest, refetch)
            # What the registry holds outlives every other copy, so it must be intact.
            if not await asyncio.to_thread(prepared.is_intact):
                await refetch()
            return await asyncio.to_thread(registry.upload, prepared)

    def _records_with(self, name: str, record: Record | None) -> dict[str, Record | None]:
        adapters = self._snapshot.state.adapters | {name: record}
        if record is None and name not in self._at_start:
            del adapters[name]
        return adapters

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(self._settings.adapter_refresh_interval)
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
        if self._registry:
            async with self._index_lock:
                await self._read(self._registry)

    async def _read(self, registry: Registry) -> None:
        self._read_at = time.monotonic()
        snapshot = await asyncio.to_thread(registry.read, self._snapshot)
        self._confirmed_at = self._read_at
        if snapshot is not self._snapshot:
            self._adopt(snapshot)

    def _adopt(self, snapshot: Snapshot) -> None:
        """Makes this index the current one, and brings the cache's claims and pins into line with it."""
        before, self._snapshot = self.records, snapshot
        merged = self._at_start | snapshot.state.adapters
        self.records = {name: record for name, record in merged.items() if record}
        pairs = ((name, before.get(name), self.records.get(name)) for name in before | self.records)
        changed = {name for name, old, new in pairs if old is not new and old != new}
        # New claims come before old ones go, as both may be for one digest.
        released = [claim for name in changed for claim in self._claims.pop(name, ())]
        for name in changed:
            if name in self.records:
                self._claims[name] = [self._claim(version) for version in self.records[name].versions]
            else:
                self._metrics.forget(name)
        # Replicas may have fewer slots than the one that took the pins.
        pinned = list(self.pinned().items())[: self._settings.max_loras - 1]
        self._tiers.pin([digest for digest, _ in pinned])
        for claim in released:
            self._tiers.release(claim)
        for _, name in pinned:
            if name in changed:
                spawn_background(self.preload(name, self.records[name].current))

    def _claim(self, version: Version) -> Claim:
        if version.digest in self._snapshot.state.contents:
            cost = EvictionCost.STORED
        else:
            cost = EvictionCost.PROHIBITIVE if version.src == UPLOAD else EvictionCost.REFETCHABLE
        claim = Claim(version.digest, cost)
        self._tiers.claim(claim)
        return claim
