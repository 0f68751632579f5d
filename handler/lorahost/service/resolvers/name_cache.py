"""What a replica remembers of the names that it was asked for, within a bound."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from lorahost.service.cache.tiers import Claim, TieredCache

MOST_ADAPTERS, MOST_MISSES = 32_768, 10_000

Entry = TypeVar("Entry")


class NameCache(Generic[Entry]):
    """Entries by key, each with claims that keep its versions in the adapter cache. The least used go first.

    Misses are counted apart, so that calls to unknown names evict no adapter.
    """

    def __init__(self, tiers: TieredCache, on_dropped: Callable[[Entry], None]) -> None:
        self._tiers, self._on_dropped = tiers, on_dropped
        self._adapters: OrderedDict[str, tuple[Entry, Sequence[Claim]]] = OrderedDict()
        self._misses: OrderedDict[str, Entry] = OrderedDict()

    def get(self, key: str) -> Entry | None:
        if key in self._adapters:
            self._adapters.move_to_end(key)
            return self._adapters[key][0]
        if key in self._misses:
            self._misses.move_to_end(key)
        return self._misses.get(key)

    def peek(self, key: str) -> Entry | None:
        return self._adapters[key][0] if key in self._adapters else self._misses.get(key)

    def entries(self) -> list[Entry]:
        return [entry for entry, _ in self._adapters.values()] + list(self._misses.values())

    def put(self, key: str, entry: Entry, claims: Sequence[Claim] | None) -> None:
        """`claims` is None for a miss."""
        # New claims come before old ones go, as both may be for one digest.
        for claim in claims or ():
            self._tiers.claim(claim)
        self._misses.pop(key, None)
        if before := self._adapters.pop(key, None):
            self._release(*before, is_dropped=claims is None)
        if claims is not None:
            self._adapters[key] = entry, claims
        else:
            self._misses[key] = entry
        if len(self._adapters) > MOST_ADAPTERS:
            self._release(*self._adapters.popitem(last=False)[1], is_dropped=True)
        if len(self._misses) > MOST_MISSES:
            self._misses.popitem(last=False)

    def _release(self, entry: Entry, claims: Sequence[Claim], *, is_dropped: bool) -> None:
        for claim in claims:
            self._tiers.release(claim)
        if is_dropped:
            self._on_dropped(entry)
