"""Shares the engine among tenants by tokens, as the virtual token counter (VTC) of Sheng et al. does.

vLLM serves what it is given first come, first served. So it is given only what its next step has room for,
and the backlog waits here, a sequence at a time.
"""

import asyncio
import bisect
import heapq
import itertools
import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Protocol

from lorahost.engine.interface import Engine, SequenceRequest
from lorahost.service.admission.slots import SlotNeed, Slots
from lorahost.service.counting import subtract
from lorahost.tenants.tenant import Tenant

# In units of a prompt's token.
_OUTPUT_TOKEN_COST = 2
# The engine is this many steps ahead of the outputs that have arrived. So a sequence with no more tokens than
# this to go has ended by the time that its successor gets there.
_STEPS_AHEAD = 2
_FEW_ACCOUNTS = 1024


class Requester(Protocol):
    """The call that a sequence belongs to."""

    tenant: Tenant
    need: SlotNeed | None

    def start(self, request: SequenceRequest) -> bool:
        """Called when a sequence's turn has come. False drops the sequence, as the call is being refused."""


@dataclass(eq=False)
class _Account:
    """One tenant's counter and sequences."""

    tenant: Tenant
    # The cost of its tokens so far, divided by its weight.
    served: float
    running: int = 0
    # The waiting sequences by adapter, so that one without a slot holds up no other. Each list is in order.
    queues: dict[SlotNeed | None, list["Sequence"]] = field(default_factory=dict)

    @property
    def is_at_its_limit(self) -> bool:
        limit = self.tenant.max_concurrent_requests
        return limit is not None and self.running >= limit


@dataclass(eq=False)
class Sequence:
    """One completion, from joining the backlog to its last token."""

    request: SequenceRequest
    requester: Requester
    account: _Account
    # Its priority, then its number in the order of arrival.
    order: tuple[int, int]
    turn: asyncio.Future[None]
    is_running: bool = False
    has_batch_place: bool = False
    # The tokens of its prompt that the engine is expected to compute, until its first output.
    unread: int = 0
    generated: int = 0


class Scheduler:
    """The backlog. The next sequence is that of the waiting tenant which has been served least."""

    def __init__(self, engine: Engine, slots: Slots) -> None:
        self._engine, self._limits, self._slots = engine, engine.batch_limits, slots
        # A few more than a batch, to stand in at once for sequences whose end nobody could foresee.
        self._free_places = self._limits.sequences + self._limits.sequences // 32
        self._accounts: dict[str, _Account] = {}
        self._waiting: set[_Account] = set()
        self._unread: Counter[_Account] = Counter()
        self._arrivals = itertools.count()
        # The highest counter that a tenant had when its sequence started.
        self._level = 0.0
        self._prune_at = _FEW_ACCOUNTS
        # The sequences that wait, by adapter, and the number of those that are in the engine.
        self._queued: Counter[SlotNeed | None] = Counter()
        self.running = 0
        self._round_is_due = self._waits_for_a_step = False
        # Is given an adapter's digest whenever one of its sequences enters or leaves the engine.
        self.on_adapter_use: Callable[[str], None] = lambda _digest: None

    def running_digests(self) -> Collection[str]:
        return self._slots.ordinary.sequences

    def queued_digests(self) -> Collection[str]:
        return {need.digest for need in self._queued if need}

    def backlog(self) -> tuple[int, int]:
        """How many sequences wait for a slot, and how many only for their turn."""
        for_slots = sum(
            count for need, count in self._queued.items() if need and self._slots.holds_back(need)
        )
        return for_slots, self._queued.total() - for_slots

    def pin(self, ordinary: Collection[str] | None = None, vocabulary: Collection[str] | None = None) -> None:
        for pool, digests in ((self._slots.ordinary, ordinary), (self._slots.vocabulary, vocabulary)):
            if digests is not None:
                pool.pinned = frozenset(digests)
        self._plan_round()

    @asynccontextmanager
    async def run(self, request: SequenceRequest, requester: Requester) -> AsyncIterator[Sequence]:
        """Waits for the sequence's turn, and counts it as being in the engine during the block."""
        account, turn = self._account(requester.tenant), asyncio.get_running_loop().create_future()
        sequence = Sequence(request, requester, account, (request.priority, next(self._arrivals)), turn)
        if account not in self._waiting:
            self._forfeit_credit(account)
            self._waiting.add(account)
        bisect.insort(account.queues.setdefault(requester.need, []), sequence, key=lambda one: one.order)
        self._queued[requester.need] += 1
        self._plan_round()
        try:
            await turn
            yield sequence
        finally:
            if sequence.is_running:
                self._finish(sequence)
            elif sequence in account.queues.get(requester.need, ()):
                self._dequeue(sequence)
            self._plan_round()

    def advance(self, sequence: Sequence, tokens: int, cached: int) -> None:
        """Charges for an output. With the first, `cached` tokens of the prompt came from the prefix cache."""
        cost, has_changed = _OUTPUT_TOKEN_COST * tokens, self._waits_for_a_step
        if not sequence.generated and tokens:
            cost += sequence.request.prompt_tokens - cached - sequence.unread
            self._mark_read(sequence)
            has_changed = True
        sequence.account.served += cost / sequence.account.tenant.weight
        sequence.generated += tokens
        if sequence.has_batch_place and sequence.request.max_tokens - sequence.generated <= _STEPS_AHEAD:
            self._free_place(sequence)
            has_changed = True
        if has_changed:
            self._plan_round()

    def _account(self, tenant: Tenant) -> _Account:
        if len(self._accounts) > self._prune_at:
            self._forget_idle_tenants()
        account = self._accounts.setdefault(tenant.name, _Account(tenant, 0))
        # The file of tenants may have changed.
        account.tenant = tenant
        return account

    def _forget_idle_tenants(self) -> None:
        """Keeps the busy accounts, and of the idle ones those that are furthest ahead."""
        idle = [account for account in self._accounts.values() if not (account.running or account.queues)]
        for account in sorted(idle, key=lambda account: account.served)[: -_FEW_ACCOUNTS // 2]:
            del self._accounts[account.tenant.name]
        self._prune_at = max(_FEW_ACCOUNTS, 2 * len(self._accounts))

    def _forfeit_credit(self, account: _Account) -> None:
        """Raises a counter to the least of those that wait, so that idleness earns no credit."""
        others = (one.served for one in self._waiting if one is not account and not one.is_at_its_limit)
        account.served = max(account.served, min(others, default=self._level))

    def _plan_round(self) -> None:
        # Not at once, so that one round sees all that a step's outputs or a call's sequences change.
        if self._waiting and self._free_places and not self._round_is_due:
            self._round_is_due = True
            asyncio.get_running_loop().call_soon(self._round)

    def _round(self) -> None:
        def rank(account: _Account) -> tuple[float, int, _Account]:
            return account.served, min(queue[0].order[1] for queue in account.queues.values()), account

        self._round_is_due = self._waits_for_a_step = False
        self._slots.begin_round()
        heapq.heapify(turns := [rank(account) for account in self._waiting])
        # While a tenant waits for its own earlier prompts, others may get ahead of it by its next one.
        most_served = math.inf
        while turns and self._free_places and turns[0][0] < most_served:
            account = heapq.heappop(turns)[-1]
            if account.is_at_its_limit or not (sequence := self._first_with_a_slot(account)):
                continue
            if self._next_step_is_full(account):
                self._waits_for_a_step = True
                if account not in self._unread:
                    return
                cost = sequence.request.prompt_tokens / account.tenant.weight
                most_served = min(most_served, account.served + cost)
                continue
            if not sequence.turn.cancelled() and sequence.requester.start(sequence.request):
                self._start(sequence)
            self._dequeue(sequence)
            if account.queues:
                heapq.heappush(turns, rank(account))

    def _first_with_a_slot(self, account: _Account) -> Sequence | None:
        for need, queue in sorted(account.queues.items(), key=lambda item: item[1][0].order):
            if need is None or self._slots.ask(need):
                return queue[0]
        return None

    def _next_step_is_full(self, account: _Account) -> bool:
        """Whether another prompt would only wait in vLLM, for its share of a step or for the KV cache."""
        unread = self._unread.total()
        if account not in self._unread:
            # A prompt may take many steps, or wait for its grammar. So one tenant's never shut out another's.
            return unread - max(self._unread.values(), default=0) >= self._limits.tokens
        beyond_the_batch = max(0, self.running - self._limits.sequences)
        return unread >= self._limits.tokens or self._engine.queued_sequences > beyond_the_batch

    def _start(self, sequence: Sequence) -> None:
        account, need = sequence.account, sequence.requester.need
        if need:
            self._slots.take(need, allowance=min(len(account.queues[need]), self._limits.sequences))
            self.on_adapter_use(need.digest)
        self._level = max(self._level, account.served)
        sequence.unread = max(1, sequence.request.expect_uncached())
        self._unread[account] += sequence.unread
        account.served += sequence.unread / account.tenant.weight
        account.running += 1
        self.running += 1
        self._free_places -= 1
        sequence.is_running = sequence.has_batch_place = True
        sequence.turn.set_result(None)

    def _dequeue(self, sequence: Sequence) -> None:
        account, need = sequence.account, sequence.requester.need
        account.queues[need].remove(sequence)
        self._queued[need] -= 1
        if not self._queued[need]:
            del self._queued[need]
        if not account.queues[need]:
            del account.queues[need]
        if not account.queues:
            self._waiting.remove(account)

    def _finish(self, sequence: Sequence) -> None:
        if sequence.account.is_at_its_limit:
            self._forfeit_credit(sequence.account)
        sequence.account.running -= 1
        self.running -= 1
        self._mark_read(sequence)
        if sequence.has_batch_place:
            self._free_place(sequence)
        if sequence.requester.need:
            self.on_adapter_use(sequence.requester.need.digest)
            self._slots.release(sequence.requester.need)

    def _mark_read(self, sequence: Sequence) -> None:
        if sequence.unread:
            subtract(self._unread, sequence.account, sequence.unread)
            sequence.unread = 0

    def _free_place(self, sequence: Sequence) -> None:
        sequence.has_batch_place = False
        self._free_places += 1
