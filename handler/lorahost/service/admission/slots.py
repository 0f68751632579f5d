"""Which adapters have sequences in the engine, where there are only so many slots for them."""

from collections import Counter
from typing import NamedTuple

from lorahost.service.counting import subtract


class SlotNeed(NamedTuple):
    """The adapter that a sequence runs with."""

    digest: str
    # An adapter with a whole embedding or head takes a vocabulary slot too.
    has_vocabulary: bool


class SlotPool:
    """The slots of one kind."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        # Each pinned digest has a slot of its own, whether it is in use or not.
        self.pinned: frozenset[str] = frozenset()
        self.sequences: Counter[str] = Counter()

    def has_room(self, digest: str) -> bool:
        if digest in self.sequences:
            return True
        if len(self.sequences) >= self._capacity:
            return False
        return digest in self.pinned or len(self.sequences.keys() | self.pinned) < self._capacity


class Slots:
    """Both kinds of slot. For each adapter that finds none, one in use takes no more sequences, and drains.

    The scheduler asks in rounds, for the most deserving sequence first. So an adapter drains only for the
    sake of a sequence that is ahead of its own.
    """

    def __init__(self, ordinary: int, vocabulary: int) -> None:
        self.ordinary, self.vocabulary = SlotPool(ordinary), SlotPool(vocabulary)
        # How many more sequences each adapter in use may start even while it drains. Without this, adapters
        # that take turns at a slot would each run a batch of one.
        self._allowance: dict[str, int] = {}
        self._turned_away: set[str] = set()
        self._draining: set[str] = set()
        self._draining_before: set[str] = set()

    def begin_round(self) -> None:
        self._draining_before, self._draining, self._turned_away = self._draining, set(), set()

    def ask(self, need: SlotNeed) -> bool:
        """Whether a sequence of this adapter may start now. If it has no slot, one starts to drain."""
        if not (full := [pool for pool in self._pools(need) if not pool.has_room(need.digest)]):
            return need.digest not in self._draining or self._allowance[need.digest] > 0
        if need.digest not in self._turned_away:
            self._turned_away.add(need.digest)
            self._drain_one(full[0])
        return False

    def holds_back(self, need: SlotNeed) -> bool:
        """Whether this adapter has no slot, or must give its own up. Unlike `ask`, it changes nothing."""
        is_drained = need.digest in self._draining and self._allowance.get(need.digest, 1) <= 0
        return is_drained or not all(pool.has_room(need.digest) for pool in self._pools(need))

    def take(self, need: SlotNeed, allowance: int) -> None:
        """Counts a sequence in. `allowance` applies if it is the adapter's first."""
        self._allowance[need.digest] = self._allowance.get(need.digest, allowance) - 1
        for pool in self._pools(need):
            pool.sequences[need.digest] += 1

    def release(self, need: SlotNeed) -> None:
        for pool in self._pools(need):
            subtract(pool.sequences, need.digest, 1)
        if need.digest not in self.ordinary.sequences:
            del self._allowance[need.digest]

    def _pools(self, need: SlotNeed) -> list[SlotPool]:
        # The scarcer kind is first: an adapter that gives up one of those gives up an ordinary slot too.
        return [self.vocabulary, self.ordinary] if need.has_vocabulary else [self.ordinary]

    def _drain_one(self, pool: SlotPool) -> None:
        def work_left(digest: str) -> tuple[bool, int]:
            # One that was chosen in the last round stays chosen, or none might ever empty.
            left = pool.sequences[digest] + max(self._allowance[digest], 0)
            return digest not in self._draining_before, left

        if candidates := pool.sequences.keys() - pool.pinned - self._draining:
            self._draining.add(min(candidates, key=work_left))
