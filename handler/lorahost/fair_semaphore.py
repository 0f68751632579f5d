"""A semaphore at which tenants take turns."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from lorahost.current_tenant import current_tenant
from lorahost.errors import Overloaded

# For one tenant. Work that several calls share goes on waiting when they have left, outside any other count.
MAX_WAITING = 16_384


class FairSemaphore:
    """A number of places. A free one goes to the waiting tenant that holds fewest, and among equals in turn.

    The last place is kept for a tenant that holds none, as the work in the others may take minutes.
    """

    def __init__(self, places: int) -> None:
        self._free = places
        self._held: Counter[str] = Counter()
        # The tenant that was served longest ago is first.
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}

    @asynccontextmanager
    async def hold(self) -> AsyncIterator[None]:
        tenant, turn = current_tenant.get(), asyncio.get_running_loop().create_future()
        if len(turns := self._waiting.setdefault(tenant, deque())) >= MAX_WAITING:
            raise Overloaded("This tenant has too much work waiting on the server. Try again shortly.")
        turns.append(turn)
        self._hand_out()
        try:
            await turn
            yield
        finally:
            if not turn.cancel() and not turn.cancelled():
                self._free += 1
                self._held -= Counter([tenant])
                self._hand_out()

    def _hand_out(self) -> None:
        while self._free and self._waiting:
            tenant = min(self._waiting, key=self._held.__getitem__)
            if self._free == 1 and self._held[tenant]:
                return
            turns = self._waiting.pop(tenant)
            if not (turn := turns.popleft()).cancelled():
                self._free -= 1
                self._held[tenant] += 1
                turn.set_result(None)
            if turns:
                self._waiting[tenant] = turns
