"""The environment variables that stand for settings: DJL's, SageMaker's, TGI's and vLLM's."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from lorahost.errors import SettingsError

EMPTY_ON_SAGEMAKER = "__MAEVE_EMPTY_STRING_PLACEHOLDER__"

# TGI's variable -> our key. Each is also a flag, in lower case with hyphens. Later entries win.
TGI_VARIABLES = {
    "MODEL_ID": "model_id",
    "REVISION": "revision",
    "HF_MODEL_REVISION": "revision",
    "NUM_SHARD": "tensor_parallel_degree",
    "QUANTIZE": "quantize",
    "HF_MODEL_QUANTIZE": "quantize",
    "DTYPE": "dtype",
    "TRUST_REMOTE_CODE": "trust_remote_code",
    "MAX_INPUT_TOKENS": "max_input_tokens",
    "MAX_INPUT_LENGTH": "max_input_tokens",
    "MAX_TOTAL_TOKENS": "max_model_len",
    "MAX_CONCURRENT_REQUESTS": "job_queue_size",
    "MAX_STOP_SEQUENCES": "max_stop_sequences",
    "MAX_BEST_OF": "max_best_of",
    "MAX_BATCH_SIZE": "max_rolling_batch_size",
    "MAX_BATCH_PREFILL_TOKENS": "max_num_batched_tokens",
    "CUDA_MEMORY_FRACTION": "gpu_memory_utilization",
    "LORA_ADAPTERS": "lora_adapters",
}
# Too common as names to prove that a deployment was written for TGI.
_GENERIC = {"REVISION", "DTYPE", "TRUST_REMOTE_CODE", "MAX_BATCH_SIZE"}
_FALLBACKS = {
    "SM_NUM_GPUS": "tensor_parallel_degree",
    "HF_MODEL_ID": "model_id",
    "HF_REVISION": "revision",
    "HF_TASK": "task",
    "HF_MODEL_TRUST_REMOTE_CODE": "trust_remote_code",
    "HUGGING_FACE_HUB_TOKEN": "hf_token",
    "HF_TOKEN": "hf_token",
    "LORAHOST_HF_TOKEN_SECRET": "hf_token_secret",
    "TENSOR_PARALLEL_DEGREE": "tensor_parallel_degree",
    "PIPELINE_PARALLEL_DEGREE": "pipeline_parallel_degree",
    "SM_FAST_MODEL_LOADER_S3_URI": "chunks_uri",
    "VLLM_API_KEY": "api_key",
    "API_KEY": "api_key",
    "LORAHOST_CACHE_DIR": "cache_dir",
    "LORAHOST_HOST": "host",
    "PORT": "port",
}
_OVERRIDES = {
    "SAGEMAKER_BATCH": "batch_transform",
    "SAGEMAKER_BIND_TO_PORT": "port",
    "SAGEMAKER_STARTUP_TIMEOUT": "model_loading_timeout",
    "SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS": "predict_timeout",
    "SAGEMAKER_MAX_PAYLOAD_IN_MB": "max_request_size",
    "SAGEMAKER_MAX_REQUEST_SIZE": "max_request_size",
}


class SettingValue(NamedTuple):
    """A setting as it was written, and the file, variable or flag that it came from."""

    value: str
    origin: str


@dataclass
class Environment:
    """The settings in the environment. From weakest to strongest: fallbacks, options, the file, overrides."""

    fallbacks: dict[str, SettingValue] = field(default_factory=dict)
    options: dict[str, SettingValue] = field(default_factory=dict)
    overrides: dict[str, SettingValue] = field(default_factory=dict)
    tgi_origin: str | None = None
    on_sagemaker: bool = False
    # What VLLM_ALLOW_RUNTIME_LORA_UPDATING says, if it is set.
    allows_updates: bool | None = None


def variable(name: str) -> str | None:
    return os.environ.get(name) or None


def read_environment(variables: Mapping[str, str] | None = None) -> Environment:
    present = {
        name: value.strip()
        for name, value in (os.environ if variables is None else variables).items()
        if value.strip() not in ("", EMPTY_ON_SAGEMAKER)
    }
    if "MAX_INPUT_TOKENS" in present and "MAX_INPUT_LENGTH" in present:
        raise SettingsError("MAX_INPUT_LENGTH is the old name of MAX_INPUT_TOKENS: set only one of them.")
    found = Environment(on_sagemaker=any(name.startswith("SAGEMAKER_") for name in present))
    for name, key in (TGI_VARIABLES | _FALLBACKS).items():
        if name in present:
            found.fallbacks[key] = SettingValue(present[name], name)
            if name in TGI_VARIABLES and name not in _GENERIC:
                found.tgi_origin = name
    if updates := present.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
        found.allows_updates = updates.lower() in ("1", "true")
    # vLLM loads adapters from this folder on first use, and only while it allows updates.
    if found.allows_updates and (store := present.get("VLLM_LORA_RESOLVER_CACHE_DIR")):
        found.fallbacks["adapter_store"] = SettingValue(store, "VLLM_LORA_RESOLVER_CACHE_DIR")
    for prefix in ("SERVING_", "OPTION_"):
        for name, value in present.items():
            if name.startswith(prefix):
                found.options[name.removeprefix(prefix).lower()] = SettingValue(value, name)
    # Batch Transform's way to say that it sets no limit.
    if present.get("SAGEMAKER_MAX_PAYLOAD_IN_MB") == "0":
        del present["SAGEMAKER_MAX_PAYLOAD_IN_MB"]
    for name, key in _OVERRIDES.items():
        if name in present:
            unit = "MiB" if name.endswith("_MB") else ""
            found.overrides[key] = SettingValue(present[name] + unit, name)
    return found
