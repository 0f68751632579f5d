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
    """Callers who want the same thing at the same time share one piece of work."""

    def __init__(self) -> None:
        self._flying: dict[str, asyncio.Task[T]] = {}

    def join(self, key: str, start: Callable[[], Coroutine[Any, Any, T]]) -> asyncio.Future[T]:
        if key not in self._flying or self._flying[key].done():
            task = self._flying[key] = spawn_background(start())
            task.add_done_callback(lambda _: self._flying.get(key) is task and self._flying.pop(key))
        return asyncio.shield(self._flying[key])
