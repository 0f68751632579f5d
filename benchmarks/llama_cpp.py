"""Tokens a second beside llama.cpp's server, with 16-bit weights and the same adapters and threads."""

from contextlib import ExitStack
from functools import partial
from itertools import product

from benchmarks.llama_server import LlamaServer
from benchmarks.material import lora, smollm
from benchmarks.report import Report, ratio, spread
from benchmarks.servers import BASE, Lorahost
from benchmarks.traffic import AT_ONCE, rates, send

ADAPTERS = [f"a{seed}" for seed in range(8)]
# Each request's adapter, and its tokens in and out.
WORKLOADS = {
    "One stream with an adapter": (["a1"], 16, 64),
    "16 base requests": ([BASE] * AT_ONCE, 64, 32),
    "16 over 1 adapter": (["a1"] * AT_ONCE, 64, 32),
    "16 over 8 adapters": (ADAPTERS * 2, 64, 32),
}
# Which of these is the fastest depends on the CPU and on the workload.
_SET_UPS = list(product(("f16", "bf16"), ("on", "off"), ("--kv-unified", "--no-kv-unified")))


def run(report: Report) -> None:
    for size in ("135M", "360M"):
        heading = [f"SmolLM2-{size}, tokens/s", "lorahost", "llama.cpp", "Ratio", "llama.cpp's set-up"]
        report.table(heading, _compare(report, size))


def _compare(report: Report, size: str) -> list[tuple[str, ...]]:
    model, rows = smollm(size), []
    adapters = {name: lora(model, 16 if seed % 2 else 8, seed) for seed, name in enumerate(ADAPTERS)}
    with ExitStack() as running:
        ours = running.enter_context(
            Lorahost(model, adapters, dtype=report.dtype, max_loras=8, max_lora_rank=16)
        )
        peers = {
            f"{weights}, `--flash-attn {flash} {cache}`": running.enter_context(
                LlamaServer(model, adapters, weights, "--flash-attn", flash, cache)
            )
            for weights, flash, cache in _SET_UPS
        }
        for server in (ours, *peers.values()):
            send(server, ADAPTERS, 4, 2)
        for title, workload in WORKLOADS.items():
            fastest = max(peers, key=lambda name: send(peers[name], *workload).rate)
            trials = {
                "lorahost": partial(send, ours, *workload),
                fastest: partial(send, peers[fastest], *workload),
            }
            own, peer = map(rates, report.in_turns(trials, 5).values())
            rows.append((title, spread(own, 0), spread(peer, 0), ratio(own, peer), fastest))
    return rows
