"""The order of start-up. Whatever can be refused without the engine is refused before it starts."""

import asyncio
import logging
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from lorahost.adapters.limits import AdapterLimits, reserve, unsupported_by_settings
from lorahost.adapters.prepared import CODE_FILE
from lorahost.adapters.registry import Index, Registry, Snapshot
from lorahost.adapters.sources.discovery import start_up_adapters
from lorahost.checkpoint.model_files import ModelFiles
from lorahost.checkpoint.verify import check_folder
from lorahost.engine.process_setup import import_engine, on_cpu, set_up_process
from lorahost.engine.worker_env import WeightsLocation, WorkerEnv
from lorahost.errors import AdapterRefused, SettingsError, safe_repr
from lorahost.preparer.process import PreparerConfig, StartupResult
from lorahost.processes.lifetime import make_children_die_with_parent
from lorahost.settings import Settings
from lorahost.startup.prefetch_process import prefetching
from lorahost.startup.preparer_client import PreparerClient
from lorahost.startup.working_folder import working_folder
from lorahost.storage.interfaces import disk_errors

if TYPE_CHECKING:
    from lorahost.engine.frontend.client import Engine
    from lorahost.service.service import Service

log = logging.getLogger(__name__)


class PhaseTimer:
    def __init__(self) -> None:
        self._started = self._last = time.monotonic()
        self.seconds: dict[str, float] = {}

    def ended(self, phase: str) -> None:
        now = time.monotonic()
        self.seconds[phase], self._last = round(now - self._last, 2), now

    @property
    def total(self) -> float:
        return self._last - self._started


@dataclass(frozen=True)
class LaunchedEngine:
    """A loaded engine, before there is an event loop."""

    preparer_config: PreparerConfig
    env: WorkerEnv
    report: StartupResult
    limits: AdapterLimits | None
    engine: "Engine"
    preparer: PreparerClient
    phases: PhaseTimer

    async def open(self) -> "Service":
        from lorahost.service.adapter_service import AdapterService, StartupAdapter
        from lorahost.service.formatters import Formatters, load_formatters
        from lorahost.service.metrics import Metrics
        from lorahost.service.service import Service

        settings, metrics, adapters, formatters = self.preparer_config.settings, Metrics(), None, Formatters()
        await self.engine.open()
        for folder in (self.preparer_config.staged, settings.folder):
            if (folder / CODE_FILE).is_file() and (folder == settings.folder or settings.trust_remote_code):
                with disk_errors(CODE_FILE):
                    formatters = await load_formatters((folder / CODE_FILE).read_bytes(), SettingsError)
        if self.limits:
            unsupported, reserved = await self.engine.describe(self.limits.layout)
            for feature, size in sorted(reserved.items()):
                log.info("Adapter feature %s reserves %.1f MiB on each device.", feature, size / 2**20)
            limits = replace(self.limits, unsupported=unsupported | self.limits.unsupported)
            adapters = AdapterService(
                self.engine, settings, limits, self.preparer.prepare, self.preparer_config.work, metrics
            )
            sources, prepared = self.preparer_config.adapters or {}, self.report.preparations
            await adapters.open(
                {name: StartupAdapter(src, prepared[name].prepared) for name, src in sources.items()}
            )
        await asyncio.to_thread(shutil.rmtree, self.preparer_config.scratch, ignore_errors=True)
        self.phases.ended("service")
        if self.env.timing_file.exists():
            self.phases.seconds["weights_within_engine"] = round(float(self.env.timing_file.read_text()), 2)
        log.info("Started in %.1f s.", self.phases.total, extra={"fields": self.phases.seconds})
        return Service(settings, self.engine, adapters, formatters, metrics)


@contextmanager
def launch(settings: Settings, *, forking: bool = True) -> Iterator[LaunchedEngine]:
    """`forking` is for a process that has no threads yet; its children then import nothing again."""
    phases = PhaseTimer()
    with ExitStack() as running:
        work = running.enter_context(working_folder(settings.cache_dir))
        env = set_up_process(settings, work, forking=forking)
        model = check_folder(settings)
        preparer_config = PreparerConfig(settings, model, work, adapters_to_start_with(settings, model))
        if settings.adapter_registry:
            Registry(settings.adapter_registry).read(Snapshot(Index(), None))
        phases.ended("checks")

        if forking:
            make_children_die_with_parent()
        preparer = PreparerClient(preparer_config, "fork" if forking else "spawn")
        running.callback(preparer.close)
        with prefetching(model) if forking else nullcontext() as prefetched:
            import_engine()
            from lorahost.engine.frontend.client import Engine
            from lorahost.engine.vllm_config import AdapterPlan, serving_config

            phases.ended("imports")
            report = preparer.report()
            phases.ended("files")
            reserved = None
            if report.layout:
                at_start = (preparation.prepared for preparation in report.preparations.values())
                reserved = AdapterPlan(report.layout, reserve(settings, report.layout, at_start))
            config = serving_config(settings, model, preparer_config.staged, env, reserved)
            limits = None
            if reserved:
                dtype = str(config.model_config.dtype).removeprefix("torch.")
                unsupported = unsupported_by_settings(settings, reserved.layout, on_cpu=on_cpu())
                limits = AdapterLimits(
                    reserved.layout, reserved.reserved, dtype, settings.trust_adapter_code, unsupported
                )
                _judge(report, limits)
            env.weights_file.write_text(_weights(preparer_config, prefetched).model_dump_json())
            phases.ended("config")
            engine = Engine(config, env, settings)
            running.callback(engine.close)
        phases.ended("engine")
        yield LaunchedEngine(preparer_config, env, report, limits, engine, preparer, phases)


def adapters_to_start_with(settings: Settings, model: ModelFiles) -> dict[str, str] | None:
    """None where adapters are off."""
    sources = start_up_adapters(settings, model.source)
    if settings.enable_lora is False:
        if sources:
            log.warning("option.enable_lora=false, so the %d in adapters/ are not served.", len(sources))
        return None
    wanted = settings.adapter_store or settings.adapter_registry or settings.adapter_sources
    return sources if settings.enable_lora or sources or wanted or settings.adapter_features else None


def _judge(report: StartupResult, limits: AdapterLimits) -> None:
    for name, preparation in report.preparations.items():
        for warning in preparation.warnings:
            log.warning("Adapter %s: %s", safe_repr(name), warning)
        try:
            limits.check(preparation.prepared)
        except AdapterRefused as refusal:
            raise AdapterRefused(f"Adapter {safe_repr(name)}: {refusal}") from None


def _weights(preparer_config: PreparerConfig, prefetched: str | None) -> WeightsLocation:
    model = preparer_config.model
    if model.chunks:
        return WeightsLocation(location=model.chunks.location, prefetched=prefetched)
    if model.streamed_from:
        return WeightsLocation(location=model.streamed_from.location, files=model.safetensors)
    return WeightsLocation(location=os.fspath(preparer_config.staged))
