"""The slowest health probe while one caller asks for much, on a model that outruns the HTTP process."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import requests

from benchmarks.material import tiny
from benchmarks.report import Report, spread
from benchmarks.servers import BASE, Lorahost, Server, Stock

_MUCH = {"model": BASE, "n": 32, "max_tokens": 600, "ignore_eos": True}
_COMPLETION = _MUCH | {"prompt": "x", "logprobs": 20}
_CHAT = _MUCH | {"messages": [{"role": "user", "content": "x"}], "logprobs": True, "top_logprobs": 20}
_LMI = {"max_new_tokens": 600, "ignore_eos_token": True, "details": True, "top_n_tokens": 5}
CALLS: dict[str, tuple[str, dict[str, Any]]] = {
    "Completions, streamed": ("/v1/completions", _COMPLETION | {"stream": True}),
    "Completions": ("/v1/completions", _COMPLETION),
    "Chat, streamed": ("/v1/chat/completions", _CHAT | {"stream": True}),
    "Chat": ("/v1/chat/completions", _CHAT),
    "LMI": ("/invocations", {"inputs": ["x"] * 32, "parameters": _LMI}),
}


def run(report: Report) -> None:
    options = {"dtype": "float32", "threads": 1}
    rows = []
    with Lorahost(tiny(), **options) as ours, Stock(tiny(), **options) as stock:
        for title, (path, body) in CALLS.items():
            servers = (ours, stock) if path.startswith("/v1") else (ours,)
            trials = {type(one).__name__: partial(slowest_probe, one, path, body) for one in servers}
            figures = [spread(seconds, 2) for seconds in report.in_turns(trials, 3).values()]
            rows.append((title, *figures, *[""] * (2 - len(figures))))
    report.table(["Slowest probe, s", "lorahost", "Stock vLLM"], rows)


def slowest_probe(server: Server, path: str, body: dict[str, Any]) -> float:
    slowest = 0.0
    with ThreadPoolExecutor(1) as pool, requests.Session() as prober:
        call = pool.submit(server.post, path, body)
        while not call.done():
            started = time.perf_counter()
            prober.get(f"{server.url}/health").raise_for_status()
            slowest = max(slowest, time.perf_counter() - started)
            time.sleep(0.05)
        call.result()
    return slowest
