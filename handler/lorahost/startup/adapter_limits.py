"""Which adapters a server starts with, and the limits that it judges all adapters by.

`lorahost serve` and `lorahost check` both get their limits here, so that they give one verdict.
"""

import logging
from collections.abc import Iterable

from lorahost.adapters.gpu_memory import GpuMemory, Gpus
from lorahost.adapters.limits import AdapterLimits, unsupported_by_settings
from lorahost.adapters.prepared import Preparation
from lorahost.adapters.reservation import ranks_needed, reserve
from lorahost.adapters.sources.discovery import start_up_adapters
from lorahost.checkpoint.layout import Layout
from lorahost.checkpoint.model_files import ModelFiles
from lorahost.checkpoint.verify import serving_dtype
from lorahost.errors import SettingsError
from lorahost.settings import Settings
from lorahost.settings.vllm_option_classes import refuse_harmful_options

log = logging.getLogger(__name__)


def adapters_to_start_with(settings: Settings, model: ModelFiles) -> dict[str, str] | None:
    """The source of each start-up adapter, by name. None where adapters are off.

    It also refuses vLLM's harmful options, most of which do harm only where adapters are on.
    """
    sources = _sources_if_on(settings, model)
    if model.task.pools and settings.takes_images:
        raise SettingsError(
            f"{model.task} takes text only. Remove option.images and option.language_model_only."
        )
    refuse_harmful_options(settings.model_copy(update={"task": model.task}), has_adapters=sources is not None)
    return sources


def _sources_if_on(settings: Settings, model: ModelFiles) -> dict[str, str] | None:
    sources = start_up_adapters(settings, model.source)
    if settings.enable_lora is False:
        if sources:
            log.warning("option.enable_lora=false, so the %d in adapters/ are not served.", len(sources))
        return None
    wanted = settings.adapter_store or settings.adapter_registry or settings.adapter_sources
    return sources if settings.enable_lora or sources or wanted or settings.adapter_features else None


def adapter_limits(
    settings: Settings, model: ModelFiles, layout: Layout, at_start: Iterable[Preparation], gpus: Gpus | None
) -> AdapterLimits:
    """The limits as far as they are known without an engine. A running one may narrow them."""
    adapters, dtype = [preparation.prepared for preparation in at_start], serving_dtype(settings, model)
    reserved = reserve(settings, layout, adapters)
    if gpus and dtype == "float32":
        fix = "Shard the model with --dtype bfloat16" if model.manifest else "Set option.dtype=bfloat16"
        raise SettingsError(f"vLLM's GPU kernels for adapters do not take float32. {fix}, or float16.")
    if gpus:
        needed = ranks_needed((adapter.header() for adapter in adapters), layout)
        reserved = GpuMemory(settings, model, layout, gpus).fit(reserved, needed)
    return AdapterLimits(
        layout,
        reserved,
        dtype,
        settings.trust_adapter_code,
        unsupported_by_settings(settings, layout),
        model.task,
    )
