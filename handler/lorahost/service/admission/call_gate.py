"""`interface.SequenceGate` for one call and one adapter."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from lorahost.engine.interface import ReportOutput, SequenceRequest
from lorahost.errors import GenerationFailed
from lorahost.service.admission.admission import Admission
from lorahost.service.admission.slots import SlotNeed
from lorahost.service.admission.ticket import Ticket
from lorahost.tenants.tenant import Tenant


class CallGate:
    """Takes the call's sequences through the scheduler, and keeps the queue's and the quota's counts."""

    def __init__(
        self, admission: Admission, ticket: Ticket, tenant: Tenant, observe_wait: Callable[[float], None]
    ) -> None:
        self.tenant = tenant
        self.need: SlotNeed | None = None
        # What keeps the adapter in host memory. It is closed with the last sequence, as the caller may take
        # far longer to read the reply than the engine took to write it.
        self.adapter_holds = AsyncExitStack()
        self._admission, self._ticket, self._observe_wait = admission, ticket, observe_wait
        # How many sequences have yet to finish, if that is known.
        self._left: int | None = None
        self._is_closed = False
        self.first_token_at: float | None = None

    def expect(self, sequences: int, *, in_rounds: bool = False) -> None:
        """Counts the call's sequences in the queue, which may refuse it. A beam search runs `in_rounds`."""
        self._left = None if in_rounds else sequences
        self._ticket.sequences[self.tenant.name] += sequences
        self._admission.enter(self._ticket, self.tenant)

    async def close(self) -> None:
        self._is_closed = True
        await self.adapter_holds.aclose()

    def start(self, request: SequenceRequest) -> bool:
        ticket = self._ticket
        if ticket.is_refused:
            return False
        # The quota may have run out while the call waited.
        if not ticket.has_started and (refusal := self._admission.quotas.refusal(self.tenant)):
            ticket.refuse(refusal)
            return False
        ticket.has_started = True
        if request.is_first_choice:
            self._admission.quotas.charge(self.tenant, request.prompt_tokens)
        return True

    @asynccontextmanager
    async def admit(self, request: SequenceRequest) -> AsyncIterator[ReportOutput]:
        scheduler, quotas, since = self._admission.scheduler, self._admission.quotas, time.monotonic()
        try:
            async with scheduler.run(request, self) as sequence:
                if self._is_closed:
                    raise GenerationFailed("The call has ended.")
                if self.need:
                    self._observe_wait(time.monotonic() - since)

                def report(tokens: int, cached: int) -> None:
                    self.first_token_at = self.first_token_at or time.monotonic()
                    scheduler.advance(sequence, tokens, cached)
                    if self.tenant.tokens_per_minute:
                        quotas.charge(self.tenant, tokens)

                yield report
        finally:
            await self._count_finished()

    async def _count_finished(self) -> None:
        if self._left and not self._is_closed and not self._ticket.is_refused:
            self._left -= 1
            self._ticket.sequences[self.tenant.name] -= 1
            self._admission.queue.recount(self._ticket, self.tenant)
            if not self._left:
                await self.close()
