"""Cuts a call's work, such as formatting log-probs, into slices between which other callers are served.

A thread would not do: it holds the interpreter's lock just as long, and cannot be cancelled.
"""

import asyncio
from collections.abc import Iterator, Sequence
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


def slices_by_size(sizes: Sequence[int], enough: int) -> Iterator[slice]:
    """Cuts items of these sizes into turns of work. A turn ends with the item that brings it to `enough`."""
    start = total = 0
    for end, size in enumerate(sizes, 1):
        total += size
        if total >= enough or end == len(sizes):
            yield slice(start, end)
            start, total = end, 0
