"""The code that a GPU runs, on the rig: one run of `scripts/gpu-check --rig`, judged by its report."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu_check.exactness import CHECKS


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    report = tmp_path_factory.mktemp("gpu-check") / "report.md"
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--rig", "--report", report, "--seconds", "1200"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    done.logs = report.parent
    done.sections = dict(part.split(":", 1) for part in report.read_text().split("\n### ")[1:])
    return done


def rows(table):
    return [line.strip("| ").split(" | ") for line in table.splitlines() if line.startswith("| ")][1:]


@pytest.mark.parametrize("name", CHECKS)
def test_every_answer_is_pefts(name, run):
    verdicts = [verdict for _, verdict, _ in rows(run.sections[name])]
    assert len(verdicts) > 1 and set(verdicts) == {"exact"}, (run.logs / f"{name}.log").read_text()


def test_a_step_runs_stocks_kernels_and_only_the_nan_guard_beside_them(run):
    (_, ours, stock), *differences = rows(
        re.search(r"\| Kernels .*?\n\n", run.sections["speed"], re.DOTALL)[0]
    )
    # In each of three steps, infinities become NaN and NaN are counted. A request's new blocks are zeroed.
    guard = [
        ["_num_nans_kernel", "3", "0"],
        ["_zero_kv_blocks_kernel", "1", "0"],
        ["aten.nan_to_num_", "3", "0"],
    ]
    assert differences == guard
    assert int(ours) == int(stock) + 7 > 100


def test_the_report_is_whole(run):
    assert run.returncode == 0, run.stdout + run.stderr
    assert "Seconds to the first token" in run.sections["speed"]
