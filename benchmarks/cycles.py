"""Registers, calls and unregisters 2,000 different adapters, one after another."""

import shutil
import tempfile
import time
from pathlib import Path

from benchmarks.material import tiny, write_lora
from benchmarks.report import Report, progress
from benchmarks.servers import Lorahost, Server, Stock

MARKS = (100, 2000)


def run(report: Report) -> None:
    rows = []
    for kind in (Lorahost, Stock):
        options = {"dtype": "float32", "enable_lora": True, "max_loras": 4, "max_lora_rank": 64, "threads": 1}
        # A small cache, so that it does not hide growth elsewhere.
        with kind(tiny(), kv_cache_memory_bytes=2**24, **options) as server:
            (early, early_disk), (late, late_disk) = _cycle(server)
        memory = (f"{early / 2**20:.0f}", f"{late / 2**20:.0f}", f"{late / early - 1:+.1%}")
        rows.append((kind.__name__, *memory, f"{early_disk}, {late_disk}"))
    report.table(["", "MiB after 100", "MiB after 2,000", "Change", "Bytes on disk at both"], rows)


def _cycle(server: Server) -> list[tuple[int, int]]:
    readings = []
    with tempfile.TemporaryDirectory() as sources:
        for number in range(1, MARKS[-1] + 1):
            name = f"t{number}"
            server.register(name, write_lora(tiny(), Path(sources, name), 64, number))
            server.first_token(name)
            server.unregister(name)
            shutil.rmtree(Path(sources, name))
            if number % 100 == 0:
                progress(f"{number} cycles, {server.memory() / 2**20:.0f} MiB")
            if number in MARKS:
                time.sleep(1)
                files = filter(Path.is_file, (server.scratch / "cache").rglob("*"))
                readings.append((server.memory(), sum(file.lstat().st_size for file in files)))
    return readings
