"""The loaders and process-wide patches that lorahost installs in vLLM's engine."""

from collections.abc import Callable
from functools import wraps
from typing import cast

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.model_loader import register_model_loader
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.worker.lora_model_runner_mixin import LoRAModelRunnerMixin

from lorahost.engine import patch_table
from lorahost.engine.worker.lora.context import LoRAContext
from lorahost.engine.worker.lora.slot_manager import SlotManager
from lorahost.engine.worker.weight_loaders import FilesLoader, ShardsLoader
from lorahost.engine.worker_env import FILES_FORMAT, SHARDS_FORMAT

_installed = False


def are_installed() -> bool:
    return _installed


def install() -> None:
    global _installed
    register_model_loader(SHARDS_FORMAT)(ShardsLoader)
    register_model_loader(FILES_FORMAT)(FilesLoader)
    patch_table.LOAD_LORA_MODEL.apply(_load_lora_model)
    patch_table.KV_CACHE_ZEROING.apply(property(lambda _: True))
    if current_platform.is_cpu():
        # That module uses the name once, to choose the layers whose blocks are zeroed.
        patch_table.CPU_ZEROED_LAYERS.apply(AttentionSpec)
        patch_table.CPU_EXPERTS_WITH_LORA.apply(property(lambda _: False, lambda _, enabled: None))
    _installed = True


def _load_lora_model(
    runner: LoRAModelRunnerMixin, model: nn.Module, vllm_config: VllmConfig, device: torch.device
) -> nn.Module:
    manager = SlotManager(model, vllm_config, device)
    runner.lora_manager = manager  # type: ignore[assignment]
    patch_prompt_logprobs_mapping(runner, manager.context, is_v2=vllm_config.use_v2_model_runner)
    return model


def patch_prompt_logprobs_mapping(runner: LoRAModelRunnerMixin, context: LoRAContext, *, is_v2: bool) -> None:
    """Gives the head a slot for each token while it scores a prompt. vLLM maps one for each request."""

    def with_token_slots(method: Callable[..., object], hidden_states_at: int) -> Callable[..., object]:
        @wraps(method)
        def score(*arguments: object) -> object:
            with context.scoring_prompts(cast(Tensor, arguments[hidden_states_at])):
                return method(*arguments)

        return score

    if is_v2:
        # On the class, as model runner V2 makes this helper only after it has loaded the model.
        for patch in patch_table.PROMPT_LOGPROBS_V2:
            patch.apply(with_token_slots(getattr(patch.check(), patch.name), 2))
    else:
        patch = patch_table.PROMPT_LOGPROBS_V1
        patch.check()
        patch.apply_to(runner, with_token_slots(getattr(runner, patch.name), 0))
