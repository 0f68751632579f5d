"""How much a running stream's longest gap grows while a 150 MB adapter registers."""

import asyncio
import os
import time
import uuid
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch

from benchmarks.material import lora, smollm
from benchmarks.report import Report, spread
from benchmarks.servers import BASE, Lorahost, Server, Stock
from benchmarks.traffic import patient_session, stream

_SHORTEST_WINDOW = 3
_SETTLING_SECONDS = 1


def run(report: Report) -> None:
    cores, rows = len(os.sched_getaffinity(0)), []
    options = {"dtype": report.dtype, "enable_lora": True, "max_loras": 2, "max_lora_rank": 128}
    for title, threads in (("One", cores - 1), ("None", cores)):
        with (
            Lorahost(smollm(), threads=threads, **options) as ours,
            Stock(smollm(), threads=threads, **options) as stock,
        ):
            # A longer watch meets longer gaps by chance alone, so every watch has the same length.
            window = max(_SHORTEST_WINDOW, *(_watch(server, 0).seconds for server in (ours, stock)))
            trials = {type(server).__name__: partial(_watch, server, window) for server in (ours, stock)}
            watches = report.in_turns(trials, 5)
        for name, own in watches.items():
            columns = [spread(column, 0) for column in list(zip(*own, strict=True))[:3]]
            rows.append((title, name, f"{window:.0f}", *columns, spread(watch.seconds for watch in own)))
    heading = ["Cores to spare", "Server", "Watched, s", "Quiet, ms", "Registering, ms", "Growth, ms"]
    report.table([*heading, "Registration, s"], rows)


class Watch(NamedTuple):
    """A stream's longest gaps in ms, and how long the registration took."""

    quiet: float
    registering: float
    growth: float
    seconds: float


def _watch(server: Server, window: float) -> Watch:
    large, arrivals = lora(smollm(), 128, dtype=torch.float32), []
    # Stock vLLM keeps the weights of a name that was unregistered, and would not read them again.
    name = uuid.uuid4().hex

    async def register() -> float:
        started = time.perf_counter()
        await asyncio.to_thread(server.register, name, large)
        return time.perf_counter() - started

    async def watch() -> Watch:
        async with patient_session() as session:
            streaming = asyncio.create_task(stream(session, server, BASE, 8, 2000, arrivals))

            async def longest_gap_since(first: int) -> float:
                last = len(arrivals)
                while len(arrivals) == last and not streaming.done():
                    await asyncio.sleep(0.01)
                return 1000 * max(later - earlier for earlier, later in pairwise(arrivals[first - 1 :]))

            await asyncio.sleep(_SETTLING_SECONDS)
            first = len(arrivals)
            await asyncio.sleep(window)
            quiet, first = await longest_gap_since(first), len(arrivals)
            seconds, _ = await asyncio.gather(register(), asyncio.sleep(window))
            registering = await longest_gap_since(first)
            streaming.cancel()
            with suppress(asyncio.CancelledError):
                await streaming
        return Watch(quiet, registering, registering - quiet, seconds)

    watched = asyncio.run(watch())
    server.unregister(name)
    return watched
