"""A random Llama of 1.1B parameters in bfloat16, from S3 and from the page cache, with checksums on."""

import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import psutil
import torch

from benchmarks import loaders
from benchmarks.material import made, sharded, tiny
from benchmarks.report import Report, ratio, spread
from benchmarks.s3_server import BUCKET, seaweed, throttled, wait_until_idle
from benchmarks.servers import BASE, Lorahost, Server
from tests.support.models import make_model
from tests.support.server import upload

_SHAPE = {
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
}


def run(report: Report) -> None:
    source = made("large", partial(make_model, dtype=torch.bfloat16, **_SHAPE))
    shards, size = sharded(source, "bfloat16"), (source / loaders.WEIGHTS).stat().st_size
    report.say(f"The checkpoint has {size / 2**30:.2f} GiB.")
    with seaweed() as s3, throttled(delay=0.05, rate=90e6) as slow:
        plain, chunks = upload(source, f"s3://{BUCKET}/plain"), upload(shards, f"s3://{BUCKET}/sharded")
        halves = upload(
            made("large-bfloat16-halves", partial(_shard_in_two, source)), f"s3://{BUCKET}/halves"
        )
        os.sync()
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["benchmarks.loaders", "vllm.model_executor.models.llama"])

        def rate(way: Callable[[], float]) -> float:
            wait_until_idle(s3)
            with ProcessPoolExecutor(1, context) as process:
                return size / 1e9 / process.submit(way).result()

        ways = {
            # Those that are compared most closely are neighbours, as the machine's speed drifts.
            "Bare sockets, 16": partial(loaders.bare_sockets, shards, 16),
            "Bare sockets, 4": partial(loaders.bare_sockets, shards, 4),
            "lorahost": partial(loaders.ours, source, chunks),
            "lorahost, unsharded": partial(loaders.ours, source, plain),
            "lorahost, two ranks": partial(loaders.ours, source, halves, 2),
            "lorahost, two ranks, unsharded": partial(loaders.ours, source, plain, 2),
            "lorahost, throttled": partial(loaders.ours, source, chunks, endpoint=slow),
            "lorahost, throttled, unsharded": partial(loaders.ours, source, plain, endpoint=slow),
            "Run:ai streamer, 4": partial(loaders.runai, source, 4),
            "Run:ai streamer, 16": partial(loaders.runai, source, 16),
            "Download, then load": partial(loaders.download_then_load, source),
            "lorahost, from disk": partial(loaders.ours, source, str(shards)),
            "vLLM's loader, from disk": partial(loaders.default, source),
        }
        rates = report.in_turns({name: partial(rate, way) for name, way in ways.items()}, 5)
        report.table(["Weights", "GB/s"], [(name, spread(own, 2)) for name, own in rates.items()])

        def best(start: str) -> str:
            return max((name for name in rates if name.startswith(start)), key=lambda n: median(rates[n]))

        pairs = [
            *(("lorahost", best(peer)) for peer in ("Run:ai", "Download", "Bare")),
            ("lorahost, unsharded", "lorahost"),
            ("lorahost, two ranks, unsharded", "lorahost, two ranks"),
            ("lorahost, throttled", "lorahost"),
            ("lorahost, throttled, unsharded", "lorahost, throttled"),
            ("lorahost, from disk", "vLLM's loader, from disk"),
        ]
        report.table(["This", "over this", "Ratio"], [(a, b, ratio(rates[a], rates[b])) for a, b in pairs])
        _report_memory(report, shards, chunks, size)


def _shard_in_two(source: Path, to: Path) -> None:
    command = ["shard", source, to, "--tensor-parallel-degree=2", "--dtype=bfloat16"]
    subprocess.run([sys.executable, "-m", "lorahost", *command], check=True, capture_output=True)


def _report_memory(report: Report, shards: Path, chunks: str, size: int) -> None:
    options = {"dtype": "bfloat16", "kv_cache_memory_bytes": 2**26}
    _, idle = _peak_and_idle(Lorahost(tiny(), **options))
    rows = []
    for title, variables in (("From disk", {}), ("From S3", {"SM_FAST_MODEL_LOADER_S3_URI": chunks})):
        peak, _ = _peak_and_idle(Lorahost(shards, variables=variables, **options))
        rows.append((title, *(round(count / 2**20) for count in (peak, size, idle, peak - size - idle))))
    report.table(["MiB", "Peak", "Weights", "Idle engine", "Above both"], rows)


def _peak_and_idle(server: Server) -> tuple[int, int]:
    """With the machine's shared memory, where chunks wait that were fetched ahead."""
    before, peak = psutil.virtual_memory().shared, 0

    def used() -> int:
        return server.memory() + psutil.virtual_memory().shared - before

    server.start()
    try:
        while not server.is_ready():
            peak = max(peak, used())
            time.sleep(0.02)
        server.first_token(BASE)
        return max(peak, used()), used()
    finally:
        server.__exit__()
