"""The registered names: the start-up adapters, overlaid by what has been changed since."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from lorahost.adapters.recipe import recipe_json
from lorahost.adapters.records import UPLOAD, Record, Version
from lorahost.errors import StorageError, safe_repr
from lorahost.service.cache.disk import EvictionCost
from lorahost.service.cache.loader import CacheLoader
from lorahost.service.cache.tiers import Claim, TieredCache
from lorahost.service.metrics import Metrics
from lorahost.service.resolvers.name_order import NameOrder
from lorahost.tenants.tenant import Tenant

# The current digest of each pinned name, or None for a name in the store.
Pins = Mapping[str, str | None]
# What a change leaves of a name: a record, a pin on the store's adapter, or nothing.
Edited = Record | Literal["pinned"] | None
# From a name's record to what follows. It may be called again after a lost race, and in another thread.
Edit = Callable[[Record | None, Pins], Edited]


class Page(NamedTuple):
    """Part of a listing."""

    records: dict[str, Record]
    has_more: bool


class Catalog(ABC):
    """One replica's registered names. A `tenant` limits a listing to its own."""

    def __init__(self, tiers: TieredCache, loader: CacheLoader, metrics: Metrics) -> None:
        self._tiers, self._loader, self._metrics = tiers, loader, metrics
        # Is called when the names may have changed on another replica.
        self.on_change: Callable[[], None] = lambda: None

    @property
    @abstractmethod
    def pins(self) -> Pins: ...

    @abstractmethod
    async def open(self, at_start: Mapping[str, Record]) -> None: ...

    @abstractmethod
    async def find(self, name: str) -> Record | None:
        """A name's record, as of the last look at the registry."""

    @abstractmethod
    def peek(self, name: str) -> Record | None:
        """A name's record when this replica last looked, if it ever has."""

    def knows(self, name: str) -> bool:
        return self.peek(name) is not None

    @abstractmethod
    async def look_again(self) -> None:
        """Briefly waits for news, as what a caller names may have been added a moment ago elsewhere."""

    @abstractmethod
    async def latest(self, name: str) -> Record | None:
        """A name's record as it is now, for a call that is about to change it."""

    @abstractmethod
    async def change(self, name: str, edit: Edit, *, fresh: Version | None = None) -> Edited:
        """Returns once the edit is stored. `fresh` is a version just prepared, and held by `using`."""

    @abstractmethod
    async def page(self, tenant: Tenant | None, start: int, limit: int) -> Page: ...

    @abstractmethod
    async def names(self, tenant: Tenant | None, start: int, limit: int) -> tuple[list[str], bool]:
        """As `page`, without reading the records."""

    @abstractmethod
    async def count(self, tenant: Tenant, most: int) -> int: ...

    async def refetch(self, name: str, version: Version) -> None:
        """Brings an evicted or damaged version back to the disk, from its source."""
        if version.src == UPLOAD:
            raise StorageError(
                f"This version of {safe_repr(name)} was uploaded, and the only copy has been removed or "
                "damaged. Upload it again."
            )
        await self._loader.again_from_source(version.src, f"Adapter {safe_repr(name)}", version.digest)


class LocalCatalog(Catalog):
    """Names that are in this replica's memory alone. Without a registry, all are."""

    def __init__(self, tiers: TieredCache, loader: CacheLoader, metrics: Metrics) -> None:
        super().__init__(tiers, loader, metrics)
        self.records: dict[str, Record] = {}
        self._pins: dict[str, str | None] = {}

    @property
    def pins(self) -> Pins:
        return self._pins

    async def open(self, at_start: Mapping[str, Record]) -> None:
        for name, record in at_start.items():
            self._set(name, record)

    async def find(self, name: str) -> Record | None:
        return self.records.get(name)

    def peek(self, name: str) -> Record | None:
        return self.records.get(name)

    async def look_again(self) -> None:
        """Nobody else changes these names."""

    async def latest(self, name: str) -> Record | None:
        return self.records.get(name)

    async def change(self, name: str, edit: Edit, *, fresh: Version | None = None) -> Edited:
        edited = edit(self.records.get(name), self._pins)
        self._set(name, edited)
        return edited

    async def page(self, tenant: Tenant | None, start: int, limit: int) -> Page:
        names, has_more = NameOrder(self.records).page(tenant, start, limit)
        return Page({name: self.records[name] for name in names}, has_more)

    async def names(self, tenant: Tenant | None, start: int, limit: int) -> tuple[list[str], bool]:
        return NameOrder(self.records).page(tenant, start, limit)

    async def count(self, tenant: Tenant, most: int) -> int:
        return NameOrder(self.records).count(tenant, most)

    def _set(self, name: str, edited: Edited) -> None:
        before = self.records.pop(name, None)
        self._pins.pop(name, None)
        if isinstance(edited, Record):
            self.records[name] = edited
            self._pins |= {name: edited.current} if edited.pin else {}
            # New claims come before old ones go, as both may be for one digest.
            for claim in unstored_claims(edited):
                self._tiers.claim(claim)
        elif edited:
            self._pins[name] = None
        for claim in unstored_claims(before) if before else ():
            self._tiers.release(claim)
        if before and name not in self.records:
            self._metrics.forget(name)


def unstored_claims(record: Record) -> list[Claim]:
    """The claims of a record that no registry holds. Its older versions are the first to be evicted."""

    def cost(version: Version) -> EvictionCost:
        if version.digest not in record.in_use:
            return EvictionCost.STORED
        return EvictionCost.PROHIBITIVE if version.src == UPLOAD else EvictionCost.REFETCHABLE

    return [Claim(version.digest, cost(version)) for version in claimed_versions(record)]


def claimed_versions(record: Record) -> list[Version]:
    """The versions that a name keeps in the cache. Merges have a limit of their own, named or not."""
    return [version for version in record.versions if not recipe_json(version.src)]
