"""Keeps the event loop turning while the engine writes faster than a caller is served.

vLLM merges all that a stream has not yet sent into one output. Formatting that takes longer each time,
until the loop stands still for seconds and /ping fails.
"""

import asyncio
import time
from collections import deque
from typing import cast

from vllm.outputs import RequestOutput
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.engine.output_processor import RequestOutputCollector

from lorahost.engine import patch_table

MAX_MERGED = 32
_YIELD_EVERY_SECONDS = 0.01


class OutputQueue:
    """One request's outputs, taken over from vLLM's collector. It merges only a few into one."""

    def __init__(self, collector: RequestOutputCollector) -> None:
        early = cast(RequestOutput | None, collector.get_nowait())
        self._outputs: deque[RequestOutput | Exception] = deque([early] if early else [])
        self._loop = asyncio.get_running_loop()
        # What the reader waits for, or last did.
        self._arrival: asyncio.Future[None] | None = None
        self._are_deltas = collector.aggregate
        # How many more outputs may be merged into the last one.
        self._room = 0
        patch_table.COLLECTOR_PUT.apply_to(collector, self.put)

    async def next(self) -> RequestOutput:
        if self._outputs:
            # Other callers get a turn between two outputs.
            await asyncio.sleep(0)
        else:
            self._arrival = self._loop.create_future()
            await self._arrival
        if isinstance(output := self._outputs.popleft(), Exception):
            raise output
        return output

    def is_awaited(self) -> bool:
        """Whether the reader has dealt with every output so far, and waits for the next."""
        return self._arrival is not None and not self._arrival.done()

    def put(self, output: RequestOutput | Exception) -> None:
        last = self._outputs[-1] if self._outputs else None
        if isinstance(last, Exception):
            # Nothing after a failure is ever read.
            return
        # A merge would lose the prompt's log-probs, which come with each choice's first output.
        if self._room and last and isinstance(output, RequestOutput) and not output.prompt_logprobs:
            last.add(output, aggregate=True)
            self._room -= 1
        else:
            self._outputs.append(output)
            self._room = MAX_MERGED - 1 if self._are_deltas else 0
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)


def yield_between_steps(engine_core: EngineCoreClient) -> None:
    """Lets other tasks run while vLLM works through the engine's steps, which it does without a pause."""
    next_step, paused = engine_core.get_output_async, 0.0

    async def after_a_pause() -> EngineCoreOutputs:
        nonlocal paused
        if time.monotonic() - paused > _YIELD_EVERY_SECONDS:
            await asyncio.sleep(0)
            paused = time.monotonic()
        return await next_step()

    patch_table.NEXT_ENGINE_OUTPUT.apply_to(engine_core, after_a_pause)
