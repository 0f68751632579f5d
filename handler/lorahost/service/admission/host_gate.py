"""Lets any number of requests in, for as many distinct adapters as host memory holds, and starves none."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import NamedTuple

from lorahost.current_tenant import current_tenant


class _Wish(NamedTuple):
    tenant: str
    digest: str


class HostGate:
    """A limit on how many distinct adapters are in use at once, and on how many of them are one tenant's.

    A free place goes to the tenant that holds fewest. For each waiting adapter, one that is in use stops
    taking new requests, so that its place drains.
    """

    def __init__(self, capacity: int, per_tenant: int) -> None:
        self._capacity, self._per_tenant = capacity, per_tenant
        # Each pinned digest has a place of its own, whether it is in use or not.
        self._pinned: frozenset[str] = frozenset()
        self._holders: Counter[str] = Counter()
        # For each digest in use, the tenant that was given its place.
        self._tenants: dict[str, str] = {}
        self._waiting: dict[_Wish, list[asyncio.Future[None]]] = {}
        self._draining: set[str] = set()

    def __contains__(self, digest: str) -> bool:
        return digest in self._holders

    def pin(self, digests: Collection[str]) -> None:
        self._pinned = frozenset(digests)
        self._admit()

    @asynccontextmanager
    async def hold(self, digest: str) -> AsyncIterator[None]:
        wish, turn = _Wish(current_tenant.get(), digest), asyncio.get_running_loop().create_future()
        self._waiting.setdefault(wish, []).append(turn)
        self._admit()
        try:
            await turn
            yield
        finally:
            if turn.done() and not turn.cancelled():
                self._holders[digest] -= 1
                if not self._holders[digest]:
                    del self._holders[digest], self._tenants[digest]
            elif turn in self._waiting.get(wish, ()):
                self._waiting[wish].remove(turn)
                if not self._waiting[wish]:
                    del self._waiting[wish]
            self._admit()

    def _admit(self) -> None:
        if not self._waiting:
            self._draining.clear()
            return
        while wish := self._next_for_a_place():
            self._let_in(wish)
        self._choose_draining()
        for wish in list(self._waiting):
            if wish.digest in self._holders and wish.digest not in self._draining:
                self._let_in(wish)

    def _outside(self) -> list[_Wish]:
        return [wish for wish in self._waiting if wish.digest not in self._holders]

    def _places(self) -> Counter[str]:
        """How many places each tenant holds, without the pinned ones."""
        return Counter(tenant for digest, tenant in self._tenants.items() if digest not in self._pinned)

    def _next_for_a_place(self) -> _Wish | None:
        if len(self._holders) >= self._capacity or not (outside := self._outside()):
            return None
        places, has_room = self._places(), len(self._holders.keys() | self._pinned) < self._capacity
        ready = (
            wish
            for wish in outside
            if wish.digest in self._pinned or (has_room and places[wish.tenant] < self._per_tenant)
        )
        return min(ready, key=lambda wish: places[wish.tenant], default=None)

    def _choose_draining(self) -> None:
        before, self._draining = self._draining, set()
        if not (outside := self._outside()):
            return
        wanted, places = Counter(wish.tenant for wish in outside), self._places()
        # Those chosen earlier stay chosen, or none might ever empty.
        candidates = sorted(
            self._holders.keys() - self._pinned,
            key=lambda digest: (digest not in before, -places[self._tenants[digest]], self._holders[digest]),
        )
        for tenant, count in wanted.items():
            own_only = places[tenant] >= self._per_tenant
            chosen = [digest for digest in candidates if not own_only or self._tenants[digest] == tenant]
            self._draining.update(chosen[:count])
            if not (candidates := [digest for digest in candidates if digest not in self._draining]):
                return

    def _let_in(self, wish: _Wish) -> None:
        for turn in self._waiting.pop(wish):
            if not turn.cancelled():
                self._holders[wish.digest] += 1
                self._tenants.setdefault(wish.digest, wish.tenant)
                turn.set_result(None)
