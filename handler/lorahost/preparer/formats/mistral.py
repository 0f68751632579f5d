"""mistral-finetune's adapters: Mistral's own names, scaling and order of rotary rows."""

import re
from collections import defaultdict
from typing import Any

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from lorahost.adapters.text_files import read_json
from lorahost.errors import AdapterRefused, describe_invalid
from lorahost.preparer.convert.base_checkpoint import BaseCheckpoint
from lorahost.preparer.convert.module_names import ModuleResolver, check_depth
from lorahost.preparer.convert.parsed_adapter import ParsedAdapter, ParsedLayer, unused
from lorahost.preparer.formats.peft_config import Number

_KEY = re.compile(r"(?P<path>.+?)\.(?:(?P<half>lora_[AB])\.)?weight")


class _Lora(BaseModel):
    """The `lora` section of params.json."""

    scaling: Number


class _Params(BaseModel):
    """The part of params.json that is read."""

    lora: _Lora


def read_mistral(
    fields: dict[str, Any], tensors: dict[str, Tensor], resolver: ModuleResolver
) -> ParsedAdapter:
    try:
        scaling = _Params.model_validate(fields).lora.scaling
    except ValidationError as error:
        raise AdapterRefused(
            f"params.json: {describe_invalid(error)}. Use the file that mistral-finetune saved beside "
            "lora.safetensors, not the base model's."
        ) from None
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if not (match := _KEY.fullmatch(key)):
            raise unused(key, "mistral-finetune has no such parameter", "Save with save_adapters: true")
        modules[match["path"]][match["half"] or "weight"] = tensor
    parsed = ParsedAdapter("mistral-finetune", "LoRA")
    for path, own in modules.items():
        layer = parsed.add(ParsedLayer(resolver.resolve(path, path), path, weight=own.pop("weight", None)))
        if own:
            layer.set_pair(own.get("lora_A"), own.get("lora_B"), scaling)
    check_depth(resolver.layout.modules, parsed.layers, "")
    return parsed


def reorder_rotary_rows(parsed: ParsedAdapter, base: BaseCheckpoint) -> None:
    """Reorders the rows of wq and wk. Mistral rotates neighbours; transformers, row i with i + size / 2."""
    layers = [
        layer
        for name, layer in parsed.layers.items()
        if layer.path.endswith((".wq", ".wk")) and name.endswith((".q_proj", ".k_proj"))
    ]
    if not layers:
        return
    config = read_json(base.folder / "config.json")
    head_size = base.layout.qkv_sizes[0] // config.get("text_config", config).get("num_attention_heads", 1)

    def reordered(rows: Tensor) -> Tensor:
        return torch.unflatten(rows, 0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)

    for layer in layers:
        extras = (layer.magnitude, layer.output_scale, layer.added_bias, layer.weight, layer.bias)
        if not layer.pair or layer.initialisation or any(extra is not None for extra in extras):
            raise unused(layer.path, "under Mistral's own names only plain LoRA is read", "Train with PEFT")
        layer.pair = (layer.pair[0], reordered(layer.pair[1]))
    parsed.note_conversion("Mistral's names, and the rotary order of the rows of wq and wk")
