"""The life of a node other than the first: it loads its own ranks, and serves no API."""

import logging
import signal
from contextlib import ExitStack
from typing import TYPE_CHECKING

from lorahost.checkpoint.verify import check_folder
from lorahost.engine.nodes.connection import Drain
from lorahost.engine.nodes.description import describe_node, require_alike
from lorahost.engine.nodes.link import NodeLink
from lorahost.engine.process_setup import import_engine, set_up_process
from lorahost.errors import EngineError
from lorahost.preparer.process import PreparerConfig
from lorahost.processes.lifetime import make_children_die_with_parent
from lorahost.settings import Settings
from lorahost.settings.topology import Topology
from lorahost.settings.vllm_option_classes import refuse_harmful_options
from lorahost.startup.compile_cache.replica import CompileCache
from lorahost.startup.launch import nodes_deadline
from lorahost.startup.phases import PhaseTimer
from lorahost.startup.prefetch_process import prefetching
from lorahost.startup.preparer_client import PreparerClient
from lorahost.startup.weights_location import publish_weights
from lorahost.startup.working_folder import working_folder

if TYPE_CHECKING:
    from lorahost.engine.headless import HeadlessWorkers

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


def run_headless_node(settings: Settings) -> None:
    """Returns when node 0 has stopped in order. Call it in the main thread, before there is any other."""
    phases, topology = PhaseTimer(), Topology.of(settings)
    deadline = nodes_deadline(settings)
    phases.begin("checks")
    with ExitStack() as running:
        work = running.enter_context(working_folder(settings.cache_dir))
        env = set_up_process(settings, work)
        model = check_folder(settings)
        refuse_harmful_options(settings, has_adapters=False)
        # Node 0 prepares the adapters, so the preparer only stages the model's small files here.
        config = PreparerConfig(settings, model, work, adapters=None)

        phases.begin("imports")
        compile_cache = CompileCache(config)
        running.callback(compile_cache.close)
        make_children_die_with_parent()
        preparer = PreparerClient(config, fork=True)
        running.callback(preparer.close)
        link = running.enter_context(NodeLink(topology, env.recorded_failure))
        with prefetching(model, topology) as prefetched:
            import_engine()
            from lorahost.engine.headless import HeadlessWorkers
            from lorahost.engine.placement import derived_values
            from lorahost.engine.vllm_config import serving_config

            phases.begin("files")
            preparer.startup_result()
            compile_cache.finish_restoring()
            phases.begin("nodes")
            start = link.join(describe_node(settings, model), deadline)
            phases.begin("config")
            vllm_config = serving_config(settings, model, config.staged, env, start.slots)
            require_alike(start.derived, derived_values(vllm_config), topology.node)
            ranks = vllm_config.parallel_config.local_world_size
            running.enter_context(publish_weights(model, config.staged, env, prefetched, ranks))
            phases.begin("engine")
            link.watch()
            workers = HeadlessWorkers(vllm_config, env)
            running.callback(workers.close)
        _serve(workers, link, compile_cache, phases)
        if link.was_stopped:
            log.info("Stopping, as node 0 has.")
            return
        link.note_failure(cause := env.recorded_failure() or "The process of a worker ended.")
        raise EngineError(f"The engine stopped: {cause}")


def _serve(workers: "HeadlessWorkers", link: NodeLink, cache: CompileCache, phases: PhaseTimer) -> None:
    """Returns when a worker ends, which the link brings about once another node has gone."""
    while not link.is_ready.is_set():
        if workers.have_ended(_POLL_SECONDS):
            return
    signal.setitimer(signal.ITIMER_REAL, 0)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: link.send(Drain()))
    cache.save_if_new()
    phases.end()
    log.info("Node %d started in %.1f s.", link.topology.node, phases.total, extra={"fields": phases.seconds})
    workers.have_ended(None)
