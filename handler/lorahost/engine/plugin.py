"""vLLM's general plugin: our loaders, and the few patches for which vLLM has no plugin point.

tests/engine/test_patches.py fails when vLLM moves any of them.
"""

import logging
import os
from collections.abc import Callable
from functools import wraps
from typing import Any

from lorahost.engine.worker_env import WorkerEnv, current_worker_env
from lorahost.logs import configure_logging
from lorahost.processes.lifetime import die_with_parent

SHARDS_FORMAT = "lorahost_shards"
FILES_FORMAT = "lorahost_files"

_registered = False


def is_registered() -> bool:
    return _registered


def register() -> None:
    global _registered
    env = current_worker_env()
    if env is None or _registered:
        return
    from vllm.model_executor.model_loader import register_model_loader

    from lorahost.engine.worker.weight_loaders import FilesLoader, ShardsLoader

    if os.getpid() != env.server:
        # Spawned rather than forked, so it inherited neither.
        die_with_parent()
        configure_logging(env.log_format)
    logging.getLogger("vllm").addHandler(_FailureNote(env))
    register_model_loader(SHARDS_FORMAT)(ShardsLoader)
    register_model_loader(FILES_FORMAT)(FilesLoader)
    _use_our_manager()
    _zero_reused_blocks()
    _keep_cpu_experts()
    _registered = True


class _FailureNote(logging.Handler):
    """Keeps the first failure, so that the server can end its output with the cause."""

    def __init__(self, env: WorkerEnv) -> None:
        super().__init__(logging.ERROR)
        self._path, self._server = env.failure_file, env.server

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info and record.exc_info[1]
        if error and os.getpid() != self._server and not self._path.exists():
            self._path.write_text(str(error) or type(error).__name__)


def _use_our_manager() -> None:
    from vllm.v1.worker.lora_model_runner_mixin import LoRAModelRunnerMixin

    from lorahost.engine.worker.lora.slot_manager import SlotManager

    def load_lora_model(runner: Any, model: Any, vllm_config: Any, device: Any) -> Any:
        runner.lora_manager = SlotManager(model, vllm_config, device)
        give_prompt_tokens_their_slots(runner)
        return model

    LoRAModelRunnerMixin.load_lora_model = load_lora_model


def give_prompt_tokens_their_slots(runner: Any) -> None:
    """For prompt log-probs the head gets a row for each token, while vLLM maps one for each request."""
    context = runner.lora_manager.context

    def patch(owner: Any, name: str, position: int) -> None:
        method: Callable[..., Any] = getattr(owner, name)

        @wraps(method)
        def scoring(*arguments: Any) -> Any:
            with context.scoring_prompts(arguments[position]):
                return method(*arguments)

        setattr(owner, name, scoring)

    if hasattr(runner, "_get_prompt_logprobs_dict"):
        patch(runner, "_get_prompt_logprobs_dict", 0)
    else:
        # Model runner V2 makes this helper only after it has loaded the model.
        from vllm.v1.worker.gpu.sample.prompt_logprob import PromptLogprobsWorker

        patch(PromptLogprobsWorker, "compute_prompt_logprobs", 2)
        patch(PromptLogprobsWorker, "compute_prompt_token_id_logprobs", 2)


def _zero_reused_blocks() -> None:
    """Attention masks by multiplying, so one request's NaN would reach the next user of its KV blocks."""
    from vllm.platforms import current_platform
    from vllm.v1.kv_cache_interface import KVCacheConfig

    KVCacheConfig.needs_kv_cache_zeroing = property(lambda _: True)
    if current_platform.is_cpu():
        from vllm.v1.kv_cache_interface import AttentionSpec
        from vllm.v1.worker import cpu_model_runner

        # The one use of that name there limits zeroing to layers without a sliding window.
        cpu_model_runner.FullAttentionSpec = AttentionSpec


def _keep_cpu_experts() -> None:
    """With LoRA on, vLLM moves experts to Triton kernels, which a CPU does not have."""
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
    from vllm.platforms import current_platform

    if current_platform.is_cpu():
        FusedMoEConfig.is_lora_enabled = property(lambda _: False, lambda _, enabled: None)
