"""CPU time of the process that speaks HTTP, on a model so small that it is busy much of the time.

lorahost checks a tenant's key and writes the usage log. Stock vLLM has neither, and has no LMI streams, so
ours are set beside its completions.
"""

import asyncio
import json
import random
import string
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import aiohttp
import psutil

from benchmarks.material import lora, tiny
from benchmarks.report import Report, ratio, spread
from benchmarks.servers import Lorahost, Server, Stock
from benchmarks.traffic import AT_ONCE, patient_session, send
from lorahost.tenants.keys import key_hash

KEY, ADAPTER = "benchmark-key", "a"
# Of each stream in a round.
TURNS = 4
_prompts = random.Random(0)
# A server's name and a path.
Key = tuple[str, str]


class Load(NamedTuple):
    """What one turn sends to one server."""

    requests: int
    tokens: int
    # What each prompt starts with. All share it, so that the engine has it cached.
    preamble: str = ""


LOADS = {
    "a streamed token": Load(AT_ONCE, 160),
    "a request of one token": Load(128, 1),
    # Too long for lorahost to tokenise in its event loop.
    "the same, with a prompt of 1,100 characters": Load(64, 1, ("Answer in a word. " * 61)[:1092]),
}


class Api(NamedTuple):
    path: str
    # Of a prompt and a number of tokens.
    body: Callable[[str, int], dict[str, object]]
    # The events of a stream that carry no token: a chat's role, and `[DONE]`.
    other_events: int


def _openai(tokens: int) -> dict[str, object]:
    return {"model": ADAPTER, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}


def _lmi(prompt: str, tokens: int) -> dict[str, object]:
    parameters = {"max_new_tokens": tokens, "ignore_eos": True}
    return {"inputs": prompt, "adapters": ADAPTER, "stream": True, "parameters": parameters}


COMPLETIONS = Api("/v1/completions", lambda prompt, tokens: _openai(tokens) | {"prompt": prompt}, 1)
CHAT = Api(
    "/v1/chat/completions",
    lambda prompt, tokens: _openai(tokens) | {"messages": [{"role": "user", "content": prompt}]},
    2,
)
LMI = Api("/invocations", _lmi, 0)
# Each of ours, and the one of stock's that it is set beside.
PAIRS = {"Completions": (COMPLETIONS, COMPLETIONS), "Chat": (CHAT, CHAT), "LMI": (LMI, COMPLETIONS)}


class Cost(NamedTuple):
    milliseconds_a_token: float
    # vLLM merges the tokens that a stream has yet to send, which makes each cheaper. 1 is no merging.
    tokens_an_event: float


def run(report: Report) -> None:
    rows = []
    with servers() as (ours, stock):
        for title, load in LOADS.items():
            streams = {}
            for own, peer in PAIRS.values():
                streams["lorahost", own.path] = partial(measure, ours, own, load)
                streams["stock", peer.path] = partial(measure, stock, peer, load)
            for warm_up in streams.values():
                warm_up()
            (rounds,) = report.in_turns({title: partial(_round, streams)}, 5).values()
            for name, (own, peer) in PAIRS.items():
                sides = ("lorahost", own.path), ("stock", peer.path)
                rows.append((title, name, *_cells(*([one[side] for one in rounds] for side in sides))))
    heading = ["CPU ms for", "Stream", "lorahost", "Stock vLLM", "lorahost / stock", "Tokens an event"]
    report.table(heading, rows)


@contextmanager
def servers() -> Iterator[tuple[Server, Server]]:
    adapters = {ADAPTER: lora(tiny(), 8)}
    options = {"dtype": "float32", "max_lora_rank": 8, "threads": 1}
    with tempfile.TemporaryDirectory() as folder:
        tenants = Path(folder, "tenants.json")
        tenants.write_text(json.dumps({"tenant": {"keys": [key_hash(KEY)], "adapters": [ADAPTER]}}))
        own = {"tenants": tenants, "admin_key": "benchmark-admin-key", "usage_log": Path(folder, "usage")}
        with (
            Lorahost(tiny(), adapters, **options, **own) as ours,
            Stock(tiny(), adapters, **options) as stock,
        ):
            yield ours, stock


def _round(streams: Mapping[Key, Callable[[], Cost]]) -> dict[Key, Cost]:
    """The streams take several short turns, as a shared machine's speed changes from second to second."""
    costs: dict[Key, list[Cost]] = {key: [] for key in streams}
    for turn in range(TURNS):
        for key in reversed(list(streams)) if turn % 2 else streams:
            costs[key].append(streams[key]())
    return {key: Cost(*map(mean, zip(*own, strict=True))) for key, own in costs.items()}


def _cells(own: Sequence[Cost], peer: Sequence[Cost]) -> list[str]:
    times = [[cost.milliseconds_a_token for cost in costs] for costs in (own, peer)]
    merged = " / ".join(f"{mean(cost.tokens_an_event for cost in costs):.2f}" for costs in (own, peer))
    return [spread(times[0], 3), spread(times[1], 3), ratio(*times), merged]


def measure(server: Server, api: Api, load: Load) -> Cost:
    before = _cpu_seconds(server)
    events, tokens = asyncio.run(_send(server, api, load)), load.requests * load.tokens
    return Cost(1000 * (_cpu_seconds(server) - before) / tokens, tokens / events)


def cpu_milliseconds(server: Server, names: list[str], tokens: int) -> float:
    """For a token of the other benchmarks' traffic, on any server."""
    before = _cpu_seconds(server)
    send(server, names, 8, tokens)
    return 1000 * (_cpu_seconds(server) - before) / (len(names) * tokens)


def _cpu_seconds(server: Server) -> float:
    """Of all threads of the process that speaks HTTP, in the kernel too, and without its children."""
    return sum(psutil.Process(server.process.pid).cpu_times()[:2])


async def _send(server: Server, api: Api, load: Load) -> int:
    """Returns how many events carried tokens."""
    waiting = iter(range(load.requests))

    async def caller(session: aiohttp.ClientSession) -> int:
        return sum([await _stream(session, server, api, load) for _ in waiting])

    async with patient_session() as session:
        return sum(await asyncio.gather(*(caller(session) for _ in range(AT_ONCE))))


async def _stream(session: aiohttp.ClientSession, server: Server, api: Api, load: Load) -> int:
    body = api.body(load.preamble + "".join(_prompts.choices(string.ascii_lowercase, k=8)), load.tokens)
    async with session.post(
        server.url + api.path, json=body, headers={"Authorization": f"Bearer {KEY}"}
    ) as reply:
        text = await reply.read()
    # Only a stream that has had all its tokens ends for this reason.
    if b'"finish_reason":"length"' not in text:
        raise RuntimeError(f"{type(server).__name__}: {api.path} ended with {text[-500:]!r}")
    return len(list(filter(None, text.split(b"\n")))) - api.other_events
