"""The one step that stands before the engine. A call meets its parts in this order:

1. `open_calls` counts it and its bytes.
2. `queue` and `token_quota` count it against its tenant, and refuse it or a heavier tenant's call.
3. A cold adapter waits its tenant's turn to be looked up, prepared or downloaded, and at `host_gate`.
4. Each sequence waits in `scheduler` for its tenant's turn, room in the batch and one of the `slots`.
"""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from lorahost.adapters.records import is_name
from lorahost.engine.interface import Engine
from lorahost.errors import Overloaded, safe_repr
from lorahost.fair_semaphore import FairSemaphore
from lorahost.service.admission.host_gate import HostGate
from lorahost.service.admission.open_calls import AdminCalls, InferenceCalls
from lorahost.service.admission.queue import Queue
from lorahost.service.admission.scheduler import Scheduler
from lorahost.service.admission.slots import Slots
from lorahost.service.admission.ticket import Ticket
from lorahost.service.admission.token_quota import TokenQuotas
from lorahost.service.counting import counted
from lorahost.settings import Settings
from lorahost.tenants.tenant import Tenant

STORE_LOOKUPS, REGISTRY_LOOKUPS, REGISTRY_CHANGES, PREPARATIONS = 16, 16, 8, 4
_BODIES_OF_LINES = 4


class Waiting(NamedTuple):
    """What admission holds back, by what it waits for."""

    # Calls whose adapter is not in host memory yet. Their number of sequences is not known.
    adapter: int
    # Sequences.
    slot: int
    turn: int


class Admission:
    """Every limit that calls share."""

    def __init__(self, settings: Settings, engine: Engine) -> None:
        self.inference_calls, self.admin_calls = InferenceCalls(settings), AdminCalls(settings)
        self.queue, self.quotas = Queue(settings.job_queue_size), TokenQuotas()
        self.lookups, self.preparations = FairSemaphore(STORE_LOOKUPS), FairSemaphore(PREPARATIONS)
        self.registry_lookups = FairSemaphore(REGISTRY_LOOKUPS)
        self.registry_changes = FairSemaphore(REGISTRY_CHANGES)
        # Fewer than the event loop has threads, so that downloads never take them all.
        self.downloads = FairSemaphore(min(16, (os.cpu_count() or 1) + 2))
        # One tenant can fill every slot with this many, and leaves the rest of host memory to others.
        self.host = HostGate(settings.host_slots, max(settings.max_loras, settings.host_slots // 2))
        self.scheduler = Scheduler(engine, Slots(settings.max_loras, settings.max_vocabulary_adapters))
        self._per_adapter = settings.max_requests_per_adapter
        self._adapter_calls: Counter[str] = Counter()
        self._bodies_of_lines: Counter[str] = Counter()
        # The calls that wait for their adapter, by its name in the request. "" is any that cannot be a name.
        self.loading: Counter[str] = Counter()

    def waiting(self) -> Waiting:
        return Waiting(self.loading.total(), *self.scheduler.backlog())

    def waiting_for_adapter(self, name: str) -> AbstractContextManager[None]:
        return counted(self.loading, name if is_name(name) else "")

    def tickets(self) -> list[Ticket]:
        return [*self.inference_calls.tickets, *self.admin_calls.tickets]

    @contextmanager
    def inference_call(self, ticket: Ticket) -> Iterator[None]:
        """Counts the call during the block. One with a tenant's key is judged before its body is read."""
        self.inference_calls.make_room()
        try:
            with self.inference_calls.counting(ticket):
                if ticket.tenant:
                    self.enter(ticket, ticket.tenant)
                yield
        finally:
            self.queue.leave(ticket)

    @contextmanager
    def body_of_lines(self, ticket: Ticket) -> Iterator[None]:
        """For a call whose lines are calls of their own. They take its place in the queue."""
        self.queue.leave(ticket)
        name = ticket.tenant.name if ticket.tenant else ""
        if ticket.tenant and self._bodies_of_lines[name] >= _BODIES_OF_LINES:
            raise Overloaded(f"A tenant may have {_BODIES_OF_LINES} bodies of JSON lines open. Wait for one.")
        with counted(self._bodies_of_lines, name):
            yield

    @contextmanager
    def admin_call(self, ticket: Ticket) -> Iterator[None]:
        self.admin_calls.check(ticket)
        with self.admin_calls.counting(ticket):
            yield

    def enter(self, ticket: Ticket, tenant: Tenant) -> None:
        """Counts a call against a tenant, at first and again once its sequences are known. May refuse it."""
        if not ticket.has_started and (refusal := self.quotas.refusal(tenant)):
            raise refusal
        self.queue.enter(ticket, tenant)

    @contextmanager
    def adapter_call(self, name: str) -> Iterator[None]:
        if self._per_adapter and self._adapter_calls[name] >= self._per_adapter:
            raise Overloaded(
                f"{safe_repr(name)} has {self._per_adapter} requests running or waiting, which is "
                "option.max_requests_per_adapter. Try again shortly."
            )
        with counted(self._adapter_calls, name):
            yield
