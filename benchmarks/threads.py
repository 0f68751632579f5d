"""The headline traffic with other threads or another allocator than lorahost picks on a CPU."""

import os
from contextlib import ExitStack
from ctypes.util import find_library
from functools import partial

from benchmarks.material import lora, smollm
from benchmarks.report import Report, ratio, spread
from benchmarks.servers import Lorahost
from benchmarks.traffic import rates, send


def run(report: Report) -> None:
    model, cores = smollm(), len(os.sched_getaffinity(0))
    adapters = {f"a{seed}": lora(model, 16 if seed % 2 else 8, seed) for seed in range(8)}
    variants = {
        "The defaults": {},
        "The defaults again, which shows the noise": {},
        "One thread fewer, as vLLM's default": {"OMP_NUM_THREADS": str(max(1, cores - 1))},
        "Idle threads sleep at once": {"OMP_WAIT_POLICY": "passive"},
    }
    for title, name in (("tcmalloc", "tcmalloc_minimal"), ("jemalloc", "jemalloc")):
        if library := find_library(name):
            variants[title] = {"LD_PRELOAD": library}
    with ExitStack() as running:
        trials = {}
        for title, variables in variants.items():
            variables = {"VLLM_CPU_OMP_THREADS_BIND": "auto"} | variables
            server = Lorahost(model, adapters, variables=variables, dtype=report.dtype, max_loras=8)
            trials[title] = partial(send, running.enter_context(server), [*adapters] * 2)
            trials[title]()
        timings = report.in_turns(trials, 10)
    usual = rates(timings["The defaults"])
    report.table(
        [report.dtype, "Tokens/s", "Over the defaults"],
        [(title, spread(rates(own)), ratio(rates(own), usual)) for title, own in timings.items()],
    )
