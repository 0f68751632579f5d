"""`fairness` without stock vLLM, in one shorter round."""

from benchmarks.fairness import compare
from benchmarks.report import Report


def run(report: Report) -> None:
    compare(report, seconds=10, rounds=1, with_stock=False)
