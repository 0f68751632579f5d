"""The preparer's fork server, and the work of each child that it forks.

At start-up it stages the model's files and prepares the start-up adapters, while the server imports vLLM.
Then it stays, with torch imported and no threads, and forks the children that prepare adapters. A child may
stay for the next adapter, as a new one spends longer on page faults than on preparing a small adapter.
"""

import importlib
import math
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import psutil

from lorahost.adapters.merge_job import MergeJob
from lorahost.adapters.prepared import Preparation
from lorahost.adapters.sources.fetch import fetch_adapter
from lorahost.checkpoint.base_identity import BaseIdentity
from lorahost.checkpoint.layout import Layout
from lorahost.checkpoint.model_files import ModelFiles
from lorahost.errors import safe_repr
from lorahost.logs import configure_logging
from lorahost.preparer.convert.base_checkpoint import BaseCheckpoint, open_base
from lorahost.preparer.identify_base import identify_base
from lorahost.preparer.prepare import prepare_adapter, prepare_fetched
from lorahost.processes.fork_server import Ready
from lorahost.processes.imports import gc_paused, hide_broken_packages
from lorahost.processes.lifetime import die_with_parent
from lorahost.settings import Settings
from lorahost.storage.locations import normalise

# Beside an engine that has every core, a child gets a fifth of one.
_NICENESS = 6
# A child whose memory has grown by more than this ends after its job.
_MOST_KEPT_BYTES = 64 * 2**20
_USED_BY_EVERY_CHILD = (
    "preparer.convert.fit_to_base",
    "preparer.convert.tokenizer_files",
    "preparer.formats",
    "preparer.merge.make",
    "storage.s3",
)


@dataclass(frozen=True)
class PreparerConfig:
    """What the preparer is told when it starts."""

    settings: Settings
    model: ModelFiles
    work: Path
    # The source of each start-up adapter, by name. None where adapters are off.
    adapters: dict[str, str] | None
    is_staged: bool = False

    @property
    def staged(self) -> Path:
        """The local model folder that vLLM is given."""
        return self.work / "model"

    @property
    def scratch(self) -> Path:
        return self.work / "start-up"


@dataclass(frozen=True)
class StartupResult:
    """What the preparer has made at start-up. It has no layout where adapters are off."""

    layout: Layout | None
    preparations: dict[str, Preparation]
    # Worked out only for a registry, without which no adapter outlives the base.
    base: BaseIdentity


class PrepareJob(NamedTuple):
    """One adapter or merge for a child to prepare. The reply is a `JobResult`."""

    src: str | MergeJob
    # What messages call the adapter.
    label: str
    scratch: Path


class JobResult(NamedTuple):
    """A child's reply. One that fails sends the error instead, and ends."""

    preparation: Preparation
    takes_more_jobs: bool


def set_up_preparer(config: PreparerConfig) -> Ready[StartupResult]:
    if not config.is_staged:
        # A replacement is started from a thread that may end, which would kill it too. It writes nothing
        # while it sets up, and ends when it finds the server gone.
        die_with_parent()
    configure_logging(config.settings.log_format)
    hide_broken_packages()
    base, preparations = _stage_and_prepare(config)
    if base is None:
        return Ready(StartupResult(None, {}, BaseIdentity()), None)
    is_needed = config.settings.adapter_registry and not config.is_staged
    identity = identify_base(config.model, config.staged, base.layout) if is_needed else BaseIdentity()
    result = StartupResult(base.layout, preparations, identity)
    return Ready(result, partial(_serve, base, config.settings), _warm_up)


def _stage_and_prepare(config: PreparerConfig) -> tuple[BaseCheckpoint | None, dict[str, Preparation]]:
    size, sources = config.settings.max_adapter_size, config.adapters or {}
    labels = {name: f"Adapter {safe_repr(name)} ({src})" for name, src in sources.items()}
    config.scratch.mkdir(exist_ok=True)
    with ThreadPoolExecutor(8) as pool:
        staging = None if config.is_staged else pool.submit(config.model.stage, config.staged)
        fetches = {
            name: pool.submit(
                fetch_adapter,
                src,
                config.scratch,
                max_size=size,
                label=labels[name],
                fill_hub_cache=True,
                may_pool=config.model.task.pools,
            )
            for name, src in sources.items()
        }
        if config.adapters is not None:
            with gc_paused():
                # An OpenMP team would not survive the forks.
                importlib.import_module("torch").set_num_threads(1)
        if staging:
            staging.result()
        if config.adapters is None:
            return None, {}
        with gc_paused():
            base = open_base(config.settings, config.model, config.staged)
        return base, {
            name: prepare_fetched(fetch.result(), base, max_size=size, label=labels[name])
            for name, fetch in fetches.items()
        }


def run_job(job: PrepareJob, base: BaseCheckpoint, max_size: int) -> Preparation:
    if isinstance(job.src, MergeJob):
        # Deferred, because it imports torch.
        from lorahost.preparer.merge.make import make_merge

        return make_merge(job.src, base.layout, job.scratch, max_size=max_size)
    return prepare_adapter(job.src, base, job.scratch, max_size=max_size, label=job.label)


def _warm_up() -> None:
    os.nice(_NICENESS)
    with gc_paused():
        for module in _USED_BY_EVERY_CHILD:
            importlib.import_module(f"lorahost.{module}")


def _serve(base: BaseCheckpoint, settings: Settings, server: Connection) -> None:
    """Prepares adapters, each within option.model_loading_timeout."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    # If memory runs out, the kernel is to end this process rather than the engine.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    most_memory, stays = _own_memory() + _MOST_KEPT_BYTES, True
    while stays:
        job = server.recv()
        signal.alarm(math.ceil(min(settings.model_loading_timeout, 2**30)))
        preparation = run_job(job, base, settings.max_adapter_size)
        stays = _is_local(job, preparation) and _own_memory() <= most_memory
        server.send(JobResult(preparation, stays))
        signal.alarm(0)


def _is_local(job: PrepareJob, preparation: Preparation) -> bool:
    """Whether the job surely opened no client of S3 or the hub, which would keep the credentials it found."""
    is_on_disk = isinstance(job.src, MergeJob) or normalise(job.src).startswith("/")
    return is_on_disk and "weights" not in preparation.depends_on


def _own_memory() -> int:
    memory = psutil.Process().memory_info()
    return int(memory.rss - memory.shared)
