"""Streamed completions, timed as their caller sees them."""

import asyncio
import json
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Protocol

import aiohttp

from benchmarks.report import percentile

AT_ONCE = 16
# Every prompt is new, so that no prefix cache helps.
_prompts = random.Random(0)


class Target(Protocol):
    """A server, or a proxy before several."""

    url: str


@dataclass
class Timing:
    tokens: int = 0
    seconds: float = 0
    first_tokens: list[float] = field(default_factory=list)
    # The adapter of each of `first_tokens`.
    adapters: list[str] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


def rates(timings: Sequence[Timing]) -> list[float]:
    return [timing.rate for timing in timings]


def latencies(timings: Sequence[Timing]) -> list[str]:
    """In ms, as p50 / p99: to the first token, and between tokens."""
    columns = [[s for one in timings for s in getattr(one, kind)] for kind in ("first_tokens", "gaps")]
    return [
        " / ".join(f"{1000 * percentile(own, p):.0f}" for p in (0.5, 0.99)) if own else "" for own in columns
    ]


def prompt(length: int) -> list[int]:
    return [_prompts.randrange(20, 250) for _ in range(length)]


def zipf(names: Sequence[str], count: int, generator: random.Random) -> list[str]:
    return generator.choices(names, [1 / place for place in range(1, len(names) + 1)], k=count)


def send(
    server: Target, adapters: Sequence[str], tokens_in: int = 64, tokens_out: int = 32, at_once: int = AT_ONCE
) -> Timing:
    """One request for each of `adapters`. Each caller sends its next as soon as its last has ended."""
    timing, waiting = Timing(), iter(adapters)
    # A server that takes no adapter's name on OpenAI's route has a `stream` of its own.
    own_stream = getattr(server, "stream", lambda session, *request: stream(session, server, *request))

    async def caller(session: aiohttp.ClientSession) -> None:
        for adapter in waiting:
            sent, arrivals = time.perf_counter(), []
            await own_stream(session, adapter, tokens_in, tokens_out, arrivals)
            timing.tokens += tokens_out
            timing.first_tokens.append(arrivals[0] - sent)
            timing.adapters.append(adapter)
            timing.gaps += [later - earlier for earlier, later in pairwise(arrivals)]

    async def callers() -> None:
        async with patient_session() as session:
            started = time.perf_counter()
            await asyncio.gather(*(caller(session) for _ in range(at_once)))
            timing.seconds = time.perf_counter() - started

    asyncio.run(callers())
    return timing


def patient_session() -> aiohttp.ClientSession:
    """With no time limit, and no limit on connections, which would queue calls in the client."""
    return aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(), connector=aiohttp.TCPConnector(limit=0))


async def stream(
    session: aiohttp.ClientSession,
    server: Target,
    adapter: str,
    tokens_in: int,
    tokens_out: int,
    arrivals: list[float],
) -> None:
    body = {"model": adapter, "prompt": prompt(tokens_in), "max_tokens": tokens_out, "temperature": 0}
    body |= {"ignore_eos": True, "stream": True, "return_token_ids": True}
    count = 0
    async with session.post(f"{server.url}/v1/completions", json=body) as reply:
        if not reply.ok:
            raise RuntimeError(f"{adapter}: {await reply.text()}")
        async for line in reply.content:
            if line.startswith(b"data: {"):
                arrivals.append(time.perf_counter())
                count += len(json.loads(line[6:])["choices"][0]["token_ids"])
    if count != tokens_out:
        raise RuntimeError(f"{adapter} wrote {count} tokens, not {tokens_out}.")
