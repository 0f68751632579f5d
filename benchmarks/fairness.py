"""A light tenant beside one that floods with ten times the batch, and the shares of two that both flood."""

import asyncio
import json
import random
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path

import numpy

from benchmarks.floods import LIGHT, Shape, Window, api_key, measure
from benchmarks.material import lora, small
from benchmarks.report import Report, ratio, spread
from benchmarks.servers import Lorahost, Stock
from lorahost.tenants.directory import TenantDirectory
from lorahost.tenants.keys import key_hash

BATCH = 8
FLOOD = 10 * BATCH
_LENGTHS = (16, 40, 28, 48, 20, 36, 24, 44, 32)
SHAPES = {
    "Long prompts": Shape(384, _LENGTHS),
    "Many choices": Shape(16, _LENGTHS, choices=2 * BATCH),
    "Many calls": Shape(16, _LENGTHS),
}
WEIGHTS = {LIGHT: 1, "heavy": 1, "triple": 3}
_FILLED, _FLOODED, _STOCK = "lorahost, batch filled", "lorahost, flood", "Stock vLLM, flood"
_FIRST_COME = "lorahost first come, flood"


def run(report: Report) -> None:
    seconds, rounds = 15, 2
    adapters = {name: lora(small(), 8, seed) for seed, name in enumerate(WEIGHTS)}
    # The engine gets one core, which leaves another to the HTTP process and this client.
    options = {"dtype": "float32", "threads": 1, "max_num_seqs": BATCH, "max_loras": 3, "max_lora_rank": 8}
    with ExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        tenants = _write_tenants(folder / "tenants.json", WEIGHTS)
        ours = running.enter_context(Lorahost(small(), adapters, tenants=tenants, **options))
        first_come = running.enter_context(
            Lorahost(small(), adapters, tenants=tenants, launcher=["benchmarks.first_come"], **options)
        )
        stock = running.enter_context(Stock(small(), adapters, **options))
        cases = {_FILLED: (ours, BATCH), _FLOODED: (ours, FLOOD)}
        cases |= {_FIRST_COME: (first_come, FLOOD), _STOCK: (stock, FLOOD)}
        for server in (ours, first_come, stock):
            measure(server, dict.fromkeys(WEIGHTS, 1), SHAPES["Long prompts"], 1, None)
        windows = {}
        for title, shape in SHAPES.items():
            trials = {
                name: partial(measure, server, {"heavy": sequences}, shape, seconds, count())
                for name, (server, sequences) in cases.items()
            }
            windows[title] = report.in_turns(trials, rounds)
        both = partial(measure, ours, {"heavy": FLOOD, "triple": FLOOD}, SHAPES["Many calls"], seconds, None)
        windows["Weights"] = report.in_turns({"1 and 3": both}, rounds)
        report.keep(
            {
                f"{title}: {name}": [*map(vars, own)]
                for title in windows
                for name, own in windows[title].items()
            }
        )
        _report_floods(report, {title: windows[title] for title in SHAPES}, list(cases))
        _report_shares(report, windows["Weights"]["1 and 3"])
        lookups = [asyncio.run(_microseconds_to_find(folder, size)) for size in (10, 100_000)]
        report.table(["Tenants", "10", "100,000"], [("Finding a key, µs", *lookups)])


def _report_floods(report: Report, windows: dict[str, dict[str, list[Window]]], cases: list[str]) -> None:
    waits, throughputs = [], []
    others = [name for name in cases if name != _FLOODED]
    for title, own in windows.items():
        samples = {name: [wait for one in own[name] for wait in one.first_tokens] for name in cases}
        # `inverted_cdf` is the nearest rank.
        p50, p99 = (
            {name: 1000 * numpy.percentile(samples[name], p, method="inverted_cdf") for name in cases}
            for p in (50, 99)
        )
        figures = [f"{p50[name]:.0f} / {p99[name]:.0f}" for name in cases]
        ratios = [f"{p99[_FLOODED] / p99[name]:.2f}" for name in others]
        waits.append((title, len(samples[_FLOODED]), *figures, *ratios))
        rates = {name: [sum(one.rates.values()) for one in own[name]] for name in cases}
        ratios = [ratio(rates[_FLOODED], rates[name]) for name in others]
        throughputs.append((title, *(spread(rates[name], 0) for name in cases), *ratios))
    over = ["Flood over filled", "Over first come", "Over stock"]
    report.table(["Light tenant's first token, ms, p50 / p99", "Samples each", *cases, *over], waits)
    report.table(["All tenants' tokens/s, in and out", *cases, *over], throughputs)


def _report_shares(report: Report, windows: Sequence[Window]) -> None:
    single, triple = ([one.rates.get(name, 0) for one in windows] for name in ("heavy", "triple"))
    report.table(
        ["Both flood", "Weight 1", "Weight 3", "Ratio"],
        [("Tokens/s", spread(single, 0), spread(triple, 0), ratio(triple, single) if all(single) else "inf")],
    )


def _write_tenants(path: Path, weights: Mapping[str, int]) -> Path:
    tenants = {
        name: {"keys": [key_hash(api_key(name))], "adapters": [name], "weight": weight}
        for name, weight in weights.items()
    }
    path.write_text(json.dumps(tenants))
    return path


async def _microseconds_to_find(folder: Path, size: int) -> str:
    names = [f"t{number:06}" for number in range(size)]
    directory = TenantDirectory(str(_write_tenants(folder / "many.json", dict.fromkeys(names, 1))), 60)
    await directory.open()
    keys, times = [api_key(name) for name in random.Random(0).choices(names, k=100_000)], []
    for _ in range(5):
        started = time.perf_counter()
        if not all(map(directory.find, keys)):
            raise RuntimeError("A tenant's key was not found.")
        times.append(1e6 * (time.perf_counter() - started) / len(keys))
    return spread(times, 2)
