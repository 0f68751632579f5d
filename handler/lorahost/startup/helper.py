"""The helper process. It lays out the model and prepares the start-up adapters while the server imports vLLM.

Then it stays, with torch imported and no threads, and forks one child for each adapter to prepare. A
tenant's files are thus parsed where neither a crash nor a busy loop can reach the server.
"""

import importlib
import math
import multiprocessing
import os
import pickle
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path

from lorahost.adapters.base import Base
from lorahost.adapters.fetch import fetch_adapter
from lorahost.adapters.prepare import Preparation, prepare_adapter, prepare_fetched
from lorahost.checkpoint.layout import Layout, read_layout
from lorahost.checkpoint.model_files import ModelFiles
from lorahost.engine.runtime import hide_broken_packages, importing
from lorahost.errors import LorahostError, shown
from lorahost.logs import configure_logging
from lorahost.processes import follow_parent
from lorahost.settings import Settings

_NICENESS = 10
_USED_BY_EVERY_CHILD = ("adapters.fit", "adapters.formats", "adapters.tokenizer", "storage.s3")


@dataclass(frozen=True)
class Brief:
    settings: Settings
    model: ModelFiles
    work: Path
    # Name -> src. None where adapters are off.
    adapters: dict[str, str] | None
    is_staged: bool = False

    @property
    def staged(self) -> Path:
        return self.work / "model"

    @property
    def scratch(self) -> Path:
        return self.work / "start-up"


@dataclass(frozen=True)
class Report:
    layout: Layout | None
    preparations: dict[str, Preparation]


def open_base(settings: Settings, model: ModelFiles, staged: Path) -> Base:
    from lorahost.checkpoint.weights import BaseWeights

    weights = BaseWeights(model, staged, read_layout(staged, trust_remote_code=settings.trust_remote_code))
    return Base(weights.resolved_layout(), staged, weights.read)


def run_helper(brief: Brief, server: Connection) -> None:
    follow_parent()
    configure_logging(brief.settings.log_format)
    hide_broken_packages()
    try:
        base, preparations = _start_up(brief)
    except LorahostError as error:
        server.send(error)
        return
    server.send(Report(base.layout if base else None, preparations))
    if base:
        os.nice(_NICENESS)
        with importing():
            for module in _USED_BY_EVERY_CHILD:
                importlib.import_module(f"lorahost.{module}")
        with suppress(EOFError):
            while True:
                with socket.socket(fileno=recv_handle(server)) as job:
                    multiprocessing.get_context("fork").Process(
                        target=_prepare, args=(job, base, brief)
                    ).start()


def _start_up(brief: Brief) -> tuple[Base | None, dict[str, Preparation]]:
    size = brief.settings.max_adapter_size
    labels = {name: f"Adapter {shown(name)} ({src})" for name, src in (brief.adapters or {}).items()}
    brief.scratch.mkdir(exist_ok=True)
    with ThreadPoolExecutor(8) as pool:
        staging = None if brief.is_staged else pool.submit(brief.model.stage, brief.staged)
        fetches = {
            name: pool.submit(fetch_adapter, src, brief.scratch, max_size=size, label=labels[name])
            for name, src in (brief.adapters or {}).items()
        }
        if brief.adapters is not None:
            with importing():
                # An OpenMP team would not survive the forks.
                importlib.import_module("torch").set_num_threads(1)
        if staging:
            staging.result()
        if brief.adapters is None:
            return None, {}
        with importing():
            base = open_base(brief.settings, brief.model, brief.staged)
        return base, {
            name: prepare_fetched(fetch.result(), base, max_size=size, label=labels[name])
            for name, fetch in fetches.items()
        }


def _prepare(job: socket.socket, base: Base, brief: Brief) -> None:
    follow_parent()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(math.ceil(min(brief.settings.model_loading_timeout, 2**30)))
    # If memory runs out, the kernel is to end this process rather than the engine.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    with job.makefile("rwb") as stream:
        src, label, scratch = pickle.load(stream)
        outcome: Preparation | LorahostError
        try:
            outcome = prepare_adapter(
                src, base, scratch, max_size=brief.settings.max_adapter_size, label=label
            )
        except LorahostError as error:
            outcome = error
        pickle.dump(outcome, stream)
