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

from lorahost.adapters.finding import start_up_adapters
from lorahost.adapters.limits import Limits, reserve, unserved_by_settings
from lorahost.adapters.prepared import CODE_FILE
from lorahost.adapters.registry import Index, Registry, Snapshot
from lorahost.checkpoint.model_files import ModelFiles
from lorahost.checkpoint.verify import check_folder
from lorahost.engine.plan import Plan, Weights
from lorahost.engine.runtime import import_engine, on_cpu, set_up_process
from lorahost.errors import AdapterRefused, SettingsError, shown
from lorahost.processes import make_children_follow
from lorahost.settings import Settings
from lorahost.startup.helper import Brief, Report
from lorahost.startup.prefetching import prefetching
from lorahost.startup.preparer import Preparer
from lorahost.startup.workdir import working_folder
from lorahost.storage.base import disk_errors

if TYPE_CHECKING:
    from lorahost.engine.client import Engine
    from lorahost.service.handler import Service

log = logging.getLogger(__name__)


class Phases:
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
class Launched:
    """A loaded engine, before there is an event loop."""

    brief: Brief
    plan: Plan
    report: Report
    limits: Limits | None
    engine: "Engine"
    preparer: Preparer
    phases: Phases

    async def open(self) -> "Service":
        from lorahost.service.adapters import Adapters, AtStart
        from lorahost.service.formatters import Formatters, load_formatters
        from lorahost.service.handler import Service
        from lorahost.service.metrics import Metrics

        settings, metrics, adapters, formatters = self.brief.settings, Metrics(), None, Formatters()
        await self.engine.open()
        for folder in (self.brief.staged, settings.folder):
            if (folder / CODE_FILE).is_file() and (folder == settings.folder or settings.trust_remote_code):
                with disk_errors(CODE_FILE):
                    formatters = await load_formatters((folder / CODE_FILE).read_bytes(), SettingsError)
        if self.limits:
            unserved, reserved = await self.engine.describe(self.limits.layout)
            for feature, size in sorted(reserved.items()):
                log.info("Adapter feature %s reserves %.1f MiB on each device.", feature, size / 2**20)
            limits = replace(self.limits, unserved=unserved | self.limits.unserved)
            adapters = Adapters(
                self.engine, settings, limits, self.preparer.prepare, self.brief.work, metrics
            )
            sources, prepared = self.brief.adapters or {}, self.report.preparations
            await adapters.open(
                {name: AtStart(src, prepared[name].prepared) for name, src in sources.items()}
            )
        await asyncio.to_thread(shutil.rmtree, self.brief.scratch, ignore_errors=True)
        self.phases.ended("service")
        if self.plan.timing_note.exists():
            self.phases.seconds["weights_within_engine"] = round(float(self.plan.timing_note.read_text()), 2)
        log.info("Started in %.1f s.", self.phases.total, extra={"fields": self.phases.seconds})
        return Service(settings, self.engine, adapters, formatters, metrics)


@contextmanager
def launch(settings: Settings, *, forking: bool = True) -> Iterator[Launched]:
    """`forking` is for a process that has no threads yet; its children then import nothing again."""
    phases = Phases()
    with ExitStack() as running:
        work = running.enter_context(working_folder(settings.cache_dir))
        plan = set_up_process(settings, work, forking=forking)
        model = check_folder(settings)
        brief = Brief(settings, model, work, adapters_to_start_with(settings, model))
        if settings.adapter_registry:
            Registry(settings.adapter_registry).read(Snapshot(Index(), None))
        phases.ended("checks")

        if forking:
            make_children_follow()
        preparer = Preparer(brief, "fork" if forking else "spawn")
        running.callback(preparer.close)
        with prefetching(model) if forking else nullcontext() as prefetched:
            import_engine()
            from lorahost.engine.arguments import AdapterPlan, serving_config
            from lorahost.engine.client import Engine

            phases.ended("imports")
            report = preparer.report()
            phases.ended("files")
            reserved = None
            if report.layout:
                at_start = (preparation.prepared for preparation in report.preparations.values())
                reserved = AdapterPlan(report.layout, reserve(settings, report.layout, at_start))
            config = serving_config(settings, model, brief.staged, plan, reserved)
            limits = None
            if reserved:
                dtype = str(config.model_config.dtype).removeprefix("torch.")
                unserved = unserved_by_settings(settings, reserved.layout, on_cpu=on_cpu())
                limits = Limits(
                    reserved.layout, reserved.reserved, dtype, settings.trust_adapter_code, unserved
                )
                _judge(report, limits)
            plan.weights_note.write_text(_weights(brief, prefetched).model_dump_json())
            phases.ended("config")
            engine = Engine(config, plan, settings)
            running.callback(engine.close)
        phases.ended("engine")
        yield Launched(brief, plan, report, limits, engine, preparer, phases)


def adapters_to_start_with(settings: Settings, model: ModelFiles) -> dict[str, str] | None:
    """None where adapters are off."""
    sources = start_up_adapters(settings, model.source)
    if settings.enable_lora is False:
        if sources:
            log.warning("option.enable_lora=false, so the %d in adapters/ are not served.", len(sources))
        return None
    wanted = settings.adapter_store or settings.adapter_registry or settings.adapter_sources
    return sources if settings.enable_lora or sources or wanted or settings.adapter_features else None


def _judge(report: Report, limits: Limits) -> None:
    for name, preparation in report.preparations.items():
        for warning in preparation.warnings:
            log.warning("Adapter %s: %s", shown(name), warning)
        try:
            limits.check(preparation.prepared)
        except AdapterRefused as refusal:
            raise AdapterRefused(f"Adapter {shown(name)}: {refusal}") from None


def _weights(brief: Brief, prefetched: str | None) -> Weights:
    model = brief.model
    if model.chunks:
        return Weights(location=model.chunks.location, prefetched=prefetched)
    if model.streamed_from:
        return Weights(location=model.streamed_from.location, files=model.safetensors)
    return Weights(location=os.fspath(brief.staged))
