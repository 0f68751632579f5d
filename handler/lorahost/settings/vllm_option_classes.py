"""Each of vLLM's options in one class: refused at some values, tested with adapters, or harmless.

The verdicts are for the vLLM that `vllm_options.json` describes. docs/vllm-options.md repeats them.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lorahost.errors import SettingsError
from lorahost.settings.schema import Settings
from lorahost.settings.vllm_options import parse_option
from lorahost.tasks import Task, task_named


@dataclass(frozen=True)
class Refusal:
    """Some values of one option, the harm that they do, and what to do instead."""

    option: str
    # `is_harmful` in words. It completes "It is refused when".
    when: str
    # Takes the option's value as `parse_option` gives it.
    is_harmful: Callable[[Any, Settings], bool]
    reason: str
    fix: str = "Remove it"
    only_with_adapters: bool = True


def _is_true(value: bool, _: Settings) -> bool:
    return value


def _is_set(_value: object, _: Settings) -> bool:
    return True


def _is_above_one(value: int, _: Settings) -> bool:
    return value > 1


def _has_entries(words: list[str]) -> bool:
    return words[0].startswith("{") and bool(json.loads(words[0]))


def _names_connector(words: list[str], *connectors: str) -> bool:
    """Whether a transfer config names one of these, at any depth, as a MultiConnector holds others."""
    return not set(connectors).isdisjoint(re.findall(r'"(?:kv|ec)_connector"\s*:\s*"(\w+)"', words[0]))


def _value(settings: Settings, option: str, default: object = None) -> Any:
    text = settings.engine_options.get(option)
    return default if text is None else parse_option(option, text)


def _is_wrong_runner(runner: str, settings: Settings) -> bool:
    pools = settings.task and settings.task.pools
    return runner == "draft" or (runner, pools) in (("generate", True), ("pooling", False))


_KEYED_BY_TOKENS = "that cache is keyed by tokens alone, so one adapter would be given another's KV blocks"
_ENGINES_OF_OTHERS = "a server can give an adapter only to the engines that it has started itself"
_OWN_REPLICAS = "Remove it, and run independent replicas behind a router"
_NO_TEXT = "the model would then only encode images, which lorahost does not serve"

REFUSED = (
    Refusal(
        "specialize_active_lora",
        "it is true",
        _is_true,
        "vLLM sizes its LoRA kernels without counting base requests, so a step that has both drops an "
        "adapter",
    ),
    Refusal(
        "enable_prompt_embeds",
        "it is true",
        _is_true,
        "beside a request with embeddings, other requests' tokens are embedded with the wrong adapter",
    ),
    Refusal(
        "enable_batch_sharded_sampling",
        "it is true",
        _is_true,
        "it reorders the head's rows and skips the gathering of logits, which adapters on the head need",
    ),
    Refusal(
        "kv_sharing_fast_prefill",
        "it is true",
        _is_true,
        "the last layers would run on some of a step's tokens only, with other tokens' adapters",
    ),
    Refusal(
        "diffusion_config",
        "it is set",
        lambda words, _: _has_entries(words),
        "the head gets a whole canvas for each request, while vLLM gives it an adapter for one row of each",
    ),
    *(
        Refusal(option, when, is_harmful, _ENGINES_OF_OTHERS, _OWN_REPLICAS)
        for option, when, is_harmful in (
            ("data_parallel_external_lb", "it is true", _is_true),
            ("data_parallel_hybrid_lb", "it is true", _is_true),
            ("data_parallel_multi_port_external_lb", "it is true", _is_true),
            ("data_parallel_rank", "it is set", _is_set),
            ("data_parallel_start_rank", "it is set", _is_set),
        )
    ),
    Refusal(
        "data_parallel_size_local",
        "it differs from option.data_parallel_size",
        lambda size, settings: size != _value(settings, "data_parallel_size", 1),
        _ENGINES_OF_OTHERS,
        _OWN_REPLICAS,
    ),
    Refusal(
        "prefill_context_parallel_size",
        "it is above 1",
        _is_above_one,
        "it splits a prompt's tokens among ranks, which vLLM cannot do with LoRA",
        "Remove it, and raise option.tensor_parallel_degree",
    ),
    Refusal(
        "dcp_q_replicate",
        "it is true and option.decode_context_parallel_size is above 1",
        lambda is_on, settings: is_on and _value(settings, "decode_context_parallel_size", 1) > 1,
        "vLLM's attention then calls a method of the query projection that its LoRA layer lacks",
        "Set it to false",
    ),
    Refusal(
        "offload_group_size",
        "it is above 0 and option.offload_backend is not uva",
        lambda size, settings: size > 0 and _value(settings, "offload_backend") != "uva",
        "offloaded layers share buffers that do not exist yet when lorahost traces the model",
        "Use option.cpu_offload_gb instead",
    ),
    Refusal(
        "kv_offloading_backend",
        "it is lmcache and option.kv_offloading_size is set",
        lambda backend, settings: backend == "lmcache" and "kv_offloading_size" in settings.engine_options,
        _KEYED_BY_TOKENS,
        "Set it to native",
    ),
    Refusal(
        "kv_transfer_config",
        "it names an LMCache, HF3FS or example connector",
        lambda words, _: _names_connector(
            words, "LMCacheConnectorV1", "LMCacheMPConnector", "HF3FSKVConnector", "ExampleConnector"
        ),
        _KEYED_BY_TOKENS,
        "Use option.kv_offloading_size instead, whose keys hold the adapter",
    ),
    Refusal(
        "kv_transfer_config",
        "it names a NIXL, Mooncake or MoRI-IO connector between prefill and decode",
        lambda words, _: _names_connector(
            words,
            "NixlConnector",
            "NixlPullConnector",
            "NixlPushConnector",
            "MooncakeConnector",
            "MoRIIOConnector",
        ),
        "a request's own kv_transfer_params then say which KV blocks it gets, whichever adapter made them",
    ),
    Refusal(
        "kv_transfer_config",
        "it names DecodeBenchConnector",
        lambda words, _: _names_connector(words, "DecodeBenchConnector"),
        "that connector fills the KV cache with made-up values",
    ),
    Refusal(
        "ec_transfer_config",
        "it names ECMooncakeConnector",
        lambda words, _: _names_connector(words, "ECMooncakeConnector"),
        "the scheduler then reads a request's ec_transfer_params unchecked, so one caller can stop the "
        "engine",
    ),
    Refusal(
        "mm_encoder_tp_mode",
        "it is data, images are on and the tensor degree is above 1",
        # Where the checkpoint or the devices decide the degree, `engine/vllm_config` refuses it.
        lambda mode, settings: (
            mode == "data"
            and settings.takes_images
            and settings.tensor_parallel_degree not in (None, "max", 1)
        ),
        "only one rank would see start-up's image, so the others could not adapt the encoder",
        "Set it to weights",
    ),
    Refusal(
        "mm_encoder_attn_dtype",
        "it is fp8, images are on and option.mm_encoder_fp8_scale_path is not set",
        lambda dtype, settings: (
            dtype == "fp8" and settings.takes_images and not _value(settings, "mm_encoder_fp8_scale_path")
        ),
        "the scales come from the latest images, so one adapter's large values would spoil others' images",
        "Set option.mm_encoder_fp8_scale_path",
    ),
    Refusal(
        "mm_processor_cache_gb",
        "it is above 0, option.images is true and option.mm_processor_cache_type is lru",
        lambda size, settings: (
            size > 0 and settings.images and _value(settings, "mm_processor_cache_type") != "shm"
        ),
        "a request that is refused after its image was processed would fail the next one with that image",
        only_with_adapters=False,
    ),
    Refusal(
        "default_mm_loras",
        "it is set and images are on",
        lambda words, settings: _has_entries(words) and settings.takes_images,
        "those adapters would never be loaded, and the base would answer in their place",
        "List them in option.lora_adapters, and name one in each request",
        only_with_adapters=False,
    ),
    Refusal(
        "mm_encoder_only",
        "it is true and images are on",
        lambda is_on, settings: is_on and settings.takes_images,
        _NO_TEXT,
        only_with_adapters=False,
    ),
    Refusal(
        "runner",
        "it is draft, or contradicts option.task",
        _is_wrong_runner,
        "option.task decides how the model runs",
        only_with_adapters=False,
    ),
    Refusal(
        "convert",
        "it contradicts option.task",
        lambda name, settings: task_named(name) not in (None, settings.task),
        "option.task decides how the model runs",
        only_with_adapters=False,
    ),
    Refusal(
        "pooler_config",
        "it is set, and option.task is not text-generation",
        lambda words, settings: _has_entries(words) and settings.task is not Task.GENERATION,
        "a model and its adapters pool as their own files say",
        "Remove it. sentence-transformers' files choose the pooling, and option.normalize the length",
        only_with_adapters=False,
    ),
    Refusal(
        "nnodes",
        "it and option.data_parallel_size are both above 1",
        lambda nodes, settings: nodes > 1 and _value(settings, "data_parallel_size", 1) > 1,
        "the nodes of a replica run one engine, as another would need the server's grammars and files",
        "Remove option.data_parallel_size, and run that many replicas behind a router",
        only_with_adapters=False,
    ),
    Refusal(
        "distributed_executor_backend",
        "it is uni and option.nnodes is above 1",
        lambda words, settings: words == ["uni"] and _value(settings, "nnodes", 1) > 1,
        "that executor runs a single rank",
        only_with_adapters=False,
    ),
    Refusal(
        "mm_processor_cache_type",
        "it is shm and option.nnodes is above 1",
        lambda kind, settings: kind == "shm" and _value(settings, "nnodes", 1) > 1,
        "the other nodes cannot read node 0's shared memory",
        only_with_adapters=False,
    ),
    Refusal(
        "distributed_executor_backend",
        "it is external_launcher",
        lambda words, _: words == ["external_launcher"],
        "each rank would need a server that is sent the same requests",
        "Remove it, and lorahost starts the ranks itself",
        only_with_adapters=False,
    ),
)

# The options that a test sets on a real server, whose adapters' answers it compares with PEFT's.
TESTED_WITH_ADAPTERS = """
    async_scheduling block_size compilation_config data_parallel_size disable_hybrid_kv_cache_manager dtype
    enable_chunked_prefill enable_lora enable_prefix_caching enforce_eager fully_sharded_loras
    kv_cache_memory_bytes logprobs_mode long_prefill_token_threshold long_prefill_token_threshold_adaptive
    lora_target_modules master_addr master_port max_cpu_loras max_lora_rank max_loras max_model_len
    max_num_active_seqs max_num_batched_tokens max_num_scheduled_tokens max_num_seqs model_impl node_rank
    num_gpu_blocks_override
    pipeline_parallel_size prefix_caching_hash_algo
    scheduler_reserve_full_isl scheduling_policy spec_method spec_model spec_tokens speculative_config
    stream_interval tensor_parallel_size watermark
"""

# The other options, by why they leave adapters alone. These verdicts come from vLLM's source, not from runs.
HARMLESS = {
    "lorahost's own settings under vLLM's names": """
        allowed_media_domains hf_token load_format model quantization revision served_model_name
        trust_remote_code
    """,
    "Overridden by lorahost": """
        disable_log_stats enable_moe_shared_loras enable_tower_connector_lora lora_dtype swa_bounded_replay
        worker_extension_cls
    """,
    "Without effect, as lorahost replaces or never calls the part of vLLM that uses them": """
        aggregate_engine_logging disable_cascade_attn enable_log_requests enable_mixed_moe_lora_format
        enable_nccl_comm_suspend enable_sleep_mode enable_trace_replay io_processor_plugin
        max_lora_cls_labels sleep_mode_offload_cudagraph sleep_preserve_parameter_names
        weight_transfer_config
    """,
    "They act only where engines share experts or span machines, which is refused with adapters": """
        data_parallel_address data_parallel_rpc_port dbo_decode_token_threshold
        dbo_prefill_token_threshold disable_nccl_for_dp_synchronization dp_sync_interval
        elastic_ep_max_dp_size enable_dbo enable_elastic_ep enable_fault_tolerance fault_tolerance_config
        prefill_schedule_interval ubatch_size
    """,
    "They only tune an option that is refused": """
        offload_num_in_group offload_params offload_prefetch_step
    """,
    "They move or reshape layers on GPUs, and start-up refuses adapters for any that it cannot follow": """
        all2all_backend enable_ep_weight_filter enable_eplb enable_expert_parallel enable_hc_sp engram_config
        eplb_config expert_placement_strategy moe_backend
    """,
    "Kernels and graphs, which keep one row for each token": """
        attention_backend attention_config cp_kv_cache_interleave_size cudagraph_capture_sizes
        dcp_comm_backend dcp_kv_cache_interleave_size decode_context_parallel_size disable_custom_all_reduce
        enable_flashinfer_autotune gdn_prefill_backend ir_op_priority kda_decode_backend kda_prefill_backend
        kernel_config linear_backend mamba_backend mamba_ssu_algorithm max_cudagraph_capture_size
        mm_encoder_attn_backend optimization_level performance_mode replayssm_buffer_len
        sparse_indexer_topk_backend use_replayssm
    """,
    "Caches that are keyed by the adapter's name and digest, or hold nothing that it changes": """
        enable_mamba_shared_prefix_checkpoint kv_offloading_size mamba_block_size mamba_cache_mode
        mm_hasher_algorithm mm_shm_cache_max_object_size_mb
        prefix_cache_retention_interval prefix_match_unit
    """,
    "Memory, devices, processes and queues": """
        additional_config cpu_distributed_timeout_seconds cpu_offload_gb cpu_offload_params
        data_parallel_backend device_ids distributed_timeout_seconds enable_cumem_allocator
        enable_shm_tensor_arena fail_on_environ_validation gpu_memory_utilization max_num_queued_reqs
        max_num_queued_tokens mm_ipc_gpu_memory_gb mm_tensor_ipc numa_bind numa_bind_cpus numa_bind_nodes
        offload_backend renderer_num_workers shutdown_timeout skip_mm_profiling
    """,
    "How the base's files are found and read": """
        allow_deprecated_quantization code_revision config_format download_dir ignore_patterns
        max_parallel_loading_workers model_loader_extra_config pt_load_map_location safetensors_load_strategy
        safetensors_prefetch_block_size safetensors_prefetch_num_threads use_tqdm_on_load
    """,
    "Prompts, sampling and replies, the same for the base and for adapters": """
        aux_output_config chat_template chat_template_content_format default_chat_template_kwargs
        disable_chunked_mm_input disable_sliding_window enable_auto_tool_choice enable_force_include_usage
        enable_prompt_tokens_details enable_return_routed_experts exclude_tools_when_tool_choice_none
        generation_config interleave_mm_strings limit_mm_per_prompt max_logprobs media_io_kwargs
        mm_device_do_normalize mm_processor_device mm_processor_kwargs override_generation_config
        reasoning_config reasoning_parser response_role return_sampling_mask return_tokens_as_token_ids seed
        skip_tokenizer_init structured_outputs_config tokenizer tokenizer_mode tokenizer_revision
        tool_call_parser tool_strict_level use_fp64_gumbel watermark_config
    """,
    "Logs, metrics and profiles": """
        collect_detailed_traces cudagraph_metrics custom_histogram_buckets enable_layerwise_nvtx_tracing
        enable_logging_iteration_details enable_mfu_metrics jit_monitor_verbose kv_cache_metrics
        kv_cache_metrics_sample kv_events_config log_config_file log_level logging_config
        otlp_traces_endpoint per_request_spec_decode_metrics profiler_config ray_workers_use_nsight
        show_hidden_metrics_for_version
    """,
    "They change the base or its precision, so an adapter is exact only for the base that results": """
        enable_mamba_cache_stochastic_rounding hf_config_path hf_overrides kv_cache_dtype
        kv_cache_dtype_skip_layers mamba_cache_dtype mamba_cache_philox_rounds mamba_ssm_cache_dtype
        mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_margin mm_encoder_fp8_scale_save_path
        quantization_config video_pruning_method video_pruning_rate
    """,
    "They run your own code in the server or the engine, and are as harmless as that code": """
        ec_manager_config logits_processors model_class_overrides reasoning_parser_plugin scheduler_cls
        worker_cls
    """,
    "Harmless only among callers who trust each other": """
        allowed_local_media_path enable_mm_embeds jit_monitor_mode language_model_only
        trust_request_chat_template
    """,
}


def refuse_harmful_options(settings: Settings, *, has_adapters: bool) -> None:
    for refusal in REFUSED:
        if refusal.option not in settings.engine_options or (refusal.only_with_adapters and not has_adapters):
            continue
        if refusal.is_harmful(_value(settings, refusal.option), settings):
            scope = "With adapters, " if refusal.only_with_adapters else ""
            # Without the value, as a connector's may hold a password.
            raise SettingsError(
                f"{scope}option.{refusal.option} is refused when {refusal.when}: {refusal.reason}. "
                f"{refusal.fix}."
            )
