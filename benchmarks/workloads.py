"""Other traffic than the headline's: popularity, ranks and lengths."""

import random
from functools import partial
from pathlib import Path

from benchmarks.material import lora, smollm
from benchmarks.report import Report, ratio, spread
from benchmarks.servers import BASE, Lorahost, Stock
from benchmarks.traffic import AT_ONCE, latencies, rates, send, zipf
from benchmarks.with_peft import Peft

# Name -> the adapter of each request, tokens in, tokens out.
Workloads = dict[str, tuple[list[str], int, int]]


def run(report: Report) -> None:
    def names(rank: int, count: int) -> list[str]:
        return [f"r{rank}-{seed}" for seed in range(count)]

    # Stock vLLM pays for max_lora_rank, so each group gets the lowest that it needs.
    groups: dict[int, Workloads] = {
        8: {
            "No adapter": ([BASE] * AT_ONCE, 64, 32),
            "One, rank 8": (names(8, 1) * AT_ONCE, 64, 32),
            "Uniform over 8, rank 8": (names(8, 8) * 2, 64, 32),
            "Zipf over 16, rank 8": (zipf(names(8, 16), AT_ONCE, random.Random(0)), 64, 32),
            "16 distinct, rank 8": (names(8, 16), 64, 32),
            "2 prompts of 1,024, 8 out, rank 8": (names(8, 2), 1024, 8),
            "2 outputs of 256, 16 in, rank 8": (names(8, 2), 16, 256),
        },
        # Fewer requests, or stock vLLM would take minutes over each round.
        128: {
            "4 requests, 4 adapters of rank 128": (names(128, 4), 64, 32),
            "4 requests, ranks 8, 32, 64 and 128": (["r8-0", "r32-0", "r64-0", "r128-0"], 64, 32),
        },
    }
    rows, latency_rows = [], []
    for rank, workloads in groups.items():
        wanted = sorted({name for requests, *_ in workloads.values() for name in requests} - {BASE})
        adapters = {name: _adapter(name) for name in wanted}
        options = {"dtype": report.dtype, "max_loras": len(adapters), "max_lora_rank": rank}
        with Lorahost(smollm(), adapters, **options) as ours, Stock(smollm(), adapters, **options) as stock:
            senders = {"ours": partial(send, ours), "stock": partial(send, stock)}
            senders["peft"] = Peft(smollm(), adapters, report.dtype).send
            for sender in senders.values():
                sender(wanted, 8, 2)
            for title, workload in workloads.items():
                timings = report.in_turns({who: partial(go, *workload) for who, go in senders.items()}, 3)
                rate = {who: rates(own) for who, own in timings.items()}
                rows.append((title, *map(spread, rate.values()), ratio(rate["ours"], rate["stock"])))
                latency_rows.append((title, *latencies(timings["ours"]), *latencies(timings["stock"])))
    report.table([f"Tokens/s, {report.dtype}", "lorahost", "Stock vLLM", "PEFT", "lorahost / stock"], rows)
    heading = [
        f"{who}: {what}" for who in ("lorahost", "Stock") for what in ("first token", "between tokens")
    ]
    report.table(["ms, p50 / p99", *heading], latency_rows)


def _adapter(name: str) -> Path:
    rank, seed = map(int, name[1:].split("-"))
    return lora(smollm(), rank, seed)
