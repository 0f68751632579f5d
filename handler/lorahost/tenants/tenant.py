"""One customer of the server: what it may call, and how much."""

from collections.abc import Iterable
from typing import NamedTuple


class Tenant(NamedTuple):
    """A tenant's rights, share and quotas. `adapters` holds patterns, in which only `*` is a wildcard."""

    name: str
    adapters: tuple[str, ...] = ()
    base: bool = False
    manage: bool = False
    weight: float = 1
    max_concurrent_requests: int | None = None
    tokens_per_minute: int | None = None

    def owns(self, adapter: str) -> bool:
        return any(_matches(pattern, adapter) for pattern in self.adapters)

    def own_names(self, names: Iterable[str]) -> list[str]:
        # Nearly all of a large server's names fail this far quicker test.
        starts = tuple(pattern.partition("*")[0] for pattern in self.adapters)
        return [name for name in names if name.startswith(starts) and self.owns(name)]


def _matches(pattern: str, name: str) -> bool:
    if "*" not in pattern:
        return name == pattern
    # A name can become a path in the adapter store, where `acme/../other` would be another tenant's.
    if not {"", ".", ".."}.isdisjoint(name.split("/")):
        return False
    prefix, *middle, suffix = pattern.split("*")
    start, end = len(prefix), len(name) - len(suffix)
    if start > end or not name.startswith(prefix) or not name.endswith(suffix):
        return False
    # The earliest place for each part leaves the most room for the rest, so there is no backtracking.
    for part in middle:
        found = name.find(part, start, end)
        if found < 0:
            return False
        start = found + len(part)
    return True
