"""Time and memory at a usual size and at ten times that."""

import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.material import lora, smollm, tiny, write_lora
from benchmarks.report import Report
from benchmarks.servers import BASE, Lorahost, Server
from benchmarks.traffic import prompt


def run(report: Report) -> None:
    rows = []

    def compare(title: str, server: Server, action: Callable[[int], object], size: int) -> None:
        trials = {str(count): partial(_cost, server, partial(action, count)) for count in (size, 10 * size)}
        costs = [zip(*own, strict=True) for own in report.in_turns(trials, 3).values()]
        (seconds, memory), (more_seconds, more_memory) = [(median(s), max(m)) for s, m in costs]
        times = f"{seconds:.3f}, {more_seconds:.3f}", f"{more_seconds / seconds:.1f}"
        rows.append((title, f"{size:,}", *times, f"{memory / 2**20:.0f}, {more_memory / 2**20:.0f}"))

    with Lorahost(smollm(), enable_lora=True, max_lora_rank=512, dtype=report.dtype) as server:
        sources = {rank: lora(smollm(), rank) for rank in (32, 320)}
        compare("Rank of an adapter (0.6 MB each)", server, lambda r: _register(server, sources[r]), 32)
    options = {"dtype": "float32", "enable_lora": True, "max_model_len": 20000}
    with Lorahost(tiny(), **options) as server, tempfile.TemporaryDirectory() as root:
        for count in (900, 9000):
            folder = write_lora(tiny(), Path(root, str(count)), 8, count)
            for number in range(count):
                (folder / f"log-{number}.txt").touch()

        def complete(**body: object) -> None:
            server.post("/v1/completions", {"model": BASE, "prompt": "Hi", "max_tokens": 1} | body)

        def chat(count: int) -> None:
            messages = [{"role": "user", "content": str(token % 10)} for token in prompt(count)]
            server.post("/v1/chat/completions", {"messages": messages, "max_tokens": 1})

        def cut_to_fit(count: int) -> None:
            server.post("/invocations", {"inputs": "word " * (count // 5), "parameters": _LAST_TOKENS})

        def nested(count: int) -> None:
            server.post("/invocations", {"inputs": "Hi", "parameters": _LAST_TOKENS, "x": [[1, 2]] * count})

        compare("Files beside an adapter", server, lambda n: _register(server, Path(root, str(n))), 900)
        compare("Tokens in a prompt", server, lambda n: complete(prompt=prompt(n)), 400)
        compare("Chat messages", server, chat, 40)
        compare("Bytes of a prompt that is truncated", server, cut_to_fit, 500_000)
        compare("Lists in a body", server, nested, 15_000)
        compare("Choices", server, lambda n: complete(n=n, max_tokens=16, ignore_eos=True), 12)
    report.table(["What grows", "Usual", "Seconds at 1x, 10x", "Ratio", "Peak MiB added at 1x, 10x"], rows)


_LAST_TOKENS = {"truncate": 16, "max_new_tokens": 1}


def _register(server: Server, source: Path) -> None:
    server.register("new", source)
    server.unregister("new")


def _cost(server: Server, action: Callable[[], object]) -> tuple[float, int]:
    """Memory is watched in one run and the time taken in another, as watching slows it."""
    before = peak = server.memory()
    watched = threading.Thread(target=action)
    watched.start()
    while watched.is_alive():
        peak = max(peak, server.memory())
    started = time.perf_counter()
    action()
    return time.perf_counter() - started, peak - before
