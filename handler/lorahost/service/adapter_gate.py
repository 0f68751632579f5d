"""Lets any number of requests in, for a bounded number of distinct adapters, and starves none."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager


class AdapterGate:
    """A limit on how many distinct adapters are in use at once. Each is known by a key.

    Keys wait in order of arrival. For each waiting key, one key in use stops taking new requests, so that
    its place drains.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        # Each pinned key has a place of its own, whether it is in use or not.
        self._pinned: frozenset[str] = frozenset()
        self._holders: Counter[str] = Counter()
        self._waiting: dict[str, list[asyncio.Future[None]]] = {}
        self._draining: list[str] = []

    def __contains__(self, key: str) -> bool:
        return key in self._holders

    def pin(self, keys: Collection[str]) -> None:
        self._pinned = frozenset(keys)
        self._admit()

    @asynccontextmanager
    async def hold(self, key: str) -> AsyncIterator[None]:
        turn = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(key, []).append(turn)
        self._admit()
        try:
            await turn
            yield
        finally:
            if turn.done() and not turn.cancelled():
                self._holders -= Counter([key])
            elif turn in self._waiting.get(key, ()):
                self._waiting[key].remove(turn)
                if not self._waiting[key]:
                    del self._waiting[key]
            self._admit()

    def _admit(self) -> None:
        for key in list(self._waiting):
            if key not in self._holders and self._has_room(key):
                self._let_in(key)
        outside = sum(key not in self._holders for key in self._waiting)
        unpinned = self._holders.keys() - self._pinned
        # Those chosen earlier stay chosen, or none might ever empty.
        chosen = [key for key in self._draining if key in unpinned]
        self._draining = (chosen + sorted(unpinned - set(chosen), key=self._holders.__getitem__))[:outside]
        for key in list(self._waiting):
            if key in self._holders and key not in self._draining:
                self._let_in(key)

    def _has_room(self, key: str) -> bool:
        if len(self._holders) >= self._capacity:
            return False
        return key in self._pinned or len(self._holders.keys() | self._pinned) < self._capacity

    def _let_in(self, key: str) -> None:
        for turn in self._waiting.pop(key):
            if not turn.cancelled():
                self._holders[key] += 1
                turn.set_result(None)
