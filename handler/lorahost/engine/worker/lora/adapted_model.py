"""Puts adapted layers into a loaded model, and finds the one for each of transformers' modules."""

from functools import cache
from typing import NamedTuple, cast

from torch import nn
from vllm.lora.layers import BaseLayerWithLoRA, FusedMoEWithLoRA
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.lora.utils import from_layer, is_in_target_modules, replace_submodule
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from lorahost.engine.worker.lora.adapted_embedding_head import AdaptedEmbedding, AdaptedHead
from lorahost.engine.worker.lora.adapted_experts import AdaptedExperts
from lorahost.engine.worker.lora.adapted_linear import AdaptedLinear
from lorahost.engine.worker.lora.adapted_norm import AdaptedNorm, is_plain_norm
from lorahost.engine.worker.lora.context import AnyAdaptedLayer, LoRAContext
from lorahost.engine.worker.module_map import VllmModuleMap


class LayerMember(NamedTuple):
    """One of transformers' modules in the adapted model: its layer, and its place among the members."""

    layer: AnyAdaptedLayer
    member: int


class AdaptedModel:
    """All the layers of one rank that adapters can change."""

    def __init__(self, model: nn.Module, context: LoRAContext) -> None:
        self._model, self._context = model, context
        self._map = VllmModuleMap(model)
        # By the id() of vLLM's module.
        self._adapted: dict[int, AnyAdaptedLayer] = {}
        self.head: AdaptedHead | None = None
        self.find = cache(self._find)
        self._adapt_embedding_and_head()
        # Only the language model is adapted, as an image encoder's rows are not the batch's tokens.
        multimodal = getattr(model, "get_mm_mapping", None)
        prefixes = tuple(multimodal().language_model) if multimodal else ("",)
        wrapped: dict[int, nn.Module] = {}
        for name, module in self._map.modules.items():
            if not name.startswith(prefixes):
                continue
            if is_plain_norm(module) and id(module) not in self._adapted:
                self._adapted[id(module)] = AdaptedNorm(module, context)
            elif isinstance(module, (LinearBase, MoERunner)):
                if id(module) not in wrapped:
                    wrapped[id(module)] = self._wrap(name, module)
                parent, _, leaf = name.rpartition(".")
                # A router is also a child of its experts, which may have been wrapped by now.
                replace_submodule(self._map.modules[parent], leaf, wrapped[id(module)])

    def _find(self, source_name: str) -> LayerMember | None:
        """None if this rank does not have that module of transformers', or cannot adapt it."""
        if source_name == self._context.slot_config.head:
            return LayerMember(self.head, 0) if self.head else None
        ref = self._map.find(source_name)
        layer = self._adapted.get(id(self._map.modules[ref.name])) if ref else None
        if not (ref and layer):
            return None
        members = 1 if ref.member is None else len(self._map.fused[ref.name.rpartition(".")[2]])
        return LayerMember(layer, ref.member or 0) if members == len(layer.shapes) else None

    def _wrap(self, name: str, module: nn.Module) -> nn.Module:
        """The module inside vLLM's LoRA layer, or as it is if it is not to be adapted."""
        context, config = self._context, self._context.lora_config
        is_mixture = isinstance(module, MoERunner)
        if not is_in_target_modules(name, config.target_modules, self._map.fused) or (
            is_mixture and context.on_cpu
        ):
            return module
        members = ["w1", "w3"] if is_mixture else self._map.fused.get(name.rpartition(".")[2], [])
        # On the CPU a `LoRAPool` stands in for vLLM's padded matrices, so those get no slots.
        layer = from_layer(
            module, 0 if context.on_cpu else context.slots, config, members, self._model.config
        )
        if isinstance(layer, BaseLayerWithLoRA):
            layer.set_mapping(context.punica)
            self._adapted[id(module)] = (
                AdaptedExperts(cast(FusedMoEWithLoRA, layer), context)
                if is_mixture
                else AdaptedLinear(cast(BaseLinearLayerWithLoRA, layer), context)
            )
        return layer

    def _adapt_embedding_and_head(self) -> None:
        ref = self._map.find(self._context.slot_config.embedding)
        embedding = self._map.modules[ref.name] if ref else None
        # Not a subclass, which may scale its own output and would not scale an adapter's.
        if type(embedding) is VocabParallelEmbedding:
            self._adapted[id(embedding)] = AdaptedEmbedding(embedding, self._context)
        modules = list(self._model.modules())
        processors = [module for module in modules if type(module) is LogitsProcessor]
        head_module = next((module for module in modules if isinstance(module, ParallelLMHead)), embedding)
        if len(processors) == 1 and isinstance(head_module, VocabParallelEmbedding):
            self.head = AdaptedHead(processors[0], head_module, self._context)
