"""The last step of start-up, inside the event loop: from a loaded engine to a service that takes requests."""

import asyncio
import logging
import shutil
from dataclasses import replace

from lorahost.adapters.limits import AdapterLimits
from lorahost.adapters.prepared import CODE_FILE
from lorahost.adapters.reservation import describe_slots
from lorahost.errors import EngineError, LorahostError, SettingsError
from lorahost.preparer.process import PreparerConfig
from lorahost.service.adapter_service import AdapterService, StartupAdapter
from lorahost.service.admission.admission import Admission
from lorahost.service.formatters import Formatters, load_formatters
from lorahost.service.metrics import Metrics
from lorahost.service.service import Service
from lorahost.settings import Settings
from lorahost.startup.launch import LaunchedEngine
from lorahost.storage.interfaces import disk_errors
from lorahost.tenants.directory import TenantDirectory
from lorahost.usage.log import UsageLog

log = logging.getLogger(__name__)


async def open_service(launched: LaunchedEngine) -> Service:
    """Ends at once if the engine dies meanwhile, when vLLM would leave a call to it waiting for ever."""
    opening = asyncio.create_task(_open(launched))
    while not opening.done():
        failure = launched.engine.failure
        # A request that the death has failed gets this long to say so itself.
        await asyncio.wait([opening], timeout=0.25)
        if failure and opening.cancel():
            raise EngineError(f"The engine stopped while starting: {failure}")
    # vLLM closes its sockets when the engine dies, and a call on its way then fails with their error.
    error, failure = opening.exception(), launched.engine.failure
    if error and failure and not isinstance(error, LorahostError):
        raise EngineError(f"The engine stopped while starting: {failure}")
    return opening.result()


async def _open(launched: LaunchedEngine) -> Service:
    config, phases, metrics = launched.config, launched.phases, Metrics()
    settings, engine = config.settings, launched.engine
    tenants, usage_log = await _open_tenants(settings, metrics), await _open_usage_log(settings, metrics)
    await engine.open()
    admission = Admission(settings, engine)
    metrics.in_flight.set_function(lambda: len(admission.inference_calls.tickets))
    formatters = await _base_formatters(config)
    adapters = (
        await _open_adapters(launched, launched.limits, admission, metrics) if launched.limits else None
    )
    await asyncio.to_thread(shutil.rmtree, config.scratch, ignore_errors=True)
    launched.compile_cache.save_if_new()
    phases.end()
    if launched.env.timing_file.exists():
        phases.seconds["weights_within_engine"] = round(float(launched.env.timing_file.read_text()), 2)
    log.info("Started in %.1f s.", phases.total, extra={"fields": phases.seconds})
    return Service(settings, engine, admission, adapters, formatters, metrics, tenants, usage_log)


async def _open_tenants(settings: Settings, metrics: Metrics) -> TenantDirectory | None:
    if not settings.tenants_location:
        return None
    tenants = TenantDirectory(settings.tenants_location, settings.adapter_refresh_interval)
    await tenants.open()
    metrics.tenants_failing.set_function(lambda: tenants.failing)
    return tenants


async def _open_usage_log(settings: Settings, metrics: Metrics) -> UsageLog | None:
    if not settings.usage_log:
        return None
    usage_log = UsageLog(settings.usage_log)
    await usage_log.open()
    metrics.usage_lines.labels("spooled").set_function(lambda: usage_log.spooled)
    metrics.usage_lines.labels("dropped").set_function(lambda: usage_log.dropped)
    return usage_log


async def _base_formatters(config: PreparerConfig) -> Formatters:
    """Loads the model.py in the server's own folder, or with trust_remote_code the model's."""
    settings, formatters = config.settings, Formatters()
    for folder in (config.staged, settings.folder):
        if (folder / CODE_FILE).is_file() and (folder == settings.folder or settings.trust_remote_code):
            with disk_errors(CODE_FILE):
                formatters = await load_formatters((folder / CODE_FILE).read_bytes(), SettingsError)
    return formatters


async def _open_adapters(
    launched: LaunchedEngine, limits: AdapterLimits, admission: Admission, metrics: Metrics
) -> AdapterService:
    engine, config = launched.engine, launched.config
    unsupported, reserved_bytes = await engine.describe_layers(limits.layout)
    for kind, size in reserved_bytes.most_common():
        log.info(
            "Slots take %.2f MiB on each device for %s.", size / 2**20, describe_slots(kind, limits.reserved)
        )
    # Only the engine knows which layers it can adapt, and whether its device has bfloat16.
    limits = replace(limits, dtype=engine.dtype, unsupported=unsupported | limits.unsupported)
    result, sources = launched.startup_result, config.adapters or {}
    adapters = AdapterService(
        engine,
        admission,
        config.settings,
        limits,
        result.base,
        launched.preparer.prepare,
        config.work,
        metrics,
    )
    await adapters.open(
        {name: StartupAdapter(src, result.preparations[name]) for name, src in sources.items()}
    )
    return adapters
