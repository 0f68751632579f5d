"""`lorahost check`: the server's verdicts, without its engine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from lorahost.adapters.gpu_memory import GpuMemory
from lorahost.adapters.limits import AdapterLimits
from lorahost.adapters.prepared import Preparation, PreparedAdapter
from lorahost.checkpoint.model_config import normalize_config, quantisation_method
from lorahost.checkpoint.model_files import ModelFiles
from lorahost.checkpoint.model_task import CLASSIFIER_SUFFIX, architecture_of
from lorahost.checkpoint.pooling.base_pooler import read_base_pooler
from lorahost.checkpoint.pooling.describe import describe_pooler
from lorahost.checkpoint.verify import check_folder, serving_dtype
from lorahost.commands.adapter_judge import AdapterJudge, Verdict, rows_of
from lorahost.commands.check_instance import Instance, memory_rows, what_will_not_fit
from lorahost.engine.process_setup import set_user_variables
from lorahost.errors import AdapterRefused, SettingsError, StorageError
from lorahost.preparer.convert.base_checkpoint import BaseCheckpoint, open_base
from lorahost.preparer.identify_base import identify_base
from lorahost.preparer.prepare import prepare_adapter
from lorahost.processes.imports import gc_paused, hide_broken_packages
from lorahost.settings import Settings
from lorahost.startup.adapter_limits import adapter_limits, adapters_to_start_with
from lorahost.startup.working_folder import working_folder
from lorahost.tenants.directory import read_tenants


def check(
    settings: Settings,
    adapters: Sequence[str],
    *,
    deep: bool,
    checked: Callable[[int, int], None],
    instance: Instance | None = None,
    all_adapters: bool = False,
) -> Iterator[Verdict]:
    """Judges the model, its start-up adapters, `adapters` as if registered while it serves, then the rest."""
    if all_adapters and not (settings.adapter_registry or settings.adapter_store):
        raise SettingsError("--all-adapters needs option.adapter_registry or option.adapter_store. Set one.")
    set_user_variables(settings)
    hide_broken_packages()
    tenants = _describe_tenants(settings)
    model = check_folder(settings, deep=deep, checked=checked)
    at_start = adapters_to_start_with(settings, model)
    of_model = Verdict(model.source.label, _describe(settings, model, deep=deep) + tenants)
    of_model.rows[1:1] = _describe_task(settings, model)
    if at_start is None and adapters and settings.enable_lora is not False:
        of_model.rows.append(("Warning", "Adapters are off. Set option.enable_lora=true to register any."))
    if adapters and settings.enable_lora is False:
        yield of_model
        yield from (Verdict(src, refusal="option.enable_lora=false. Remove that line.") for src in adapters)
        return
    gpus = instance.gpus if instance else None
    if not (at_start or adapters or all_adapters or gpus):
        yield of_model
    else:
        with working_folder(settings.cache_dir) as work:
            model.stage(work / "model")
            with gc_paused():
                base = open_base(settings, model, work / "model")
            limits, prepared = None, _prepare_all(settings, base, work, at_start or {})
            if at_start is not None or adapters:
                limits = adapter_limits(
                    settings, model, base.layout, (one for _, one in prepared if one), gpus
                )
            yield of_model
            if limits:
                with _adapter_check(limits) as check_adapter:
                    yield from _judge_prepared(prepared, check_adapter)
                    judge = AdapterJudge(base, work, settings.max_adapter_size, check_adapter)
                    yield from (judge.at_source(src, src) for src in adapters)
                    if all_adapters and settings.adapter_registry:
                        identity = identify_base(model, base.folder, base.layout)
                        yield from judge.in_registry(settings.adapter_registry, identity)
                    if all_adapters and settings.adapter_store:
                        yield from judge.in_store(settings.adapter_store)
        if instance and gpus:
            memory = GpuMemory(settings, model, base.layout, gpus)
            reserved = limits.reserved if limits else None
            yield Verdict(instance.name, memory_rows(memory, reserved), what_will_not_fit(memory, reserved))
    if instance and not gpus:
        yield Verdict(instance.name, [("Warning", "It has no GPU, and only a GPU's memory is estimated.")])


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


def _describe_task(settings: Settings, model: ModelFiles) -> list[tuple[str, str]]:
    rows = [("Task", model.task.value)]
    if not model.task.pools:
        return rows
    with working_folder(settings.cache_dir) as work, gc_paused():
        # Only a head is read from the weights, which may have to be downloaded.
        has_head = architecture_of(model.config).endswith(CLASSIFIER_SUFFIX)
        (model if has_head else replace(model, weight_files=[])).stage(work / "model")
        pooler = read_base_pooler(model, work / "model")
    if pooler is None:
        return [*rows, ("Labels", "none: the base has no head, so each request must name an adapter")]
    return rows + describe_pooler(pooler.config)


def _describe_tenants(settings: Settings) -> list[tuple[str, str]]:
    if settings.tenants_location is None:
        return []
    by_key_hash = read_tenants(settings.tenants_location)
    names = {tenant.name for tenant in by_key_hash.values()}
    return [("Tenants", f"{len(names):,} (keys: {len(by_key_hash):,})")]


def _prepare_all(
    settings: Settings, base: BaseCheckpoint, work: Path, sources: dict[str, str]
) -> list[tuple[Verdict, Preparation | None]]:
    """Prepares the start-up adapters before any is judged, as the server's limits follow from them."""
    outcomes: list[tuple[Verdict, Preparation | None]] = []
    for name, src in sources.items():
        try:
            found = prepare_adapter(src, base, work, max_size=settings.max_adapter_size)
            outcomes.append((Verdict(name, [*rows_of(found), ("Version", found.prepared.digest)]), found))
        except (AdapterRefused, StorageError) as refusal:
            outcomes.append((Verdict(name, refusal=str(refusal)), None))
    return outcomes


def _judge_prepared(
    outcomes: list[tuple[Verdict, Preparation | None]], check_adapter: Callable[[PreparedAdapter], None]
) -> Iterator[Verdict]:
    for verdict, preparation in outcomes:
        try:
            if preparation:
                check_adapter(preparation.prepared)
        except AdapterRefused as refusal:
            verdict.refusal = str(refusal)
        yield verdict


@contextmanager
def _adapter_check(limits: AdapterLimits) -> Iterator[Callable[[PreparedAdapter], None]]:
    with gc_paused():
        # Deferred, because it needs the `cpu` or `gpu` extra, and checking a model alone does not.
        from lorahost.engine.frontend.template_sandbox import TemplateSandbox

    def check_adapter(prepared: PreparedAdapter) -> None:
        limits.check(prepared)
        sandbox.checked_template(prepared)

    with closing(TemplateSandbox()) as sandbox:
        yield check_adapter
