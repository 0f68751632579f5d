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

from lorahost.adapters.sources.fetch import fetch_adapter
from lorahost.checkpoint.layout import Layout, read_layout
from lorahost.checkpoint.model_files import ModelFiles
from lorahost.engine.process_setup import gc_paused, hide_broken_packages
from lorahost.errors import LorahostError, safe_repr
from lorahost.logs import configure_logging
from lorahost.preparer.convert.base_checkpoint import BaseCheckpoint
from lorahost.preparer.prepare import Preparation, prepare_adapter, prepare_fetched
from lorahost.processes.lifetime import die_with_parent
from lorahost.settings import Settings

_NICENESS = 10
_USED_BY_EVERY_CHILD = (
    "preparer.convert.fit_to_base",
    "preparer.formats",
    "preparer.convert.tokenizer_files",
    "storage.s3",
)


@dataclass(frozen=True)
class PreparerConfig:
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
class StartupResult:
    layout: Layout | None
    preparations: dict[str, Preparation]


def open_base(settings: Settings, model: ModelFiles, staged: Path) -> BaseCheckpoint:
    from lorahost.checkpoint.base_weights import BaseWeights

    weights = BaseWeights(model, staged, read_layout(staged, trust_remote_code=settings.trust_remote_code))
    return BaseCheckpoint(weights.resolved_layout(), staged, weights.read)


def run_helper(preparer_config: PreparerConfig, server: Connection) -> None:
    die_with_parent()
    configure_logging(preparer_config.settings.log_format)
    hide_broken_packages()
    try:
        base, preparations = _start_up(preparer_config)
    except LorahostError as error:
        server.send(error)
        return
    server.send(StartupResult(base.layout if base else None, preparations))
    if base:
        os.nice(_NICENESS)
        with gc_paused():
            for module in _USED_BY_EVERY_CHILD:
                importlib.import_module(f"lorahost.{module}")
        with suppress(EOFError):
            while True:
                with socket.socket(fileno=recv_handle(server)) as job:
                    multiprocessing.get_context("fork").Process(
                        target=_prepare, args=(job, base, preparer_config)
                    ).start()


def _start_up(preparer_config: PreparerConfig) -> tuple[BaseCheckpoint | None, dict[str, Preparation]]:
    size = preparer_config.settings.max_adapter_size
    labels = {
        name: f"Adapter {safe_repr(name)} ({src})" for name, src in (preparer_config.adapters or {}).items()
    }
    preparer_config.scratch.mkdir(exist_ok=True)
    with ThreadPoolExecutor(8) as pool:
        staging = (
            None
            if preparer_config.is_staged
            else pool.submit(preparer_config.model.stage, preparer_config.staged)
        )
        fetches = {
            name: pool.submit(fetch_adapter, src, preparer_config.scratch, max_size=size, label=labels[name])
            for name, src in (preparer_config.adapters or {}).items()
        }
        if preparer_config.adapters is not None:
            with gc_paused():
                # An OpenMP team would not survive the forks.
                importlib.import_module("torch").set_num_threads(1)
        if staging:
            staging.result()
        if preparer_config.adapters is None:
            return None, {}
        with gc_paused():
            base = open_base(preparer_config.settings, preparer_config.model, preparer_config.staged)
        return base, {
            name: prepare_fetched(fetch.result(), base, max_size=size, label=labels[name])
            for name, fetch in fetches.items()
        }


def _prepare(job: socket.socket, base: BaseCheckpoint, preparer_config: PreparerConfig) -> None:
    die_with_parent()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(math.ceil(min(preparer_config.settings.model_loading_timeout, 2**30)))
    # If memory runs out, the kernel is to end this process rather than the engine.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    with job.makefile("rwb") as stream:
        src, label, scratch = pickle.load(stream)
        outcome: Preparation | LorahostError
        try:
            outcome = prepare_adapter(
                src, base, scratch, max_size=preparer_config.settings.max_adapter_size, label=label
            )
        except LorahostError as error:
            outcome = error
        pickle.dump(outcome, stream)
