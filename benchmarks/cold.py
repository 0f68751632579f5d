"""What a cold adapter adds to its first token, and to a running stream's gaps, beside release 0.1.0."""

import asyncio
import io
import itertools
import os
import shutil
import statistics
import subprocess
import tarfile
import tempfile
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import aiohttp
import torch

from benchmarks.material import made, smollm, write_lora
from benchmarks.report import BUILD, Report, ratio, spread
from benchmarks.servers import BASE, Lorahost, Server, Stock
from benchmarks.traffic import patient_session, stream
from tests.support.models import edit_json

_RELEASE = "bdd167e"
# Of adapters on every linear layer, in float32 as PEFT saves them.
_RANKS = {"10 MB": 8, "150 MB": 128}
_PROMPT_TOKENS = 16
_WARM_CALLS = 3
# Before every call, so that a warm one finds an idle engine's threads asleep, as the cold one does.
_PAUSE_SECONDS = 0.1
_SETTLING_TOKENS = 8
_seeds = itertools.count()


class Released(Lorahost):
    """Release 0.1.0, on this environment's packages."""

    def command(self) -> tuple[list[str], dict[str, str]]:
        words, variables = super().command()
        return words, variables | {"PYTHONPATH": str(made(_RELEASE, _export_release) / "handler")}


def _export_release(folder: Path) -> None:
    archive = subprocess.check_output(["git", "archive", _RELEASE, "handler"], cwd=Path(__file__).parents[1])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")


class Trial(NamedTuple):
    """One new adapter on one server, in ms. The gaps are the stream's longest, and 0 without a stream."""

    cold: float
    warm: float
    cold_gap: float
    warm_gap: float

    @property
    def added(self) -> float:
        return self.cold - self.warm


def run(report: Report) -> None:
    options = {"dtype": report.dtype, "enable_lora": True, "max_loras": 2, "max_lora_rank": 128}
    kinds = {"lorahost": Lorahost, "Release 0.1.0": Released, "Stock vLLM": Stock}
    cases: dict[tuple[str, str], dict[str, list[Trial]]] = {}
    with ExitStack() as running:
        servers = {name: running.enter_context(kind(smollm(), **options)) for name, kind in kinds.items()}
        for server in servers.values():
            # What a server does only once is no part of an adapter's cost.
            measure(server, min(_RANKS.values()), is_busy=False)
        for (size, rank), load in itertools.product(_RANKS.items(), ("Idle", "A stream")):
            trials = {
                name: partial(measure, server, rank, is_busy=load != "Idle")
                for name, server in servers.items()
            }
            cases[size, load] = report.in_turns(trials, 5)
    report.keep({", ".join(case): trials for case, trials in cases.items()})
    added, gaps = [], []
    for (size, load), trials in cases.items():
        ours, released, _ = columns = [[trial.added for trial in own] for own in trials.values()]
        added.append((size, load, *(spread(own, 0) for own in columns), ratio(ours, released)))
        for name, own in trials.items() if load != "Idle" else ():
            warm, cold = [trial.warm_gap for trial in own], [trial.cold_gap for trial in own]
            gaps.append((size, name, spread(warm, 0), spread(cold, 0)))
    report.table(["Adapter", "Beside", "Added by lorahost, ms", *list(kinds)[1:], "Over 0.1.0"], added)
    report.table(["Adapter", "Server", "The stream's longest gap: warm calls, ms", "The cold call, ms"], gaps)


def measure(server: Server, rank: int, *, is_busy: bool) -> Trial:
    """With weights and a name that no server has seen, so that no cache of adapters helps."""
    name, folder = uuid.uuid4().hex, Path(tempfile.mkdtemp(dir=BUILD))
    try:
        write_lora(server.model, folder, rank, next(_seeds), dtype=torch.float32)
        # A scaling of 1 would spare every server a pass.
        edit_json(folder / "adapter_config.json", lora_alpha=2 * rank)
        # The kernel would otherwise write these files, and earlier trials', during this one.
        os.sync()
        trial = asyncio.run(_cold_then_warm(server, name, folder, is_busy))
        server.unregister(name)
    finally:
        shutil.rmtree(folder)
    return trial


async def _cold_then_warm(server: Server, name: str, folder: Path, is_busy: bool) -> Trial:
    async with (
        patient_session() as session,
        _streaming(session, server) if is_busy else nullcontext([]) as tokens,
    ):

        async def first_token(started: float) -> float:
            arrivals: list[float] = []
            await stream(session, server, name, _PROMPT_TOKENS, 1, arrivals)
            return 1000 * (arrivals[0] - started)

        async def longest_gap(since: int) -> float:
            """From the token before `since` to the next that comes."""
            if not is_busy:
                return 0
            await _until_more(tokens, len(tokens))
            return 1000 * max(later - earlier for earlier, later in itertools.pairwise(tokens[since - 1 :]))

        # Opens the connection that the calls below use.
        await stream(session, server, BASE, _PROMPT_TOKENS, 1, [])
        await asyncio.sleep(_PAUSE_SECONDS)
        since, started = len(tokens), time.perf_counter()
        await asyncio.to_thread(server.register, name, folder)
        cold = await first_token(started)
        cold_gap, since = await longest_gap(since), len(tokens)
        warm = []
        for _ in range(_WARM_CALLS):
            await asyncio.sleep(_PAUSE_SECONDS)
            warm.append(await first_token(time.perf_counter()))
        return Trial(cold, statistics.median(warm), cold_gap, await longest_gap(since))


@asynccontextmanager
async def _streaming(session: aiohttp.ClientSession, server: Server) -> AsyncIterator[list[float]]:
    """Keeps a stream of the base running during the block, which is given the times of its tokens."""
    tokens: list[float] = []
    streaming = asyncio.create_task(stream(session, server, BASE, 8, 2000, tokens))
    try:
        await _until_more(tokens, _SETTLING_TOKENS)
        yield tokens
    finally:
        streaming.cancel()
        with suppress(asyncio.CancelledError):
            await streaming


async def _until_more(tokens: list[float], count: int) -> None:
    """Fails if the stream has ended, as the rest of the trial would have run beside nothing."""
    async with asyncio.timeout(60):
        while len(tokens) <= count:
            await asyncio.sleep(0.005)
