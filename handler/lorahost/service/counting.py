"""Counts of what is in progress, by key."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

Key = TypeVar("Key")


@contextmanager
def counted(counts: Counter[str], key: str) -> Iterator[None]:
    """Adds one to the key's count during the block. At zero the key goes, so `in` says if it is in use."""
    counts[key] += 1
    try:
        yield
    finally:
        subtract(counts, key, 1)


def subtract(counts: Counter[Key], key: Key, amount: int) -> None:
    """At zero the key goes. Subtracting a Counter does that too, but looks at every key."""
    counts[key] -= amount
    if counts[key] <= 0:
        del counts[key]
