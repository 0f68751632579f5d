"""The server's end of the preparer process."""

import asyncio
from collections import deque
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from lorahost.adapters.merge_job import MergeJob
from lorahost.adapters.prepared import Preparation
from lorahost.errors import AdapterRefused
from lorahost.preparer.process import JobResult, PrepareJob, PreparerConfig, StartupResult, set_up_preparer
from lorahost.processes.fork_server import ForkServer, receive


class PreparerClient:
    """The server's handle on the preparer, which it starts and then gives adapters to prepare."""

    def __init__(self, config: PreparerConfig, *, fork: bool) -> None:
        # A preparer that replaces a killed one has no start-up work left.
        on_restart = replace(config, adapters={}, is_staged=True)
        self._fork_server = ForkServer("reads adapters", partial(set_up_preparer, on_restart))
        self._fork_server.start(partial(set_up_preparer, config), fork=fork)
        # When this is full, the older connection is dropped and so closed, which ends its child.
        self._idle: deque[Connection] = deque(maxlen=1)

    def startup_result(self) -> StartupResult:
        """Blocks until the model is staged and the start-up adapters are prepared."""
        return self._fork_server.wait_until_ready()

    async def prepare(self, src: str | MergeJob, label: str, scratch: Path) -> Preparation:
        child = self._idle_child() or await asyncio.to_thread(self._fork_server.new_child)
        with ExitStack() as ending:
            ending.enter_context(child)
            try:
                child.send(PrepareJob(src, label, scratch))
                await _until_readable(child)
                result: JobResult = await asyncio.to_thread(receive, child)
            except (EOFError, OSError):
                await asyncio.to_thread(self._fork_server.check)
                raise AdapterRefused(
                    f"{label} could not be read: memory ran out, or option.model_loading_timeout passed. "
                    "Try it with `lorahost check`."
                ).transient() from None
            if result.takes_more_jobs:
                ending.pop_all()
                self._idle.append(child)
        return result.preparation

    def close(self) -> None:
        self._idle.clear()
        self._fork_server.close()

    def _idle_child(self) -> Connection | None:
        child = self._idle.pop() if self._idle else None
        # An idle child never writes, so a readable pipe means that it died.
        return None if child is None or child.poll() else child


async def _until_readable(connection: Connection) -> None:
    """Waits without taking one of the event loop's few threads, as preparing can take minutes."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection.fileno(), readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(connection.fileno())
