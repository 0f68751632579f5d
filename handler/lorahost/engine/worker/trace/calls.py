"""Runs the model once on a few tokens, and its image encoder on one image, to see which layers they call."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.forward_context import set_forward_context
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.models.interfaces import SupportsMultiModal, SupportsPP, requires_raw_input_tokens
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.inputs import MultiModalKwargsItem
from vllm.multimodal.utils import group_and_batch_mm_kwargs

from lorahost.engine.sample_image import image_prompt
from lorahost.engine.worker.trace.loader import MODEL_ERRORS
from lorahost.engine.worker.trace.markers import Arguments, Named

log = logging.getLogger(__name__)

# A prime, and no size that models use, so a dimension of this extent counts tokens.
TOKENS = 13


@dataclass(frozen=True)
class Call:
    """One call of a module."""

    arguments: Arguments
    named: Named
    # Whether the image encoder made it, rather than the language model.
    is_for_image: bool

    @property
    def input(self) -> Tensor:
        return next(one for one in (*self.arguments, *self.named.values()) if isinstance(one, Tensor))


class _Calls:
    """The calls of the watched modules so far."""

    def __init__(self) -> None:
        self.by_module: dict[nn.Module, list[Call]] = defaultdict(list)
        self.is_for_image = False

    def add(self, module: nn.Module, arguments: Arguments, named: Named) -> None:
        self.by_module[module].append(Call(arguments, named, self.is_for_image))


class _RecordingPunica:
    """A Punica wrapper for one layer, which sees just the calls in which an adapter would be applied."""

    def __init__(self, calls: _Calls, layer: nn.Module) -> None:
        self._add = partial(calls.add, layer, named={})

    def add_lora_linear(self, y: Tensor, x: Tensor, *_: object, **__: object) -> Tensor:
        # Only the shape, as an encoder's activations are large.
        self._add((x.to("meta"),))
        # Without a KV cache attention returns garbage, from which a router could pick invalid experts.
        return y.zero_()

    add_shrink = add_lora_linear

    def add_expand(self, y: Tensor, *_: object, **__: object) -> Tensor:
        return y.zero_()


def observe_calls(
    model: nn.Module, modules: Iterable[nn.Module], config: VllmConfig, device: torch.device
) -> dict[nn.Module, list[Call]]:
    """The calls of each of these modules. Layers of vLLM's LoRA classes need a Punica wrapper afterwards."""
    calls, takes_media = _Calls(), config.model_config.supports_multimodal_inputs
    with ExitStack() as hooks, torch.inference_mode(False), torch.no_grad():
        # On a GPU some of vLLM's operators would compile themselves for this one pass.
        hooks.enter_context(torch.compiler.set_stance("force_eager"))
        for module in modules:
            if isinstance(module, BaseLayerWithLoRA):
                module.set_mapping(_RecordingPunica(calls, module))
            else:
                hooks.enter_context(module.register_forward_pre_hook(calls.add, with_kwargs=True))
        with set_forward_context(None, config, num_tokens=TOKENS, skip_compiled=True):
            _run_on_tokens(model, config, device, embeds_first=takes_media)
        if takes_media and get_pp_group().is_first_rank:
            calls.is_for_image = True
            try:
                _run_on_image(model, config, device)
            except MODEL_ERRORS:
                log.warning("A trial image failed, so adapters cannot change the encoder.", exc_info=True)
    return calls.by_module


def _run_on_tokens(model: nn.Module, config: VllmConfig, device: torch.device, *, embeds_first: bool) -> None:
    """Calls the model as vLLM's model runners do when they profile it."""
    model_config, stages = config.model_config, get_pp_group()
    ids, positions = (
        torch.zeros(TOKENS, dtype=torch.int32, device=device),
        torch.arange(TOKENS, device=device),
    )
    inputs: Named = {"input_ids": ids, "inputs_embeds": None, "intermediate_tensors": None}
    if model_config.uses_mrope:
        positions = positions.repeat(model_config.mrope_num_dims, 1)
    if not stages.is_first_rank:
        inputs["intermediate_tensors"] = cast(SupportsPP, model).make_empty_intermediate_tensors(
            batch_size=TOKENS, dtype=cast(torch.dtype, model_config.dtype), device=device
        )
    elif embeds_first:
        no_image = torch.zeros(TOKENS, dtype=torch.bool, device=device)
        inputs["inputs_embeds"] = cast(SupportsMultiModal, model).embed_input_ids(
            ids, multimodal_embeddings=[], is_multimodal=no_image
        )
        inputs["input_ids"] = ids if requires_raw_input_tokens(model) else None
    hidden = model(positions=positions, **inputs)
    if stages.is_last_rank and model_config.runner_type != "pooling":
        cast(Callable[[Tensor], object], model.compute_logits)(hidden[:1])


def _run_on_image(model: nn.Module, config: VllmConfig, device: torch.device) -> None:
    processor = MULTIMODAL_REGISTRY.create_processor(config.model_config)
    if not processor.info.allowed_mm_limits.get("image"):
        return
    ids, media = image_prompt(processor)
    processed = processor(ids, processor.info.parse_mm_data(media))
    items = [("image", cast(MultiModalKwargsItem, item)) for item in processed["mm_kwargs"]["image"]]
    for _, _, inputs in group_and_batch_mm_kwargs(items, device=device):
        cast(SupportsMultiModal, model).embed_multimodal(**inputs)
