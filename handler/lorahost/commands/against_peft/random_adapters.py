"""A random adapter of each kind that a server has enabled, on all the layers that it can adapt."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import peft
import torch
from transformers.pytorch_utils import Conv1D

from lorahost.adapter_features import Feature
from lorahost.adapters.limits import AdapterLimits
from lorahost.checkpoint.layout import Layout
from lorahost.commands.against_peft.reference import distance, logprobs, sharing_weights

# Plain LoRA's kinds. Each has kernels of its own, whose fault another's effect would hide.
_PLAIN_KINDS = ("lora", "embedding", "head", "experts")
_RANK = 4
_FIRST_STEP, _MOST_DOUBLINGS = 2**-10, 12


def random_configs(model: Any, limits: AdapterLimits, token_ids: Sequence[int]) -> dict[str, Any]:
    """By kind or feature. One that has no layer to act on in this model is left out."""
    layout, unsupported = _as_named_in(model, limits)

    def usable(*kinds: str, parts: Sequence[str] = ()) -> list[str]:
        return [
            name
            for name, spec in layout.modules.items()
            if spec.is_text and spec.kind in kinds
            if unsupported.isdisjoint([name, *(f"{name}:{part}" for part in parts)])
        ]

    def lora(targets: list[str], **options: Any) -> peft.LoraConfig:
        return peft.LoraConfig(r=_RANK, lora_alpha=2 * _RANK, target_modules=targets, **options)

    linear = [name for name in usable("linear") if _peft_can_wrap(model, name)]
    ends = [name for name in usable("embedding", "head") if not layout.modules[name].has_bias]
    experts = [f"{name}.{leaf}" for name in usable("experts") for leaf in ("gate_up_proj", "down_proj")]
    scalable = [name for name in usable("linear", parts=["output_scale"]) if name in linear]
    norms = [name for name in usable("norm") if len(layout.modules[name].shape) == 1]
    tokens = sorted(set(token_ids))[: limits.reserved.token_rows] if layout.embedding in ends else []
    configs: dict[str, Any] = {
        "lora": lora(linear),
        **{layout.modules[name].kind: lora([name]) for name in usable("embedding", "head")},
        "experts": experts and lora([], target_parameters=experts),
        Feature.DORA: lora(linear, use_dora=True),
        Feature.IA3: scalable and peft.IA3Config(target_modules=scalable, feedforward_modules=[]),
        Feature.BIAS: lora(linear, lora_bias=True),
        Feature.NORMS: norms and lora(linear, modules_to_save=norms),
        Feature.TOKENS: tokens and lora(linear, trainable_token_indices={layout.embedding: tokens}),
        Feature.VOCABULARY: ends and lora(linear, modules_to_save=ends),
    }
    enabled = {*_PLAIN_KINDS, *limits.reserved.features} if linear else set()
    return {str(kind): config for kind, config in configs.items() if kind in enabled and config}


def _as_named_in(model: Any, limits: AdapterLimits) -> tuple[Layout, set[str]]:
    """The layout and what is unsupported, in the names of a class that may have another head, or none."""
    layout = limits.layout
    embedding = next(name for name, one in model.named_modules() if one is model.get_input_embeddings())
    added = embedding.removesuffix(layout.embedding) if embedding.endswith(layout.embedding) else ""
    removed = layout.embedding.removesuffix(embedding) if layout.embedding.endswith(embedding) else ""
    modules = {added + name.removeprefix(removed): spec for name, spec in layout.modules.items()}
    unsupported = {added + name.removeprefix(removed) for name in limits.unsupported}
    return replace(layout, modules=modules, embedding=embedding), unsupported


def _peft_can_wrap(model: Any, name: str) -> bool:
    """PEFT refuses the output of a Mamba layer, and cannot call a router that returns several tensors."""
    parent = model.get_submodule(name.rpartition(".")[0])
    is_mambas_output = name.endswith(".out_proj") and hasattr(parent, "A_log") and hasattr(parent, "D")
    return type(model.get_submodule(name)) in (torch.nn.Linear, Conv1D) and not is_mambas_output


def randomise(
    model: Any, kind: str, config: peft.PeftConfig, prompts: Sequence[list[int]], least_effect: float
) -> Any:
    """PEFT's model with that adapter, whose values have moved just far enough to have this effect."""
    torch.manual_seed(0)
    plain, adapted = logprobs(model, prompts), peft.get_peft_model(sharing_weights(model), config).eval()
    move_until(adapted, kind, lambda: distance(logprobs(adapted, prompts), plain), least_effect)
    return adapted


def move_until(adapted: Any, kind: str, effect: Callable[[], float], least_effect: float) -> None:
    """Moves the adapter's values at random, in growing steps."""
    moved = [
        parameter
        for name, parameter in adapted.named_parameters()
        if parameter.requires_grad and _is_moved(kind, name)
    ]
    for doublings in range(_MOST_DOUBLINGS):
        for parameter in moved:
            parameter.add_(_FIRST_STEP * 2**doublings * torch.randn_like(parameter))
        if effect() > least_effect:
            break


def _is_moved(kind: str, parameter: str) -> bool:
    """Beside a feature other than DoRA the pairs stay zero, so that all the effect is that feature's."""
    if parameter.endswith(".bias"):
        return kind == Feature.BIAS
    return kind in (*_PLAIN_KINDS, Feature.DORA) or "lora_" not in parameter
