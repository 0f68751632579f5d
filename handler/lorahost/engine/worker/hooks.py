"""The loaders and process-wide patches that lorahost installs in vLLM's engine."""

import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from typing import Any, cast

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig, get_current_vllm_config_or_none
from vllm.distributed import is_global_first_rank
from vllm.model_executor.model_loader import register_model_loader
from vllm.platforms import current_platform
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.worker.lora_model_runner_mixin import LoRAModelRunnerMixin

from lorahost.engine import devices, patch_table
from lorahost.engine.patch import Patch
from lorahost.engine.worker.compile_key import hash_models_without_their_path
from lorahost.engine.worker.grammar_scheduling import schedule_around_grammars
from lorahost.engine.worker.lora.context import LoRAContext
from lorahost.engine.worker.lora.slot_manager import SlotManager
from lorahost.engine.worker.per_layer_embeddings import look_up_per_layer_embeddings
from lorahost.engine.worker.speculation import follow_drafts_on_v1, follow_drafts_on_v2
from lorahost.engine.worker.weight_loaders import FilesLoader, ShardsLoader
from lorahost.engine.worker_env import FILES_FORMAT, SHARDS_FORMAT, SlotConfig

log = logging.getLogger(__name__)

# The numbers of the images to encode, by request id.
_Images = dict[str, list[int]]

_installed = False


def are_installed() -> bool:
    return _installed


def install() -> None:
    global _installed
    register_model_loader(SHARDS_FORMAT)(ShardsLoader)
    register_model_loader(FILES_FORMAT)(FilesLoader)
    patch_table.LOAD_LORA_MODEL.apply(_load_lora_model)
    patch_table.LORA_DEVICE.apply(lambda _: torch.device(current_platform.device_type))
    patch_table.KV_CACHE_ZEROING.apply(property(lambda _: True))
    look_up_per_layer_embeddings()
    hash_models_without_their_path()
    schedule_around_grammars()
    activities = (
        "compiling the model if need be, and sizing the KV cache",
        "warming up, and capturing any CUDA graphs",
    )
    for patch, activity in zip(patch_table.ENGINE_PHASES, activities, strict=True):
        _log_phase(patch, activity)
    if current_platform.is_cpu():
        # That module uses the name once, to choose the layers whose blocks are zeroed.
        patch_table.CPU_ZEROED_LAYERS.apply(AttentionSpec)
    patch_table.EXPERTS_WITH_LORA.apply(property(lambda own: vars(own)["has_slots"], _note_expert_slots))
    _installed = True


def _note_expert_slots(moe_config: object, is_lora_enabled: bool) -> None:
    config = get_current_vllm_config_or_none()
    slot_config = SlotConfig.of(config.additional_config) if config else None
    has_none = slot_config is not None and not slot_config.expert_rank
    vars(moe_config)["has_slots"] = is_lora_enabled and devices.has_gpu() and not has_none


def _log_phase(patch: Patch, activity: str) -> None:
    method = getattr(patch.check(), patch.name)

    def logged(executor: object) -> object:
        log.info("Start-up: %s.", activity)
        return method(executor)

    patch.apply(logged)


def _load_lora_model(
    runner: LoRAModelRunnerMixin, model: nn.Module, vllm_config: VllmConfig, device: torch.device
) -> nn.Module:
    if is_global_first_rank():
        log.info("Start-up: tracing the model and reserving adapter slots.")
    manager = SlotManager(model, vllm_config, device)
    runner.lora_manager = manager  # type: ignore[assignment]
    patch_prompt_logprobs_mapping(runner, manager.context, is_v2=vllm_config.use_v2_model_runner)
    if vllm_config.speculative_config:
        follow_drafts = follow_drafts_on_v2 if vllm_config.use_v2_model_runner else follow_drafts_on_v1
        cast(Callable[[object], None], follow_drafts)(runner)
    if manager.context.slot_config.takes_images:
        patch_image_encoder(runner, manager.context, is_v2=vllm_config.use_v2_model_runner)
    return model


def patch_image_encoder(runner: Any, context: LoRAContext, *, is_v2: bool) -> None:
    """Splits each step's images by adapter, and runs the encoder once for each."""

    def encode_each(
        images: _Images, lora_id: Callable[[str], int], encode: Callable[[_Images], object]
    ) -> None:
        groups: dict[int, _Images] = defaultdict(dict)
        for request, numbers in images.items():
            groups[int(lora_id(request))][request] = numbers
        for own_id, own in groups.items():
            with context.encoding_for(own_id):
                encode(own)

    patch = patch_table.ENCODE_IMAGES_V2 if is_v2 else patch_table.ENCODE_IMAGES_V1
    original = getattr(patch.check(), patch.name)

    def encode_v1(step: SchedulerOutput) -> None:
        batch = runner.input_batch
        encode_each(
            step.scheduled_encoder_inputs,
            lambda request: batch.request_lora_mapping[batch.req_id_to_index[request]],
            lambda own: original(runner, replace(step, scheduled_encoder_inputs=own)),
        )

    def encode_v2(state: object, images: _Images) -> None:
        encode_each(
            images,
            lambda request: runner.lora_state.lora_ids[runner.req_states.req_id_to_index[request]],
            partial(original, state),
        )

    if is_v2:
        patch.apply(encode_v2)
    else:
        patch.apply_to(runner, encode_v1)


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
