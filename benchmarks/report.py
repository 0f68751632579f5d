"""Measures in turns, and prints medians with their spread."""

import json
import re
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import psutil

BUILD = Path(__file__).resolve().parents[1] / "build/benchmarks"
T = TypeVar("T")


class Report:
    def __init__(self, name: str, dtype: str, rounds: int | None, path: Path | None = None) -> None:
        self.dtype, self._rounds = dtype, rounds
        self._path = path or BUILD / "results" / f"{name}.md"
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.write_text("")
        self.say(f"## {name}\n\n{hardware()}")

    def rounds(self, default: int) -> int:
        return self._rounds or default

    def in_turns(self, trials: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
        """Each round runs every trial once, in the opposite order from the last, so drift hits all alike."""
        results: dict[str, list[T]] = {name: [] for name in trials}
        for number in range(self.rounds(rounds)):
            for name in reversed(list(trials)) if number % 2 else trials:
                progress(f"round {number + 1}: {name}")
                _wait_for_quiet()
                results[name].append(trials[name]())
        return results

    def table(self, heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        lines = [f"| {' | '.join(map(str, row))} |" for row in (heading, *rows)]
        self.say("\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]]))

    def keep(self, samples: object) -> None:
        self._path.with_suffix(".json").write_text(json.dumps(samples, indent=1))

    def say(self, text: str) -> None:
        print(f"{text}\n", flush=True)
        with self._path.open("a") as file:
            file.write(f"{text}\n\n")


def _wait_for_quiet() -> None:
    """vLLM's processes spin for a while after their last step."""
    for _ in range(16):
        if psutil.cpu_percent(0.25) * psutil.cpu_count() < 30:
            return


def progress(text: str) -> None:
    print(f"  ... {text}", file=sys.stderr, flush=True)


def spread(values: Iterable[float], digits: int = 1) -> str:
    ordered = sorted(values)
    if len(ordered) == 1:
        return f"{ordered[0]:.{digits}f}"
    return f"{statistics.median(ordered):.{digits}f} ({ordered[0]:.{digits}f}-{ordered[-1]:.{digits}f})"


def ratio(values: Sequence[float], others: Sequence[float]) -> str:
    """Taken within each round."""
    return spread((value / other for value, other in zip(values, others, strict=True)), 2)


def percentile(values: Iterable[float], share: float) -> float:
    ordered = sorted(values)
    return ordered[min(len(ordered) - 1, int(share * len(ordered)))]


def hardware() -> str:
    described = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.*)", described)
    units = [unit for unit in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if unit in described.split()]
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    cards = subprocess.check_output(query, text=True).splitlines() if shutil.which(query[0]) else []
    memory = psutil.virtual_memory().total / 2**30
    processor = f"{psutil.cpu_count()} cores of {model[1] if model else 'a CPU'} ({', '.join(units)})"
    return ", ".join([processor, f"{memory:.0f} GiB", *(cards or ["no GPU"])])
