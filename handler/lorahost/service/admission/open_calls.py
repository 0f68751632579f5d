"""The limits on calls that take no place in the queue, and on the bytes that calls bring."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from lorahost.errors import Overloaded
from lorahost.service.admission.ticket import Ticket
from lorahost.settings import Settings

MAX_ADMIN_CALLS, MAX_ADMIN_CALLS_OF_A_TENANT = 256, 32
_MAX_BODY_BYTES = 2**30
# A body up to this size is never refused for the sake of others.
_SMALL_BODY = 2**20


class OpenCalls:
    """The calls of one kind that are in progress, and their bytes, in all and for each tenant with a key."""

    def __init__(self) -> None:
        # The oldest is first.
        self.tickets: dict[Ticket, None] = {}
        self._calls: Counter[str] = Counter()
        self._bytes: Counter[str] = Counter()
        self._all_bytes = 0

    @contextmanager
    def counting(self, ticket: Ticket) -> Iterator[None]:
        name = _name(ticket)
        self.tickets[ticket] = None
        self._calls[name] += 1
        try:
            yield
        finally:
            del self.tickets[ticket]
            self._add_bytes(ticket, -ticket.size)
            self._calls[name] -= 1
            if not self._calls[name]:
                del self._calls[name], self._bytes[name]

    def _add_bytes(self, ticket: Ticket, size: int) -> None:
        ticket.size += size
        self._bytes[_name(ticket)] += size
        self._all_bytes += size


class InferenceCalls(OpenCalls):
    """The inference calls, whose bodies are in memory."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._most_calls = 3 * settings.job_queue_size + 1024
        self._most_bytes = max(_MAX_BODY_BYTES, 2 * settings.max_request_size)

    def make_room(self) -> None:
        """Bounds the calls whose body, which names their tenant, has yet to come. The slowest gives way."""
        if len(self.tickets) >= self._most_calls:
            unnamed = (ticket for ticket in self.tickets if not (ticket.sequences or ticket.is_refused))
            if slowest := next(unnamed, None):
                slowest.refuse(Overloaded("Too many bodies are on their way. Try again shortly."))

    def count_bytes(self, ticket: Ticket, size: int) -> None:
        self._add_bytes(ticket, size)
        # A tenant may hold as much as is left for the others.
        needed = self._bytes[ticket.tenant.name] if ticket.tenant else 0
        if ticket.size > _SMALL_BODY and self._most_bytes - self._all_bytes < needed:
            raise Overloaded("The server holds too many large requests. Try again shortly.")


class AdminCalls(OpenCalls):
    """The calls to the adapter routes, whose uploads are on the disk."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._most_bytes = settings.max_adapter_size

    def check(self, ticket: Ticket) -> None:
        # The operator's calls are counted apart, so tenants cannot lock it out.
        own, limit = self._calls[_name(ticket)], MAX_ADMIN_CALLS
        if ticket.tenant:
            left = MAX_ADMIN_CALLS - len(self.tickets) + self._calls[""]
            limit = min(MAX_ADMIN_CALLS_OF_A_TENANT, left)
        if own >= limit:
            raise Overloaded(f"The server is working on {own} adapter calls of yours. Try again shortly.")

    def count_bytes(self, ticket: Ticket, size: int) -> None:
        self._add_bytes(ticket, size)
        if ticket.tenant and self._bytes[ticket.tenant.name] > self._most_bytes:
            raise Overloaded(
                f"This tenant's uploads in progress pass option.max_adapter_size={self._most_bytes} bytes "
                "together. Send them one after another."
            )


def _name(ticket: Ticket) -> str:
    return ticket.tenant.name if ticket.tenant else ""
