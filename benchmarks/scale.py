"""10,000 adapters in a folder, which stock vLLM reads through its own resolver plugin."""

import os
import random
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.material import made, smollm, write_lora
from benchmarks.report import Report, ratio, spread
from benchmarks.servers import Lorahost, Server, Stock
from benchmarks.traffic import AT_ONCE, Timing, rates, send, zipf

STORED, CALLED, IN_MEMORY, SLOTS = 10_000, 2_000, 64, 16


def run(report: Report) -> None:
    names = [f"t{number}" for number in range(CALLED)]
    rounds, generator = report.rounds(5), random.Random(0)
    traffic = {
        count: [zipf(names[:count], 2 * AT_ONCE, generator) for _ in range(rounds)]
        for count in (SLOTS, CALLED)
    }
    # Each adapter that will be called, once. Then other traffic, which evicts the rare ones from memory.
    warm_up = sorted({name for lists in traffic.values() for requests in lists for name in requests})
    warm_up += zipf(names, 4 * IN_MEMORY, generator)
    rows = []
    with ExitStack() as running:
        trials = {}
        for kind in (Lorahost, Stock):
            server = running.enter_context(with_store(kind, full_store(), report.dtype))
            send(server, warm_up, 1, 1)
            for count, lists in traffic.items():
                trials[f"{kind.__name__} {count}"] = partial(_send_next, server, iter(lists))
        timings = report.in_turns(trials, rounds)
    for kind in (Lorahost, Stock):
        few, many = (rates(timings[f"{kind.__name__} {count}"]) for count in (SLOTS, CALLED))
        rows.append((kind.__name__, spread(few), spread(many), ratio(many, few)))
    report.table([f"Tokens/s, {report.dtype}", f"Zipf over {SLOTS}", f"Zipf over {CALLED:,}", "Ratio"], rows)


def _send_next(server: Server, lists: Iterator[list[str]]) -> Timing:
    return send(server, next(lists))


def with_store(kind: type[Server], store: Path, dtype: str) -> Server:
    options = {
        "dtype": dtype,
        "enable_lora": True,
        "max_loras": SLOTS,
        "max_cpu_loras": IN_MEMORY,
        "max_lora_rank": 8,
    }
    if kind is Lorahost:
        return Lorahost(smollm(), adapter_store=store, **options)
    variables = {"VLLM_PLUGINS": "lora_filesystem_resolver", "VLLM_LORA_RESOLVER_CACHE_DIR": str(store)}
    return Stock(smollm(), variables=variables, **options)


def full_store() -> Path:
    return made("smollm-store", _fill)


def _fill(store: Path) -> None:
    """Rank 8 on q and v, which is PEFT's default. Those never called are links, to spare the disk."""
    for number in range(CALLED):
        write_lora(smollm(), store / f"t{number}", 8, number, ("q_proj", "v_proj"))
    for number in range(CALLED, STORED):
        shutil.copytree(store / f"t{number % CALLED}", store / f"t{number}", copy_function=os.link)
