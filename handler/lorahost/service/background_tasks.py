"""Work that goes on when the caller who began it has left."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

from lorahost.errors import LorahostError

log = logging.getLogger(__name__)
T = TypeVar("T")

# The event loop holds tasks only weakly.
_running: set[asyncio.Task[Any]] = set()


def spawn_background(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_ended)
    return task


def _ended(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    error = None if task.cancelled() else task.exception()
    if error and not isinstance(error, LorahostError):
        log.error("Background work failed", exc_info=error)


class SingleFlight(Generic[T]):
    """A set of running tasks by key, so that callers who ask for the same key at once share one task."""

    def __init__(self) -> None:
        self._tasks: dict[str, asyncio.Task[T]] = {}

    def join(self, key: str, start: Callable[[], Coroutine[Any, Any, T]]) -> asyncio.Future[T]:
        if key not in self._tasks or self._tasks[key].done():
            task = self._tasks[key] = spawn_background(start())
            task.add_done_callback(lambda _: self._tasks.get(key) is task and self._tasks.pop(key))
        return asyncio.shield(self._tasks[key])
