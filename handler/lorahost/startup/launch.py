"""The order of start-up, up to a loaded engine. What can be refused without the engine is refused first."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lorahost.adapters.gpu_memory import Gpus
from lorahost.adapters.limits import AdapterLimits
from lorahost.adapters.registry.reader import Registry
from lorahost.checkpoint.pooling.base_pooler import read_base_pooler
from lorahost.checkpoint.verify import check_folder
from lorahost.engine.nodes.connection import Start
from lorahost.engine.nodes.description import describe_node
from lorahost.engine.nodes.link import NodeLink
from lorahost.engine.process_setup import import_engine, set_up_process
from lorahost.engine.worker_env import WorkerEnv
from lorahost.errors import SettingsError, about_adapter, safe_repr
from lorahost.preparer.process import PreparerConfig, StartupResult
from lorahost.processes.lifetime import make_children_die_with_parent
from lorahost.settings import Settings
from lorahost.settings.topology import Topology
from lorahost.startup.adapter_limits import adapter_limits, adapters_to_start_with
from lorahost.startup.compile_cache.replica import CompileCache
from lorahost.startup.phases import PhaseTimer
from lorahost.startup.prefetch_process import prefetching
from lorahost.startup.preparer_client import PreparerClient
from lorahost.startup.weights_location import publish_weights
from lorahost.startup.working_folder import working_folder

if TYPE_CHECKING:
    from lorahost.engine.frontend.client import VllmEngine
from lorahost.tenants.directory import read_tenants

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LaunchedEngine:
    """A loaded engine and the preparer beside it, before there is an event loop. `open_service` goes on."""

    config: PreparerConfig
    env: WorkerEnv
    startup_result: StartupResult
    # None where adapters are off.
    limits: AdapterLimits | None
    engine: "VllmEngine"
    preparer: PreparerClient
    compile_cache: CompileCache
    phases: PhaseTimer


@contextmanager
def launch(
    settings: Settings, *, forking: bool = True, across_nodes: bool = False
) -> Iterator[LaunchedEngine]:
    """Starts the child processes and loads the model. They end with the block.

    With `forking` they are forked, and so import nothing again. That needs a process with no threads yet.
    With `across_nodes` the settings may make this the first of several nodes.
    """
    phases, topology, deadline = PhaseTimer(), Topology.of(settings), nodes_deadline(settings)
    if topology.nodes > 1 and not across_nodes:
        raise SettingsError("Only `lorahost serve` runs a model on several nodes. Remove option.nnodes.")
    phases.begin("checks")
    with ExitStack() as running:
        work = running.enter_context(working_folder(settings.cache_dir))
        env = set_up_process(settings, work, forking=forking)
        model = check_folder(settings)
        config = PreparerConfig(settings, model, work, adapters_to_start_with(settings, model))
        if settings.adapter_registry:
            Registry.open(settings.adapter_registry).refresh()
        if settings.tenants_location:
            read_tenants(settings.tenants_location)

        phases.begin("imports")
        compile_cache = CompileCache(config)
        running.callback(compile_cache.close)
        if forking:
            make_children_die_with_parent()
        preparer = PreparerClient(config, fork=forking)
        running.callback(preparer.close)
        link = running.enter_context(NodeLink(topology, env.recorded_failure))
        with prefetching(model, topology) if forking else nullcontext() as prefetched:
            import_engine()
            from lorahost.engine.devices import visible_gpus
            from lorahost.engine.frontend.client import VllmEngine
            from lorahost.engine.placement import derived_values
            from lorahost.engine.vllm_config import serving_config, slot_plan

            phases.begin("files")
            result = preparer.startup_result()
            limits = _judge_start_up_adapters(config, result, visible_gpus())
            pooler = read_base_pooler(model, config.staged)
            if settings.compile_cache:
                phases.begin("compile_cache")
                compile_cache.finish_restoring()
            phases.begin("config")
            slots = slot_plan(settings, limits) if limits else None
            vllm_config = serving_config(settings, model, config.staged, env, slots)
            if topology.nodes > 1:
                phases.begin("nodes")
                start = Start(slots=slots, derived=derived_values(vllm_config))
                link.gather(describe_node(settings, model), start, deadline)
            ranks = vllm_config.parallel_config.local_world_size
            running.enter_context(publish_weights(model, config.staged, env, prefetched, ranks))
            phases.begin("engine")
            engine = VllmEngine(vllm_config, env, settings, link, model.task, pooler)
            running.callback(engine.close)
        phases.begin("service")
        yield LaunchedEngine(config, env, result, limits, engine, preparer, compile_cache, phases)


def nodes_deadline(settings: Settings) -> float:
    """The `time.monotonic` at which a missing node is named, just before start-up as a whole times out."""
    return time.monotonic() + min(settings.model_loading_timeout, 2**30) - 1


def _judge_start_up_adapters(
    config: PreparerConfig, result: StartupResult, gpus: Gpus | None
) -> AdapterLimits | None:
    """Returns the server's limits, or raises the refusal of a start-up adapter."""
    if result.layout is None:
        return None
    limits = adapter_limits(config.settings, config.model, result.layout, result.preparations.values(), gpus)
    for name, preparation in result.preparations.items():
        label = f"Adapter {safe_repr(name)}"
        for warning in preparation.warnings:
            log.warning("%s: %s", label, warning)
        with about_adapter(label):
            limits.check(preparation.prepared)
    return limits
