"""config.json as it is found in the wild, normalised to the spelling that vLLM and transformers agree on."""

import copy
from collections.abc import Mapping
from typing import Any

from lorahost.checkpoint.safetensors_io import TensorSpan
from lorahost.errors import CheckpointError
from lorahost.text import json_object

_FLOATS = ("float32", "float16", "bfloat16")


def parse_config(data: bytes) -> dict[str, Any]:
    try:
        config = json_object(data)
    except ValueError as error:
        raise CheckpointError(f"config.json {error}.") from None
    if "pretrained_config" in config or ("mapping" in config and "architecture" in config):
        raise CheckpointError(
            "This is a TensorRT-LLM checkpoint or engine, which only TensorRT-LLM can run. Bring the "
            "Hugging Face checkpoint that it was built from (an AWQ one works). Its numpy adapters "
            "can stay as they are."
        )
    if not isinstance(config.get("model_type"), str):
        raise CheckpointError("config.json has no `model_type`, so it is not a Hugging Face model's config.")
    if not isinstance(config.get("quantization_config") or {}, dict):
        raise CheckpointError("`quantization_config` in config.json must be an object.")
    return config


def normalize_config(original: dict[str, Any]) -> dict[str, Any]:
    config = copy.deepcopy(original)
    _normalize_architectures(config)
    for section in (config, config.get("text_config")):
        if isinstance(section, dict):
            _normalize_rope(section)
    return config


def resolve_from_tensors(config: dict[str, Any], tensors: Mapping[str, TensorSpan]) -> None:
    """Writes down what vLLM otherwise reads from safetensors headers, which chunks do not have."""
    quantisation = config.get("quantization_config") or {}
    modules = {name.rpartition(".")[0] for name in tensors}
    packed = {name.rpartition(".")[0] for name, span in tensors.items() if span.dtype not in _FLOATS}
    method = str(quantisation.get("quant_method")).lower()
    if method == "awq" and not quantisation.get("modules_to_not_convert"):
        quantisation["modules_to_not_convert"] = sorted(modules - packed)
    if method == "gptq" and not quantisation.get("modules_in_block_to_quantize"):
        quantisation["modules_in_block_to_quantize"] = [sorted(packed)]


def quantisation_method(config: Mapping[str, Any]) -> str | None:
    method = (config.get("quantization_config") or {}).get("quant_method")
    return str(method).lower() if method else None


def stored_dtype(config: Mapping[str, Any]) -> str | None:
    """The type of the weights, if the config names one."""
    sections = (config, config.get("text_config") or {})
    named = (section.get(key) for section in sections for key in ("dtype", "torch_dtype"))
    return next((dtype for dtype in named if dtype in _FLOATS), None)


def _normalize_architectures(config: dict[str, Any]) -> None:
    named = config.get("architectures")
    named = [named] if isinstance(named, str) else named or []
    # Early Llama conversions spell the class LLaMAForCausalLM; transformers goes by model_type alone.
    if not named or named == ["LLaMAForCausalLM"]:
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as classes

        if config["model_type"] not in classes:
            raise CheckpointError(
                f"config.json has no `architectures`, and model_type {config['model_type']!r} is not a "
                "causal language model that transformers knows. Add the model's class to `architectures`."
            )
        named = [classes[config["model_type"]]]
    config["architectures"] = named


def _normalize_rope(config: dict[str, Any]) -> None:
    for key in ("rope_scaling", "rope_parameters"):
        rope = config.get(key)
        if rope == {}:
            config[key] = None
        elif isinstance(rope, dict) and rope.get("type") not in (None, "mrope", "su"):
            # Where a file has both spellings, transformers obeys `rope_type` and vLLM refuses.
            legacy = rope.pop("type")
            rope["rope_type"] = rope.get("rope_type") or legacy
