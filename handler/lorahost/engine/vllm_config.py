"""From our settings to vLLM's configuration."""

import hashlib
import logging
import os
from pathlib import Path
from typing import cast

import psutil
import torch
from pydantic import ValidationError
from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.exceptions import VLLMError
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext

from lorahost import __version__
from lorahost.adapters.limits import AdapterLimits
from lorahost.adapters.reservation import is_targeted
from lorahost.checkpoint.model_files import OWN_FORMATS, ModelFiles
from lorahost.checkpoint.verify import check_heads, degrees
from lorahost.engine import devices, patch_table
from lorahost.engine.backbone import stage_backbone
from lorahost.engine.option_values import engine_values
from lorahost.engine.placement import place_ranks, refuse_shared_experts
from lorahost.engine.releases import vllm_release
from lorahost.engine.worker_env import FILES_FORMAT, SHARDS_FORMAT, SlotConfig, SlotPlan, WorkerEnv
from lorahost.errors import SettingsError, describe_invalid
from lorahost.settings import Settings
from lorahost.settings.environment import variable
from lorahost.settings.topology import Topology
from lorahost.text import Json

log = logging.getLogger(__name__)
_GIB = 2**30
_LARGEST_EXPERT_RANK_IN_0_31 = 128


def serving_config(
    settings: Settings, model: ModelFiles, staged: Path, env: WorkerEnv, slots: SlotPlan | None
) -> VllmConfig:
    cpu = current_platform.is_cpu()
    tensor, pipeline = degrees(settings, model, devices=1 if cpu else current_platform.device_count())
    check_heads(model, tensor)
    values = model_values(settings, model, staged, tensor, pipeline)
    place_ranks(values, Topology.of(settings), tensor * pipeline, env)
    values["worker_extension_cls"] = "lorahost.engine.worker.extension.WorkerExtension"
    values["served_model_name"] = settings.served_model_name
    values["additional_config"] = values.get("additional_config", {}) | {
        "lorahost_weights": _describe_weights(model, staged)
    }
    # Statistics stay on, as only they say that a request's logits held NaN.
    values.pop("disable_log_stats", None)
    if settings.max_rolling_batch_size:
        values["max_num_seqs"] = settings.max_rolling_batch_size
    if cpu and tensor > 1 and values.get("enable_expert_parallel"):
        raise SettingsError(
            "vLLM's expert parallelism crashes on a CPU. Remove option.enable_expert_parallel."
        )
    if cpu and values.get("worker_cls", "auto") == "auto":
        values["worker_cls"] = "lorahost.engine.worker.cpu.worker.CpuWorker"
    values.setdefault("enforce_eager", not devices.has_gpu())
    if slots:
        values |= _lora_values(settings, slots, values)
    if slots and not devices.has_gpu() and not values["enforce_eager"]:
        # A compiled graph would keep the adapters of the batch that it was traced with.
        raise SettingsError("On a CPU, adapters run in eager mode. Remove option.enforce_eager=false.")
    config = create_config(values)
    if slots or model.manifest:
        refuse_shared_experts(config)
    if slots:
        _refuse_options_that_bypass_adapters(config, takes_images=settings.takes_images)
        _refuse_inexact_speculation(config)
        refuse_what_0_31_lacks(config, has_gpu=devices.has_gpu())
    if settings.images and not config.model_config.is_multimodal_model:
        raise SettingsError("This model has no image encoder. Remove option.images=true.")
    if cpu and settings.takes_images and config.model_config.is_mm_prefix_lm:
        patch_table.CPU_WHOLE_IMAGES.apply_to(config.scheduler_config, True)
    if slots and slots.config.token_rows:
        # This lets every caller name the added ids. `RequestSubmitter` holds each to its own vocabulary.
        architecture = config.model_config.model_arch_config
        patch_table.VOCAB_SIZE.apply_to(architecture, architecture.vocab_size + slots.config.token_rows)
    if cpu and not config.cache_config.kv_cache_memory_bytes and "gpu_memory_utilization" not in values:
        patch_table.CPU_KV_CACHE_SIZE.apply_to(config.cache_config, _cpu_cache_bytes(config))
    return config


def slot_plan(settings: Settings, limits: AdapterLimits) -> SlotPlan:
    layout, reserved = limits.layout, limits.reserved
    has_experts = any(
        spec.kind == "experts" and is_targeted(name, settings.lora_target_modules)
        for name, spec in layout.modules.items()
    )
    slot_config = SlotConfig(
        version=__version__,
        vocab_size=layout.vocab_size,
        features=sorted(reserved.features),
        expert_rank=reserved.optional_ranks["experts"] if has_experts else 0,
        embedding_rank=reserved.optional_ranks["embedding"],
        token_rows=reserved.token_rows,
        vocabulary_slots=settings.max_vocabulary_adapters,
        takes_images=settings.takes_images,
    )
    return SlotPlan(rank=reserved.rank, config=slot_config)


def _describe_weights(model: ModelFiles, staged: Path) -> str:
    """For the key of vLLM's compile cache: how the weights are quantised, where config.json does not say."""
    files = [path.read_bytes() for path in sorted(staged.glob("*quant*.json"))]
    return hashlib.sha256(repr((model.weight_bytes, files)).encode()).hexdigest()


def model_values(settings: Settings, model: ModelFiles, staged: Path, tensor: int, pipeline: int) -> Json:
    """The engine arguments that decide which parameters a rank has. Serving and sharding share them."""
    own_format = settings.load_format in OWN_FORMATS and not model.made_by_aws
    load_format = SHARDS_FORMAT if model.manifest else FILES_FORMAT if own_format else settings.load_format
    values: Json = {"use_tqdm_on_load": False} | engine_values(settings.engine_options)
    if settings.images:
        values["limit_mm_per_prompt"] = {"image": settings.max_images, "video": 0, "audio": 0}
        # vLLM's cache of processed images assumes that the engine gets every image that the server sees.
        # So a request that is refused after processing would fail the next one with that image.
        values.setdefault("mm_processor_cache_gb", 0)
    elif settings.allowed_media_domains:
        values["allowed_media_domains"] = list(settings.allowed_media_domains)
    values |= {
        "language_model_only": not settings.takes_images,
        "model": str(stage_backbone(staged) if model.task.pools else staged),
        "load_format": load_format,
        "dtype": model.manifest.dtype if model.manifest else settings.dtype,
        "quantization": settings.quantize,
        "trust_remote_code": settings.trust_remote_code,
        "tensor_parallel_size": tensor,
        "pipeline_parallel_size": pipeline,
    }
    return values | ({"runner": "pooling", "convert": "embed"} if model.task.pools else {})


def create_config(values: Json) -> VllmConfig:
    # vLLM uses a new process in case inspecting the model's class starts CUDA. If that happens in this
    # process, vLLM notices, and spawns its workers rather than forking them.
    patch_table.INSPECT_MODEL_CLASS.apply(lambda inspect: inspect())
    start_method, preload = variable("VLLM_WORKER_MULTIPROC_METHOD"), variable("LD_PRELOAD")
    try:
        config = _config_with_clamped_length(values)
    except ValidationError as error:
        raise SettingsError(f"vLLM refused the settings: {describe_invalid(error)}") from None
    except (ValueError, RuntimeError, OSError, VLLMError) as error:
        raise SettingsError(f"vLLM refused the settings: {error}") from None
    # vLLM's CPU platform has just set both for spawned workers, and ours are forked.
    os.environ.update(VLLM_WORKER_MULTIPROC_METHOD=start_method or "fork", LD_PRELOAD=preload or "")
    return config


def _config_with_clamped_length(values: Json) -> VllmConfig:
    try:
        return AsyncEngineArgs(**values).create_engine_config(UsageContext.OPENAI_API_SERVER)
    except ValidationError as error:
        if "greater than the derived max_model_len" not in str(error):
            raise
    config = _config_with_clamped_length(
        {name: value for name, value in values.items() if name != "max_model_len"}
    )
    log.warning(
        "option.max_model_len=%s is more than this model was made for, so its own %s is used.",
        values["max_model_len"],
        config.model_config.max_model_len,
    )
    return config


def _refuse_options_that_bypass_adapters(config: VllmConfig, *, takes_images: bool) -> None:
    if config.model_config.is_diffusion:
        raise SettingsError(
            "vLLM maps adapters to one row of the head for each request, and a diffusion model has many. "
            "Set option.enable_lora=false."
        )
    compilation, media = config.compilation_config, config.model_config.multimodal_config
    splits_images = (
        media and media.mm_encoder_tp_mode == "data" and config.parallel_config.tensor_parallel_size > 1
    )
    for name, is_on in (
        # These would keep the adapter that the encoder was traced with.
        ("compilation_config's compile_mm_encoder", takes_images and compilation.compile_mm_encoder),
        ("compilation_config's cudagraph_mm_encoder", takes_images and compilation.cudagraph_mm_encoder),
        # Only the rank that is given start-up's one image would see the encoder's layers called.
        ("mm_encoder_tp_mode=data", takes_images and splits_images),
    ):
        if is_on:
            raise SettingsError(f"Adapters would be wrong with option.{name}. Remove it.")


def _refuse_inexact_speculation(config: VllmConfig) -> None:
    speculation = config.speculative_config
    exact = ("ngram", "ngram_gpu") if config.use_v2_model_runner else ("ngram",)
    if speculation and speculation.method not in exact:
        raise SettingsError(
            f"Speculative decoding by {speculation.method} is not known to be exact with adapters here. "
            'Use "method": "ngram" in option.speculative_config, or remove that option.'
        )
    if speculation and speculation.rejection_sample_method == "synthetic":
        raise SettingsError(
            "Adapters would be wrong with synthetic acceptance, which keeps drafts at random. "
            "Remove rejection_sample_method from option.speculative_config."
        )


def refuse_what_0_31_lacks(config: VllmConfig, *, has_gpu: bool) -> None:
    if vllm_release() != "0.31":
        return
    if config.speculative_config:
        # It drafts on model runner V1 alone, which there loses a hybrid model's state when no draft is made.
        raise SettingsError(
            "Speculative decoding is not known to be exact with adapters on vLLM 0.31. Remove "
            "option.speculative_config, or use lorahost's own image."
        )
    slot_config, largest = SlotConfig.of(config.additional_config), _LARGEST_EXPERT_RANK_IN_0_31
    if has_gpu and slot_config and slot_config.expert_rank > largest:
        raise SettingsError(
            f"vLLM 0.31's kernel for experts takes adapters up to rank {largest}. Set "
            f"option.max_expert_lora_rank={largest}, or use lorahost's own image."
        )


def _lora_values(settings: Settings, slots: SlotPlan, given: Json) -> Json:
    fully_sharded = given.get("fully_sharded_loras", False)
    if fully_sharded and (not devices.has_gpu() or slots.config.features):
        log.warning("option.fully_sharded_loras is ignored: it needs a GPU and no option.adapter_features.")
        fully_sharded = False
    if given.get("lora_dtype", "auto") != "auto":
        log.warning("option.lora_dtype is ignored: adapters of any type are cast to the model's.")
    return {
        "enable_lora": True,
        "max_loras": settings.max_loras,
        "max_lora_rank": slots.rank,
        "lora_target_modules": list(settings.lora_target_modules or ()) or None,
        "lora_dtype": "auto",
        "fully_sharded_loras": fully_sharded,
        # It has room for one expert's matrix, and a prepared adapter has one for each.
        "enable_moe_shared_loras": False,
        # With this, DeepSeek-V4.1 runs its last layers on some of a step's tokens only.
        "swa_bounded_replay": False,
        # Some models turn it on themselves, and vLLM's LoRA layer lacks a method that it needs.
        "dcp_q_replicate": False,
        # With this, adapters do not share the cache of encoded images.
        "enable_tower_connector_lora": settings.takes_images,
        "additional_config": given.get("additional_config", {})
        | {"lorahost": slots.config.model_dump(mode="json")},
    }


def _cpu_cache_bytes(config: VllmConfig) -> int:
    """A size for the CPU's KV cache that fits the longest request, and a batch of usual ones."""
    model, parallel = config.model_config, config.parallel_config
    heads = model.get_num_layers(parallel) * model.get_num_kv_heads(parallel)
    token = 2 * heads * model.get_head_size() * cast(torch.dtype, model.dtype).itemsize
    longest = token * (model.max_model_len + 1024)
    sequences = config.scheduler_config.max_num_seqs
    share = psutil.virtual_memory().available // (8 * parallel.data_parallel_size_local)
    usual = min(token * sequences * min(model.max_model_len + 256, 512), share)
    return int(max(1.25 * longest, min(usual, 8 * _GIB)))
