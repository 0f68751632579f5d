"""The limits on what is running or waiting, counted in sequences."""

from dataclasses import dataclass, field

from lorahost.errors import Overloaded, QuotaExceeded
from lorahost.service.admission.ticket import Ticket
from lorahost.tenants.tenant import Tenant


@dataclass
class _Load:
    """One tenant's calls, the oldest first, and what each counts for."""

    tenant: Tenant
    calls: dict[Ticket, int] = field(default_factory=dict)
    total: int = 0


class Queue:
    """Each tenant's load. A call counts once for each sequence that it has left, and at least once.

    A call of any size gets in while the others leave room, so none is too large ever to run.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._loads: dict[str, _Load] = {}
        self._total = 0

    def enter(self, ticket: Ticket, tenant: Tenant) -> None:
        """Counts a call that is new or has grown. Raises Overloaded, or refuses a heavier tenant's call."""
        if not ticket.has_started:
            load = self._loads.get(tenant.name) or _Load(tenant)
            others = load.total - load.calls.get(ticket, 0)
            if (limit := tenant.max_concurrent_requests) and others >= limit:
                raise QuotaExceeded(
                    f"This tenant has {others} completions running or waiting, and its "
                    f"max_concurrent_requests is {limit}. Try again when one has ended."
                )
            # A list of adapters may count against several tenants.
            own = (self._loads[name].calls.get(ticket, 0) for name in ticket.sequences if name in self._loads)
            if (total := self._total - sum(own)) >= self._size:
                own_share = (others + max(1, ticket.sequences[tenant.name])) / tenant.weight
                self._make_room(ticket, own_share, total)
        self.recount(ticket, tenant)

    def recount(self, ticket: Ticket, tenant: Tenant) -> None:
        load, count = (
            self._loads.setdefault(tenant.name, _Load(tenant)),
            max(1, ticket.sequences[tenant.name]),
        )
        change = count - load.calls.get(ticket, 0)
        load.tenant, load.calls[ticket], load.total = tenant, count, load.total + change
        self._total += change
        # This also enters the tenant's name in the ticket, for `leave`.
        ticket.sequences[tenant.name] += 0

    def leave(self, ticket: Ticket) -> None:
        for name in ticket.sequences:
            if (load := self._loads.get(name)) and (count := load.calls.pop(ticket, 0)):
                load.total -= count
                self._total -= count
                if not load.calls:
                    del self._loads[name]

    def _make_room(self, newcomer: Ticket, own_share: float, total: int) -> None:
        full = Overloaded(
            f"The server has job_queue_size={self._size} requests, and no tenant has more of them than "
            "this one. Try again shortly."
        )
        heavier = [load for load in self._loads.values() if load.total / load.tenant.weight > own_share]
        if not heavier:
            raise full
        if newcomer.has_made_room:
            return
        heavier.sort(key=lambda load: -load.total / load.tenant.weight)
        # Nothing is pre-empted. So if all of the heaviest tenant's calls have started, the queue may grow.
        may_grow = total < 2 * self._size + heavier[0].total
        calls = (ticket for load in (heavier[:1] if may_grow else heavier) for ticket in reversed(load.calls))
        if newest := next((one for one in calls if not one.has_started and one is not newcomer), None):
            self.leave(newest)
            newest.refuse(full)
            newcomer.has_made_room = True
        elif not may_grow:
            raise full
