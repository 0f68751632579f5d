"""How much a running stream's longest gap grows while a 150 MB adapter registers."""

import asyncio
import os
import time
import uuid
from contextlib import suppress
from functools import partial
from itertools import pairwise
from statistics import median

import torch

from benchmarks.material import lora, smollm
from benchmarks.report import Report, spread
from benchmarks.servers import BASE, Lorahost, Server, Stock
from benchmarks.traffic import patient_session, stream

_QUIET_SECONDS = 3


def run(report: Report) -> None:
    cores, rows = len(os.sched_getaffinity(0)), []
    options = {"dtype": report.dtype, "enable_lora": True, "max_loras": 2, "max_lora_rank": 128}
    for title, threads in (("One", cores - 1), ("None", cores)):
        with (
            Lorahost(smollm(), threads=threads, **options) as ours,
            Stock(smollm(), threads=threads, **options) as stock,
        ):
            trials = {type(server).__name__: partial(_growth, server) for server in (ours, stock)}
            for warm_up in trials.values():
                warm_up()
            own, peer = report.in_turns(trials, 5).values()
        (own_gaps, own_waits), (peer_gaps, peer_waits) = zip(*own, strict=True), zip(*peer, strict=True)
        shown = [spread(own_gaps, 0), spread(peer_gaps, 0), f"{median(own_gaps) / median(peer_gaps):.2f}"]
        rows.append((title, *shown, f"{median(own_waits):.1f} / {median(peer_waits):.1f}"))
    report.table(["Cores to spare", "lorahost, ms", "Stock vLLM, ms", "Ratio", "Registering, s"], rows)


def _growth(server: Server) -> tuple[float, float]:
    """The growth in ms, and the seconds that registering took."""
    large, arrivals = lora(smollm(), 128, dtype=torch.float32), []
    # Stock vLLM keeps the weights of a name that was unregistered, and would not read them again.
    name = uuid.uuid4().hex

    async def register_beside_a_stream() -> tuple[float, float]:
        async with patient_session() as session:
            streaming = asyncio.create_task(stream(session, server, BASE, 8, 2000, arrivals))
            await asyncio.sleep(1 + _QUIET_SECONDS)
            started = time.perf_counter()
            await asyncio.to_thread(server.register, name, large)
            ended = time.perf_counter()
            while arrivals[-1] < ended and not streaming.done():
                await asyncio.sleep(0.01)
            streaming.cancel()
            with suppress(asyncio.CancelledError):
                await streaming
        return started, ended

    def longest(start: float, stop: float) -> float:
        return max(
            later - earlier for earlier, later in pairwise(arrivals) if start < later and earlier < stop
        )

    started, ended = asyncio.run(register_beside_a_stream())
    server.unregister(name)
    quiet = longest(started - _QUIET_SECONDS, max(arrival for arrival in arrivals if arrival < started))
    return 1000 * (longest(started, ended) - quiet), ended - started
