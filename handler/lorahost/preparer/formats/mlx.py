"""mlx-lm's adapters: transposed pairs, and one scale for all of them."""

from collections import defaultdict
from typing import Any, Literal

from pydantic import BaseModel, ValidationError
from torch import Tensor

from lorahost.errors import AdapterRefused, describe_invalid, safe_repr
from lorahost.preparer.convert.module_names import ModuleResolver, check_depth
from lorahost.preparer.convert.parsed_adapter import ParsedAdapter, ParsedLayer, unused
from lorahost.preparer.formats.peft_config import LoraRank, Number


class _Parameters(BaseModel):
    """The `lora_parameters` section of MLX's adapter_config.json."""

    rank: LoraRank
    scale: Number
    alpha: Number | None = None


class _Config(BaseModel):
    """The part of MLX's adapter_config.json that is read. The rest is the training run's arguments."""

    fine_tune_type: Literal["lora", "dora"] = "lora"
    use_dora: bool = False
    lora_parameters: _Parameters


def read_mlx(fields: dict[str, Any], tensors: dict[str, Tensor], resolver: ModuleResolver) -> ParsedAdapter:
    config = _parse(fields)
    is_dora = config.use_dora or config.fine_tune_type == "dora"
    parsed = ParsedAdapter("MLX", "DoRA" if is_dora else "LoRA")
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        path, _, role = key.rpartition(".")
        if role not in ("lora_a", "lora_b") and not (is_dora and role == "m"):
            raise unused(key, f"MLX's {parsed.kind} has no such parameter", "Save the adapter alone")
        modules[path][role] = tensor.t() if tensor.ndim == 2 else tensor
    for path, own in modules.items():
        layer = parsed.add(ParsedLayer(resolver.resolve(path, path), path))
        layer.set_pair(own.get("lora_a"), own.get("lora_b"), config.lora_parameters.scale)
        if len(own["lora_a"]) != config.lora_parameters.rank or (is_dora and "m" not in own):
            raise AdapterRefused(
                f"{safe_repr(path)} is not the {parsed.kind} of rank {config.lora_parameters.rank} that "
                "adapter_config.json describes. Use the config and weights of one training run."
            )
        if is_dora and layer.ref.module.kind == "embedding":
            raise AdapterRefused("MLX's DoRA on the embedding is not implemented. Fuse it with mlx_lm.fuse.")
        if is_dora:
            layer.magnitude = layer.expect("magnitude", own["m"], layer.sizes[0])
    # MLX adapts the last layers, so the very last is always among them.
    check_depth(resolver.layout.modules, parsed.layers, "")
    _tie_head(parsed, resolver)
    parsed.note_conversion("MLX's transposed pairs")
    return parsed


def _parse(fields: dict[str, Any]) -> _Config:
    try:
        config = _Config.model_validate(fields)
    except ValidationError as error:
        raise AdapterRefused(
            f"MLX's adapter_config.json: {describe_invalid(error)}. Use the file of a LoRA or DoRA run."
        ) from None
    given = config.lora_parameters
    if given.alpha is not None and given.alpha != given.rank:
        raise AdapterRefused(
            "lora_parameters has both alpha and scale. Early versions of mlx-lm use scale * alpha / rank "
            f"({given.scale * given.alpha / given.rank:g}) and later ones scale alone ({given.scale:g}). "
            "Remove alpha, and set scale to the value that your version used."
        )
    return config


def _tie_head(parsed: ParsedAdapter, resolver: ModuleResolver) -> None:
    """Gives a tied head the embedding's pair, as a tied MLX model multiplies by the adapted embedding."""
    layout = resolver.layout
    embedding = parsed.layers.get(layout.embedding)
    if layout.head and layout.tied and embedding and embedding.pair:
        a, b = embedding.pair
        parsed.add(ParsedLayer(resolver.resolve(layout.head, layout.head), embedding.path, pair=(b.T, a.T)))
