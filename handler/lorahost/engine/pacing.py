"""Cuts a call's formatting of log-probs into slices, between which the event loop serves other callers.

A thread would not do: it holds the interpreter's lock just as long, and cannot be cancelled.
"""

import asyncio
from functools import lru_cache

# A few milliseconds of work.
SLICE_LOGPROBS = 256


class Pacer:
    """The count of the log-probs that one call has formatted since it last paused."""

    def __init__(self) -> None:
        self._count = 0

    async def add(self, logprobs: int) -> None:
        """Counts finished work, and pauses once it makes a slice."""
        self._count += logprobs
        if self._count >= SLICE_LOGPROBS:
            # Calls go on one at a time, so a turn of the loop is no longer with many of them.
            async with _lock_of(asyncio.get_running_loop()):
                await asyncio.sleep(0)
            self._count = 0


@lru_cache(maxsize=1)
def _lock_of(_loop: asyncio.AbstractEventLoop) -> asyncio.Lock:
    return asyncio.Lock()
