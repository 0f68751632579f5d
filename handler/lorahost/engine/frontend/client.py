"""`interface.Engine` on vLLM: starts the engine, and sends messages to its workers."""

import asyncio
import gc
import itertools
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import cast

import psutil
from vllm.config import VllmConfig
from vllm.envs import enable_envs_cache
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import MPClient
from vllm.v1.metrics.loggers import PrometheusStatLogger

from lorahost import __version__
from lorahost.adapters.prepared import PreparedAdapter
from lorahost.checkpoint.layout import Layout
from lorahost.checkpoint.pooling.pooler import Pooler
from lorahost.engine import messages, patch_table
from lorahost.engine.frontend.adapter_tokenizer import adapter_frontend
from lorahost.engine.frontend.direct_outputs import DirectOutputs, decode_arrays_directly
from lorahost.engine.frontend.fair_rendering import render_in_turns
from lorahost.engine.frontend.first_request import answer_first_request
from lorahost.engine.frontend.frontend_collector import FrontendCollector
from lorahost.engine.frontend.grammar_pool import GrammarPool
from lorahost.engine.frontend.output_queue import yield_between_steps
from lorahost.engine.frontend.packed_logprobs import pack_logprobs
from lorahost.engine.frontend.request_submitter import Caller
from lorahost.engine.frontend.sequence_feeder import SequenceFeeder
from lorahost.engine.frontend.session import VllmSession
from lorahost.engine.frontend.short_prompts import tokenize_short_prompts_in_loop
from lorahost.engine.frontend.template_sandbox import TemplateSandbox
from lorahost.engine.frontend.text_frontend import TextFrontend, base_frontend
from lorahost.engine.frontend.workers import Workers
from lorahost.engine.interface import AdapterCounts, BatchLimits, HostAdapterHandle, SequenceGate
from lorahost.engine.nodes.connection import Ready
from lorahost.engine.nodes.link import NodeLink
from lorahost.engine.worker_env import WorkerEnv
from lorahost.errors import EngineError, LorahostError
from lorahost.settings import Settings
from lorahost.settings.environment import variable
from lorahost.tasks import Task

# vLLM numbers the dummy adapters of its warm-up from 1.
_FIRST_LORA_ID = 1_000_000
# With Python's own, the objects of a few calls in progress set off a collection that finds nothing. The
# oldest generation's turn still comes as often.
_GC_THRESHOLDS = (5000, 2, 4)
_UNCALLED = "vLLM does not call that layer, and at most reads its weight"
_UNCALLED_FOR_IMAGES = "start-up did not see vLLM call that layer for an image"
_NOT_LOADED = "vLLM does not load that layer"
_WITHOUT_IT = "train without it, or merge the adapter into the model"


class VllmEngine:
    """The server's handle on vLLM's engine core and its workers."""

    def __init__(
        self,
        config: VllmConfig,
        env: WorkerEnv,
        settings: Settings,
        link: NodeLink,
        task: Task,
        pooler: Pooler | None,
    ) -> None:
        """Blocks until the workers have loaded the model. They end when the calling thread does."""
        patch_table.check_server_patches()
        self._env, self._settings, self._link = env, settings, link
        self.task, self._pooler = task, pooler
        self._lora_ids = itertools.count(_FIRST_LORA_ID)
        self._sandbox = TemplateSandbox()
        self._grammars = GrammarPool(config, fork=variable("VLLM_WORKER_MULTIPROC_METHOD") == "fork")
        # By LoRA id, for the loaded adapters that have files of their own.
        self._own_frontends: dict[int, TextFrontend] = {}
        link.watch()
        try:
            self._llm = AsyncLLM.from_vllm_config(config, usage_context=UsageContext.OPENAI_API_SERVER)
        except (RuntimeError, OSError, ValueError) as error:
            raise EngineError(f"The engine did not start: {env.recorded_failure() or error}") from None
        self._workers = Workers(self._llm)
        # Whatever the engine has recorded so far, it has survived.
        env.failure_file.unlink(missing_ok=True)
        for logger in self._llm.logger_manager.stat_loggers if self._llm.logger_manager else ():
            if isinstance(logger, PrometheusStatLogger):
                patch_table.LORA_INFO_GAUGE.apply_to(logger, None)
        self.max_model_len = config.model_config.max_model_len
        batch, copies = config.scheduler_config, config.parallel_config.data_parallel_size
        # Each stage of a pipeline works on a step of its own.
        steps = copies * config.parallel_config.pipeline_parallel_size
        self.batch_limits = BatchLimits(
            copies * (batch.max_num_active_seqs or batch.max_num_seqs),
            steps * (batch.max_num_scheduled_tokens or batch.max_num_batched_tokens),
        )
        self.dtype = str(config.model_config.dtype).removeprefix("torch.")

    async def open(self) -> None:
        """Starts reading the engine's outputs, and tries it. Call it once, in the loop that will use it."""
        yield_between_steps(self._llm.engine_core)
        self._feeder = SequenceFeeder(self._llm)
        self._direct_outputs = DirectOutputs(self._llm.output_processor)
        decode_arrays_directly(cast(MPClient, self._llm.engine_core).decoder)
        pack_logprobs()
        self._llm._run_output_handler()
        await self._llm.get_supported_tasks()
        if set(await self._workers.ask(messages.GetVersion())) != {__version__}:
            raise EngineError("A vLLM worker runs without lorahost's plugin. Install lorahost with pip.")
        self._base_frontend = base_frontend(self._llm, self._settings, self._grammars, self._pooler)
        try:
            await answer_first_request(self._base_frontend, with_image=self._settings.images)
        except LorahostError as error:
            raise EngineError(
                f"The model loaded, but cannot answer on this device in {self.dtype}: {self.failure or error}"
            ) from None
        render_in_turns(self._llm)
        tokenize_short_prompts_in_loop(self._llm.renderer)
        patch_table.EOS_TOKEN.apply_to(self._llm.renderer, cache(self._llm.renderer.get_eos_token_id))
        # As vLLM does in its own processes. It would read a variable again for every token.
        enable_envs_cache()
        gc.set_threshold(*_GC_THRESHOLDS)
        self._collector = FrontendCollector()
        self._link.send(Ready())

    def close(self) -> None:
        self._grammars.close()
        # vLLM kills the workers one by one, and fails on one that has ended meanwhile. The workers that
        # it then leaves have had SIGTERM, and end with this process at the latest.
        with suppress(psutil.NoSuchProcess):
            self._llm.shutdown(timeout=2)

    @property
    def max_input_tokens(self) -> int:
        return self._base_frontend.max_input_tokens

    @property
    def failure(self) -> str | None:
        return (self._env.recorded_failure() or "its process ended") if self._llm.errored else None

    @property
    def queued_sequences(self) -> int:
        return self._feeder.queued

    def session(
        self, name: str, adapter: HostAdapterHandle | None, tenant: str, gate: SequenceGate
    ) -> VllmSession:
        own = self._own_frontends.get(adapter.lora_id) if adapter else None
        return VllmSession(
            name,
            own or self._base_frontend,
            adapter,
            Caller(self._feeder, self._direct_outputs, tenant, gate),
        )

    async def describe_layers(self, layout: Layout) -> tuple[dict[str, str], Counter[str]]:
        """What adapters cannot change and why, and the bytes of each kind of slot on the fullest rank."""
        reports = await self._workers.ask(messages.DescribeLayers())
        # With images off, tensors outside the language model are dropped with a warning.
        needed = [
            name for name, spec in layout.modules.items() if spec.is_text or self._settings.takes_images
        ]
        uncalled = {name for report in reports for name in report.uncalled}
        adapted = {name for report in reports for name in report.adapted}
        unsupported = {name: _NOT_LOADED for name in needed if name not in adapted}
        for name in uncalled & unsupported.keys():
            unsupported[name] = _UNCALLED if layout.modules[name].is_text else _UNCALLED_FOR_IMAGES
        reserved: Counter[str] = Counter()
        for report in reports:
            reserved |= Counter(report.reserved_bytes)
            unsupported |= report.refused
        return {key: f"{why}; {_WITHOUT_IT}" for key, why in unsupported.items()}, reserved

    async def load(self, prepared: PreparedAdapter) -> HostAdapterHandle:
        adapter, is_loaded = HostAdapterHandle(next(self._lora_ids), prepared), False
        try:
            await self._workers.read(adapter)
            if prepared.files:
                self._own_frontends[adapter.lora_id] = await asyncio.to_thread(
                    adapter_frontend, self._base_frontend, prepared, self._sandbox, self._env.work
                )
            is_loaded = True
        finally:
            if not is_loaded and not self.failure:
                await self.unload(adapter)
        return adapter

    async def unload(self, adapter: HostAdapterHandle) -> None:
        if adapter.lora_id in self._own_frontends:
            self._collector.release(self._own_frontends.pop(adapter.lora_id))
        await self._workers.ask(messages.UnloadAdapter(adapter.lora_id))

    async def pin(
        self, slots: Sequence[HostAdapterHandle], vocabulary_slots: Sequence[HostAdapterHandle]
    ) -> None:
        ids = (frozenset(adapter.lora_id for adapter in pinned) for pinned in (slots, vocabulary_slots))
        await self._workers.ask(messages.PinAdapters(*ids))

    async def count(self) -> AdapterCounts:
        return await self._workers.count()
