"""Keeps the event loop turning while the engine writes faster than a caller is served.

vLLM merges all that a stream has not yet sent into one output. Formatting that takes longer each time,
until the loop stands still for seconds and /ping fails.
"""

import asyncio
import time
from collections import deque
from typing import Any

MAX_MERGED = 32
_TURN_SECONDS = 0.01


class OutputQueue:
    """Takes the place of vLLM's collector of one request's outputs, and merges only a few at a time."""

    def __init__(self, collector: Any) -> None:
        self._pieces: deque[Any] = deque(filter(None, [collector.get_nowait()]))
        self._arrived = asyncio.Event()
        self._are_deltas: bool = collector.aggregate
        # How many more outputs the last piece takes.
        self._room = 0
        collector.put = self._put

    async def next(self) -> Any:
        if self._pieces:
            # Other callers get a turn between two pieces.
            await asyncio.sleep(0)
        while not self._pieces:
            self._arrived.clear()
            await self._arrived.wait()
        if isinstance(piece := self._pieces.popleft(), Exception):
            raise piece
        return piece

    def _put(self, output: Any) -> None:
        mergeable = self._are_deltas and not isinstance(output, Exception)
        if mergeable and self._pieces and self._room:
            self._pieces[-1].add(output, aggregate=True)
            self._room -= 1
        else:
            self._pieces.append(output)
            self._room = MAX_MERGED - 1 if mergeable else 0
        self._arrived.set()


def yield_between_steps(engine_core: Any) -> None:
    """vLLM works through the engine's steps without a pause, for as long as any are waiting."""
    next_step, paused = engine_core.get_output_async, 0.0

    async def after_a_pause() -> Any:
        nonlocal paused
        if time.monotonic() - paused > _TURN_SECONDS:
            await asyncio.sleep(0)
            paused = time.monotonic()
        return await next_step()

    engine_core.get_output_async = after_a_pause
