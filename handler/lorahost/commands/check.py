"""`lorahost check`: the server's verdicts, without its engine."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from lorahost.adapters.gpu_memory import GpuMemory, Gpus
from lorahost.adapters.limits import AdapterLimits
from lorahost.adapters.prepared import Preparation
from lorahost.checkpoint.model_config import normalize_config, quantisation_method
from lorahost.checkpoint.model_files import ModelFiles
from lorahost.checkpoint.verify import check_folder, serving_dtype
from lorahost.commands.check_instance import Instance, memory_rows, what_will_not_fit
from lorahost.engine.process_setup import set_user_variables
from lorahost.errors import AdapterRefused, StorageError
from lorahost.preparer.convert.base_checkpoint import BaseCheckpoint, open_base
from lorahost.preparer.prepare import prepare_adapter
from lorahost.processes.imports import gc_paused, hide_broken_packages
from lorahost.settings import Settings
from lorahost.startup.adapter_limits import adapter_limits, adapters_to_start_with
from lorahost.startup.working_folder import working_folder
from lorahost.tenants.directory import read_tenants


@dataclass
class Verdict:
    """The finding on one model or adapter: rows to print, and the reason if it is refused."""

    subject: str
    rows: list[tuple[str, str]] = field(default_factory=list)
    refusal: str | None = None


def check(
    settings: Settings,
    adapters: Sequence[str],
    *,
    deep: bool,
    checked: Callable[[int, int], None],
    instance: Instance | None = None,
) -> list[Verdict]:
    """Judges the model, then its start-up adapters, then `adapters` as if registered while it serves."""
    set_user_variables(settings)
    hide_broken_packages()
    tenants = _describe_tenants(settings)
    model = check_folder(settings, deep=deep, checked=checked)
    at_start = adapters_to_start_with(settings, model)
    verdicts = [Verdict(model.source.label, _describe(settings, model, deep=deep) + tenants)]
    if adapters and settings.enable_lora is False:
        return verdicts + [
            Verdict(src, refusal="option.enable_lora=false. Remove that line.") for src in adapters
        ]
    if at_start is None and adapters:
        verdicts[0].rows.append(("Warning", "Adapters are off. Set option.enable_lora=true to register any."))
    gpus = instance.gpus if instance else None
    if at_start or adapters or gpus:
        with working_folder(settings.cache_dir) as work:
            model.stage(work / "model")
            with gc_paused():
                base = open_base(settings, model, work / "model")
            limits = None
            if at_start is not None or adapters:
                limits, judged = _check_adapters(settings, model, base, work, at_start or {}, adapters, gpus)
                verdicts += judged
        if instance and gpus:
            memory = GpuMemory(settings, model, base.layout, gpus)
            reserved = limits.reserved if limits else None
            rows, refusal = memory_rows(memory, reserved), what_will_not_fit(memory, reserved)
            verdicts.append(Verdict(instance.name, rows, refusal))
    if instance and not gpus:
        warning = ("Warning", "It has no GPU, and only a GPU's memory is estimated.")
        verdicts.append(Verdict(instance.name, [warning]))
    return verdicts


def _describe(settings: Settings, model: ModelFiles, *, deep: bool) -> list[tuple[str, str]]:
    weights = f"{model.weight_bytes / 2**20:,.0f} MiB, not sharded"
    if manifest := model.manifest:
        weights = (
            f"{manifest.size / 2**20:,.0f} MiB in {len(manifest.all_chunks())} chunks, for tensor degree "
            f"{manifest.tensor_parallel} and pipeline degree {manifest.pipeline_parallel}; "
            f"{'checksums' if deep else 'sizes'} are right"
        )
    rows = [("Model", normalize_config(model.config)["architectures"][0]), ("Weights", weights)]
    rows.append(
        ("Type", ", ".join(filter(None, (serving_dtype(settings, model), quantisation_method(model.config)))))
    )
    if manifest and not manifest.portable:
        rows.append(("Warning", f"The chunks serve only on a {manifest.made_on} device."))
    return rows


def _describe_tenants(settings: Settings) -> list[tuple[str, str]]:
    if settings.tenants_location is None:
        return []
    by_key_hash = read_tenants(settings.tenants_location)
    names = {tenant.name for tenant in by_key_hash.values()}
    return [("Tenants", f"{len(names):,} (keys: {len(by_key_hash):,})")]


def _check_adapters(
    settings: Settings,
    model: ModelFiles,
    base: BaseCheckpoint,
    work: Path,
    at_start: dict[str, str],
    later: Sequence[str],
    gpus: Gpus | None,
) -> tuple[AdapterLimits, list[Verdict]]:
    with gc_paused():
        # Deferred, because it needs the `cpu` or `gpu` extra, and checking a model alone does not.
        from lorahost.engine.frontend.template_sandbox import TemplateSandbox
    outcomes: list[tuple[Verdict, Preparation | None]] = []
    for subject, src in [*at_start.items(), *((src, src) for src in later)]:
        try:
            found = prepare_adapter(src, base, work, max_size=settings.max_adapter_size)
            outcomes.append(
                (Verdict(subject, found.findings + [("Warning", text) for text in found.warnings]), found)
            )
        except (AdapterRefused, StorageError) as refusal:
            outcomes.append((Verdict(subject, refusal=str(refusal)), None))
    limits = adapter_limits(
        settings, model, base.layout, (found for _, found in outcomes[: len(at_start)] if found), gpus
    )
    with closing(TemplateSandbox()) as sandbox:
        for verdict, preparation in outcomes:
            if preparation:
                verdict.rows.append(("Version", preparation.prepared.digest))
                try:
                    limits.check(preparation.prepared)
                    sandbox.checked_template(preparation.prepared)
                except AdapterRefused as refusal:
                    verdict.refusal = str(refusal)
    return limits, [verdict for verdict, _ in outcomes]
