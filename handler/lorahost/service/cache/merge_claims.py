"""Which merges are kept, within option.merge_cache_size. Their claims are the only ones that merges have."""

from collections import Counter, OrderedDict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from lorahost.current_tenant import current_tenant
from lorahost.service.cache.disk import EvictionCost
from lorahost.service.cache.tiers import Claim, TieredCache

MOST_MERGES = 4096


class _Kept(NamedTuple):
    """A merge's size, and the tenant that first asked for it."""

    tenant: str
    size: int


class MergeClaims:
    """Room is made at the cost of the tenant whose merges take most, so new weights push out only their like.

    `in_host` is how many of a tenant's merges may stay in host memory while another adapter needs the room.
    """

    def __init__(self, tiers: TieredCache, limit: int, in_host: int) -> None:
        self._tiers, self._limit, self._in_host = tiers, limit, in_host
        # By digest, the least recently used first.
        self._kept: OrderedDict[str, _Kept] = OrderedDict()
        self._sizes: Counter[str] = Counter()
        tiers.first_to_leave_host = self._surplus

    def keep(self, digest: str) -> None:
        """Notes a use of a merge that is in the disk cache. It stays, even if it alone is over the limit."""
        if digest in self._kept:
            self._kept.move_to_end(digest)
            return
        size = self._tiers.disk.size_of(digest)
        self._sizes[tenant := current_tenant.get()] += size
        self._kept[digest] = _Kept(tenant, size)
        self._tiers.claim(Claim(digest, EvictionCost.STORED))
        while len(self._kept) > 1 and (self._sizes.total() > self._limit or len(self._kept) > MOST_MERGES):
            self._release(self._next_to_go(digest))

    def _next_to_go(self, newest: str) -> str:
        """The least recently used merge of the tenant that has most of what ran out: bytes, or places."""
        is_too_large = self._sizes.total() > self._limit
        taken = self._sizes if is_too_large else Counter(kept.tenant for kept in self._kept.values())
        others = (one for one in self._kept if one != newest)
        return max(others, key=lambda one: taken[self._kept[one].tenant])

    def _release(self, digest: str) -> None:
        kept = self._kept.pop(digest)
        self._sizes -= Counter({kept.tenant: kept.size})
        self._tiers.release(Claim(digest, EvictionCost.STORED))

    def _surplus(self, digests: Sequence[str]) -> Collection[str]:
        """Of these adapters in host memory, the merges of the tenants that have too many there."""
        tenants = {digest: self._kept[digest].tenant for digest in digests if digest in self._kept}
        counts = Counter(tenants.values())
        return {digest for digest, tenant in tenants.items() if counts[tenant] > self._in_host}
