"""Runs the checks of tests/gpu_path, side by side on a GPU, where each spends most of its time compiling."""

import multiprocessing
import os
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

import torch

from benchmarks.report import Report, progress
from tests.families.trial import Outcome
from tests.gpu_path.checks import ON_ONE_GPU, ON_TWO_GPUS
from tests.support.commands import use_rig

CHECKS = {check.__name__: check for check in (*ON_ONE_GPU, *ON_TWO_GPUS)}
_CORES_A_CHECK = 2
_Outcomes = dict[str | None, Outcome]


def run(report: Report, names: list[str], folder: Path, logs: Path, *, on_rig: bool) -> bool:
    """Whether all that ran was exact. Each check's table is written as soon as it is known."""
    has_two = on_rig or torch.cuda.device_count() > 1
    at_once = 1 if on_rig else max(1, len(os.sched_getaffinity(0)) // _CORES_A_CHECK)
    pool = ProcessPoolExecutor(at_once, multiprocessing.get_context("spawn"), use_rig if on_rig else None)
    running = {
        name: pool.submit(_check, name, folder / name, logs / f"{name}.log")
        for name in names
        if has_two or CHECKS[name] in ON_ONE_GPU
    }
    is_exact = True
    for name in names:
        report.say(f"### {name}: {CHECKS[name].__doc__}")
        if name not in running:
            report.say("Not run, as it needs two GPUs.")
            continue
        outcomes = running[name].result()
        rows = [
            (subject or "base", verdict, " ".join(detail.split())[-300:])
            for subject, (verdict, detail) in outcomes.items()
        ]
        report.table(["Request", "Verdict", "Detail"], rows)
        is_exact &= all(outcome.verdict == "exact" for outcome in outcomes.values())
    pool.shutdown()
    return is_exact


def _check(name: str, folder: Path, log: Path) -> _Outcomes:
    progress(name)
    folder.mkdir()
    # A server prints its own log if its block fails.
    with log.open("w") as file, redirect_stdout(file):
        try:
            outcomes: _Outcomes = CHECKS[name](folder)
        except Exception as error:  # noqa: BLE001 - the boundary that turns a failure into a row of the report
            traceback.print_exc(file=file)
            return {None: Outcome("crashed", f"{error} (see {log.name})")}
        print(*(f"{subject}: {outcome.detail}" for subject, outcome in outcomes.items()), sep="\n")
    return outcomes
