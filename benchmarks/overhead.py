"""CPU time of the process that speaks HTTP, on a model so small that it is busy all the time."""

from functools import partial

import psutil

from benchmarks.material import lora, tiny
from benchmarks.report import Report, ratio, spread
from benchmarks.servers import Lorahost, Server, Stock
from benchmarks.traffic import send


def run(report: Report) -> None:
    adapters = {"a": lora(tiny(), 8)}
    options = {"dtype": "float32", "max_lora_rank": 8, "threads": 1}
    rows = []
    with Lorahost(tiny(), adapters, **options) as ours, Stock(tiny(), adapters, **options) as stock:
        for title, requests, tokens in (("a request of one token", 640, 1), ("a streamed token", 16, 400)):
            trials = {
                server: partial(cpu_milliseconds, server, ["a"] * requests, tokens)
                for server in (ours, stock)
            }
            for warm_up in trials.values():
                warm_up()
            own, peer = report.in_turns({"lorahost": trials[ours], "stock": trials[stock]}, 5).values()
            rows.append((title, spread(own, 3), spread(peer, 3), ratio(own, peer)))
    report.table(["CPU ms for", "lorahost", "Stock vLLM", "lorahost / stock"], rows)


def cpu_milliseconds(server: Server, names: list[str], tokens: int) -> float:
    process = psutil.Process(server.process.pid)
    before = sum(process.cpu_times()[:2])
    send(server, names, 8, tokens)
    return 1000 * (sum(process.cpu_times()[:2]) - before) / (len(names) * tokens)
