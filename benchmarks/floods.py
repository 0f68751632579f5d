"""Tenants that keep a server busy, and a light one beside them, as their callers see it."""

import asyncio
import json
import random
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from typing import NamedTuple

import aiohttp

from benchmarks.servers import Server
from benchmarks.traffic import patient_session, prompt

LIGHT = "light"
_LIGHT_CALLS_A_SECOND = 3
_SETTLING_SECONDS = 3


class Shape(NamedTuple):
    """A kind of call. Successive calls take their output lengths from `tokens_out` in turn."""

    tokens_in: int
    tokens_out: Sequence[int]
    choices: int = 1


_LIGHT_SHAPE = Shape(8, [2])


@dataclass
class Window:
    """One measurement: each tenant's tokens a second, in and out, and the light tenant's waits in seconds."""

    rates: dict[str, float] = field(default_factory=dict)
    first_tokens: list[float] = field(default_factory=list)


def api_key(tenant: str) -> str:
    return f"key-of-{tenant}"


def measure(
    server: Server, sequences: Mapping[str, int], shape: Shape, seconds: float, seeds: Iterator[int] | None
) -> Window:
    """Each tenant of `sequences` keeps that many in flight, on the adapter of its name.

    With `seeds` the light tenant calls too, at the times that the next seed gives.
    """
    arrivals = _arrivals(next(seeds), seconds) if seeds else []

    async def run() -> Window:
        async with patient_session() as session, asyncio.TaskGroup() as tasks:
            client, callers = _Client(session, server.url), []
            for tenant, count in sequences.items():
                own, lengths = shape._replace(choices=min(shape.choices, count)), cycle(shape.tokens_out)
                callers += [
                    tasks.create_task(client.keep_calling(tenant, own, lengths))
                    for _ in range(count // own.choices)
                ]
            await asyncio.sleep(_SETTLING_SECONDS)
            light = [tasks.create_task(client.light_call(delay)) for delay in arrivals]
            before, started = client.tokens.copy(), time.perf_counter()
            await asyncio.sleep(seconds)
            elapsed = time.perf_counter() - started
            rates = {tenant: (count - before[tenant]) / elapsed for tenant, count in client.tokens.items()}
            # The flood goes on until the last light call is answered, so that no wait is cut short.
            first_tokens = await asyncio.gather(*light)
            for caller in callers:
                caller.cancel()
        return Window(rates, first_tokens)

    return asyncio.run(run())


def _arrivals(seed: int, seconds: float) -> list[float]:
    """Poisson arrivals, given their number."""
    generator = random.Random(seed)
    return [generator.uniform(0, seconds) for _ in range(round(seconds * _LIGHT_CALLS_A_SECOND))]


class _Client:
    """Streams completions, and counts each tenant's tokens as they arrive: a prompt's with the first."""

    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self._url = session, f"{url}/v1/completions"
        self.tokens: Counter[str] = Counter()

    async def keep_calling(self, tenant: str, shape: Shape, lengths: Iterator[int]) -> None:
        for tokens_out in lengths:
            await self._call(tenant, shape, tokens_out)

    async def light_call(self, delay: float) -> float:
        await asyncio.sleep(delay)
        return await self._call(LIGHT, _LIGHT_SHAPE, *_LIGHT_SHAPE.tokens_out)

    async def _call(self, tenant: str, shape: Shape, tokens_out: int) -> float:
        """Returns the seconds to its first token."""
        body = {"model": tenant, "prompt": prompt(shape.tokens_in), "max_tokens": tokens_out}
        body |= {"n": shape.choices, "ignore_eos": True, "stream": True, "return_token_ids": True}
        headers = {"Authorization": f"Bearer {api_key(tenant)}"}
        sent, first_token, count = time.perf_counter(), 0.0, 0
        async with self._session.post(self._url, json=body, headers=headers) as reply:
            if not reply.ok:
                raise RuntimeError(f"{tenant}: {await reply.text()}")
            async for line in reply.content:
                if not line.startswith(b"data: {"):
                    continue
                if "choices" not in (event := json.loads(line[6:])):
                    raise RuntimeError(f"{tenant}: {event}")
                new = sum(len(choice["token_ids"] or ()) for choice in event["choices"])
                if new and not count:
                    first_token = time.perf_counter() - sent
                    self.tokens[tenant] += shape.tokens_in
                count += new
                self.tokens[tenant] += new
        if count != tokens_out * shape.choices:
            raise RuntimeError(f"{tenant} wrote {count} tokens, not {tokens_out * shape.choices}.")
        return first_token
