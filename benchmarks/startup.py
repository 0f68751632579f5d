"""From process start to the first token of an adapter, on SmolLM2."""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks.material import lora, sharded, smollm
from benchmarks.report import Report, ratio, spread
from benchmarks.servers import Lorahost, Server, Stock


def run(report: Report) -> None:
    models = {Lorahost: sharded(smollm(), report.dtype), Stock: smollm()}
    with tempfile.TemporaryDirectory() as caches:

        def start(kind: type[Server], *, warm: bool) -> float:
            cache = Path(caches, kind.__name__) if warm else tempfile.mkdtemp(dir=caches)
            variables = {"VLLM_CACHE_ROOT": str(cache)}
            adapters = {"a": lora(smollm(), 16)}
            server = kind(models[kind], adapters, variables=variables, dtype=report.dtype, max_lora_rank=16)
            with server:
                return server.seconds_to_first_token("a")

        rows = []
        for kind in models:
            start(kind, warm=True)
        for title, warm in (("Warm", True), ("Empty", False)):
            trials = {kind.__name__: partial(start, kind, warm=warm) for kind in models}
            ours, stock = report.in_turns(trials, 3).values()
            rows.append((title, spread(ours), spread(stock), ratio(ours, stock)))
    report.table(["vLLM's cache", "lorahost, s", "Stock vLLM, s", "lorahost / stock"], rows)
