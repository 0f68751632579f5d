"""From process start to the first token of a compiled SmolLM2, on an empty disk, with and without a cache."""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks.material import sharded, smollm
from benchmarks.report import Report, ratio, spread
from benchmarks.servers import BASE, Lorahost, empty_caches


def run(report: Report) -> None:
    model = sharded(smollm(), report.dtype)
    with tempfile.TemporaryDirectory() as folder:
        cache = Path(folder, "cache")

        def replica(**options: object) -> Lorahost:
            variables = empty_caches(Path(tempfile.mkdtemp(dir=folder)))
            return Lorahost(model, variables=variables, enforce_eager=False, **options)

        def start(**options: object) -> float:
            with replica(**options) as server:
                return server.seconds_to_first_token(BASE)

        with replica(compile_cache=cache) as first:
            filling = first.seconds_to_first_token(BASE)
            first.wait_for_log("Saved the compile cache")
        trials = {"without": start, "filled": partial(start, compile_cache=cache)}
        without, filled = report.in_turns(trials, 3).values()
        size = sum(file.stat().st_size for file in cache.iterdir()) / 2**20
    report.table(
        ["No cache, s", "Filling it, s", "Filled, s", "Filled / no cache", "The cache, MiB"],
        [(spread(without), spread([filling]), spread(filled), ratio(filled, without), spread([size]))],
    )
