"""What sending an adapter to another node costs a cold request, and a stream that runs meanwhile.

A node is a network namespace, which needs root.
"""

import os
import threading
import time
from contextlib import ExitStack
from itertools import pairwise
from typing import NamedTuple

import torch

from benchmarks.material import lora, small
from benchmarks.report import Report, spread
from tests.support.machines import ServerOn, machines
from tests.support.moto_server import start_moto
from tests.support.server import upload

_RANK, _QUIET_SECONDS = 512, 1


class ColdLoad(NamedTuple):
    """A stream's longest gaps in ms, and the seconds of a request whose adapter is on node 0's disk."""

    quiet: float
    loading: float
    seconds: float


def run(report: Report) -> None:
    s3 = start_moto("nodes")
    adapters = {name: lora(small(), _RANK, seed, torch.float32) for seed, name in enumerate("ab")}
    options = {
        "model_id": upload(small(), "s3://nodes/model"),
        "lora_adapters": ",".join(f"{name}={upload(adapters[name], f's3://nodes/{name}')}" for name in "ab"),
        "dtype": "float32",
        "pipeline_parallel_degree": 2,
        # So each request evicts the other adapter.
        "max_loras": 1,
        "max_cpu_loras": 1,
    }
    size = (adapters["a"] / "adapter_model.safetensors").stat().st_size
    rows = [
        (nodes, f"{size / 1e6:.0f}", *map(spread, zip(*loads, strict=True), (0, 0, 2)))
        for nodes in (1, 2)
        if (loads := _measure(nodes, options, report.rounds(5)))
    ]
    report.table(["Nodes", "Adapter, MB", "Gap when quiet, ms", "Gap when loading, ms", "Request, s"], rows)
    s3.stop()


def _measure(nodes: int, options: dict[str, object], rounds: int) -> list[ColdLoad]:
    with machines(nodes) as made, ExitStack() as running:
        options = options | {"nnodes": nodes, "master_addr": made[0].address}
        # A core for each of the two ranks. Each node would otherwise take all of this machine's.
        cores = [str(core) for core in sorted(os.sched_getaffinity(0))[:2]]
        bindings = cores if nodes > 1 else ["|".join(cores)]
        servers = [
            ServerOn(machine, node_rank=node, variables={"VLLM_CPU_OMP_THREADS_BIND": binding}, **options)
            for node, (machine, binding) in enumerate(zip(made, bindings, strict=True))
        ]
        for server in servers:
            running.callback(server.kill)
        first = running.enter_context(servers[0])
        first.logprobs("b")
        return [_cold_load(first, "ab"[turn % 2]) for turn in range(rounds)]


def _cold_load(server: ServerOn, adapter: str) -> ColdLoad:
    (reply, lines), arrivals, is_over = server.stream(count=20_000), [], threading.Event()

    def read() -> None:
        while not is_over.is_set():
            next(lines)
            arrivals.append(time.perf_counter())

    reader = threading.Thread(target=read)
    reader.start()
    time.sleep(_QUIET_SECONDS)
    quiet, started = len(arrivals), time.perf_counter()
    server.logprobs(adapter)
    seconds = time.perf_counter() - started
    is_over.set()
    reader.join()
    reply.close()
    gaps = [1000 * (later - earlier) for earlier, later in pairwise(arrivals)]
    return ColdLoad(max(gaps[: quiet - 1]), max(gaps[quiet - 1 :]), seconds)
