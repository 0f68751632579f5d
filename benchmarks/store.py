"""From process start to the first token, with 10,000 adapters in the store and with none."""

from functools import partial
from pathlib import Path

from benchmarks.material import made
from benchmarks.report import Report, ratio, spread
from benchmarks.scale import STORED, full_store, with_store
from benchmarks.servers import BASE, Lorahost


def run(report: Report) -> None:
    def start(store: Path) -> float:
        with with_store(Lorahost, store, report.dtype) as server:
            return server.seconds_to_first_token(BASE)

    stores = {"empty": made("empty-store", Path.mkdir), "full": full_store()}
    empty, full = report.in_turns({name: partial(start, store) for name, store in stores.items()}, 8).values()
    report.table(
        ["Start-up, s", "Empty store", f"{STORED:,} stored", "Ratio"],
        [("Lorahost", spread(empty), spread(full), ratio(full, empty))],
    )
