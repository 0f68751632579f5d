"""16 requests at once, 64 tokens in and 32 out, over 8 adapters of ranks 8 and 16 on every projection."""

from contextlib import ExitStack
from functools import partial
from statistics import median

from benchmarks.material import lora, smollm
from benchmarks.report import Report, ratio, spread
from benchmarks.servers import BASE, Lorahost, Stock
from benchmarks.traffic import AT_ONCE, latencies, rates, send
from benchmarks.with_peft import Peft


def run(report: Report) -> None:
    model = smollm()
    adapters = {f"a{seed}": lora(model, 16 if seed % 2 else 8, seed) for seed in range(8)}
    mixed, base = [*adapters] * 2, [BASE] * AT_ONCE
    usual = {"dtype": report.dtype, "max_loras": 8, "max_lora_rank": 16}
    with ExitStack() as running:
        ours, ranks, slots, stock, eager, compiled = map(
            running.enter_context,
            (
                Lorahost(model, adapters, **usual),
                Lorahost(model, adapters, **usual | {"max_lora_rank": 128}),
                Lorahost(model, adapters, **usual | {"max_loras": 32}),
                Stock(model, adapters, **usual),
                Stock(model, dtype=report.dtype, enforce_eager=True),
                Stock(model, dtype=report.dtype, enforce_eager=False),
            ),
        )
        trials = {
            "lorahost, max_lora_rank=128": partial(send, ranks, mixed),
            "lorahost, 8 adapters": partial(send, ours, mixed),
            "lorahost, max_loras=32": partial(send, slots, mixed),
            "stock vLLM, LoRA off, compiled": partial(send, compiled, base),
            "lorahost, base requests": partial(send, ours, base),
            "stock vLLM, LoRA off, eager": partial(send, eager, base),
            "stock vLLM, 8 adapters": partial(send, stock, mixed),
            "PEFT, 8 adapters": partial(Peft(model, adapters, report.dtype).send, mixed),
        }
        for warm_up in trials.values():
            warm_up(8, 4)
        timings = report.in_turns(trials, 7)
    rate = {name: rates(own) for name, own in timings.items()}
    report.keep(rate)
    report.table(
        [report.dtype, "Tokens/s", "First token, ms, p50 / p99", "Between tokens, ms, p50 / p99"],
        [(name, spread(rate[name]), *latencies(timings[name])) for name in sorted(rate)],
    )

    def best(word: str) -> str:
        return max(
            (name for name in rate if word in name or "LoRA off" in name), key=lambda n: median(rate[n])
        )

    pairs = [
        ("lorahost, 8 adapters", "stock vLLM, 8 adapters"),
        ("lorahost, 8 adapters", "PEFT, 8 adapters"),
        ("lorahost, 8 adapters", best("base requests")),
        ("lorahost, max_lora_rank=128", "lorahost, 8 adapters"),
        ("lorahost, max_loras=32", "lorahost, 8 adapters"),
        ("lorahost, base requests", "stock vLLM, LoRA off, eager"),
        ("lorahost, base requests", "stock vLLM, LoRA off, compiled"),
    ]
    report.table(["This", "over this", "Ratio"], [(a, b, ratio(rate[a], rate[b])) for a, b in pairs])
