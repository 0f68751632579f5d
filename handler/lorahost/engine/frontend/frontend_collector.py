"""Frees the front ends of unloaded adapters.

vLLM's renderer and tokenizer are in reference cycles. Python collects by the number of objects, and a
tokenizer's megabytes are only a few of them, so hundreds would pile up first.
"""

import asyncio
import gc
import time
from weakref import WeakSet

from lorahost.engine.frontend.text_frontend import TextFrontend

# Adapters that are unloaded within this time share one collection.
_PAUSE_SECONDS = 0.5
_MOST_PAUSES = 64
# A collection holds up the event loop, which then gets this many times as long before the next.
_REST_FACTOR = 20


class FrontendCollector:
    """The runner of Python's garbage collector, for as long as an unloaded front end is in memory."""

    def __init__(self) -> None:
        """Call it before any adapter is loaded. What exists by then is left out of collections for good."""
        gc.freeze()
        self._unloaded: WeakSet[object] = WeakSet()
        self._pauses = 0
        self._task: asyncio.Task[None] | None = None

    def release(self, frontend: TextFrontend) -> None:
        """Frees the front end soon after the last call has let go of it."""
        self._unloaded.add(frontend.llm.renderer)
        self._pauses = 0
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._collect())

    async def _collect(self) -> None:
        while self._unloaded:
            await asyncio.sleep(_PAUSE_SECONDS)
            self._pauses += 1
            # Ever more rarely, as a slow reader may keep a front end for long.
            if self._pauses.bit_count() == 1 or self._pauses % _MOST_PAUSES == 0:
                started = time.thread_time()
                gc.collect()
                await asyncio.sleep(_REST_FACTOR * (time.thread_time() - started))
        # For what vLLM's caches held until a front end's finalizers cleared them.
        gc.collect()
