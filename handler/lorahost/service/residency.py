"""The adapters in host memory and in slots, under the names that would reach them now."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from lorahost.service.cache.tiers import TieredCache
from lorahost.service.resolvers.catalog import Catalog
from lorahost.service.resolvers.on_demand import OnDemandAdapters
from lorahost.service.resolvers.resolver import Resolver

# With more adapters than this in host memory, those without a slot or a queue are checked only so often.
FEW_ADAPTERS, MANY_ADAPTERS_SECONDS = 32, 0.5


class Resident(NamedTuple):
    """The version in memory that a name stands for."""

    has_slot: bool
    is_pinned: bool
    rank: int


class Residency:
    """Checks the names that loaded adapters were asked for by, against what this replica last saw of them.

    A router matches the name in a request letter by letter, so NAME@VERSION is a name of its own here.
    """

    def __init__(
        self, catalog: Catalog, on_demand: OnDemandAdapters, resolver: Resolver, tiers: TieredCache
    ) -> None:
        self._catalog, self._on_demand = catalog, on_demand
        self._resolver, self._tiers = resolver, tiers
        self._in_host: dict[str, Resident] = {}
        self._checked_at = -float("inf")

    def in_host(self) -> dict[str, Resident]:
        """All that are in host memory, as if none had a slot."""
        loaded, now = self._tiers.loaded, time.monotonic()
        if len(loaded) <= FEW_ADAPTERS or now - self._checked_at >= MANY_ADAPTERS_SECONDS:
            self._in_host, self._checked_at = self.names_of(loaded), now
        return self._in_host

    def names_of(self, digests: Iterable[str], *, has_slot: bool = False) -> dict[str, Resident]:
        """In a rollout, one name reaches two digests."""
        found: dict[str, Resident] = {}
        pinned = self._tiers.pinned
        # A pin loads an adapter that no caller may have named yet.
        pins = {name: name for name in self._catalog.pins}
        for digest in filter(self._tiers.loaded.__contains__, digests):
            adapter = self._tiers.loaded[digest]
            rank, is_pinned = adapter.handle.prepared.summary.rank, digest in pinned
            resident = Resident(has_slot, is_pinned, rank)
            for spelling, name in (adapter.names | pins if is_pinned else adapter.names).items():
                if self._reaches(spelling, name, digest):
                    found[spelling] = resident
        return found

    def _reaches(self, spelling: str, name: str, digest: str) -> bool:
        if not (record := self._catalog.peek(name)):
            # The second is the key of a source, whose name is its location.
            seen = (self._on_demand.peek(name), self._on_demand.peek(f"\0{name}"))
            return any(one and one.version and one.version.digest == digest for one in seen)
        if spelling != name:
            versions = [one for one in record.versions if one.digest.startswith(_prefix(spelling))]
        elif record.current == digest and not (record.candidate or record.version(digest).recipe):
            return True
        else:
            shares = {record.current: 100 - record.traffic, record.candidate: record.traffic}
            versions = [one for one in record.versions if shares.get(one.digest)]
        return any(self._resolver.served_digest(name, version) == digest for version in versions)


def _prefix(spelling: str) -> str:
    return spelling.rpartition("@")[2].lower()
