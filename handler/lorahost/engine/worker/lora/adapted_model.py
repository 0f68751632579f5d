"""Puts adapted layers into a loaded model, and finds the one for each of transformers' modules."""

from functools import cache
from typing import Any

from vllm.lora.utils import from_layer, is_in_target_modules, replace_submodule
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from lorahost.engine.worker.lora.adapted_embedding_head import AdaptedEmbedding, AdaptedHead
from lorahost.engine.worker.lora.adapted_experts import AdaptedExperts
from lorahost.engine.worker.lora.adapted_linear import AdaptedLinear
from lorahost.engine.worker.lora.adapted_norm import AdaptedNorm, is_plain_norm
from lorahost.engine.worker.lora.context import AdaptedLayer, LoRAContext
from lorahost.engine.worker.module_map import VllmModuleMap


class AdaptedModel:
    def __init__(self, model: Any, context: LoRAContext) -> None:
        self._model, self._context = model, context
        self._names = VllmModuleMap(model)
        self._by_module: dict[int, AdaptedLayer] = {}
        self.head: AdaptedHead | None = None
        self.find = cache(self._find)
        self._adapt_vocabulary()
        # An image encoder's rows are not the batch's tokens.
        within = tuple(model.get_mm_mapping().language_model) if hasattr(model, "get_mm_mapping") else ("",)
        layers: dict[int, Any] = {}
        for name, module in self._names.modules.items():
            if not name.startswith(within):
                continue
            if is_plain_norm(module) and id(module) not in self._by_module:
                self._by_module[id(module)] = AdaptedNorm(module, context)
            elif isinstance(module, (LinearBase, MoERunner)):
                if id(module) not in layers:
                    layers[id(module)] = self._adapt_layer(name, module)
                parent, _, leaf = name.rpartition(".")
                # A router is also a child of its experts, which may have been wrapped by now.
                replace_submodule(self._names.modules[parent], leaf, layers[id(module)])

    def _find(self, source_name: str) -> tuple[AdaptedLayer, int] | None:
        """The site, and which of its members that module is."""
        if source_name == self._context.slot_config.head:
            return (self.head, 0) if self.head else None
        ref = self._names.find(source_name)
        site = self._by_module.get(id(self._names.modules[ref.name])) if ref else None
        if not (ref and site):
            return None
        members = 1 if ref.member is None else len(self._names.fused[ref.name.rpartition(".")[2]])
        return (site, ref.member or 0) if members == len(site.shapes) else None

    def _adapt_layer(self, name: str, module: Any) -> Any:
        context, config = self._context, self._context.lora_config
        if not is_in_target_modules(name, config.target_modules, self._names.fused):
            return module
        is_mixture = isinstance(module, MoERunner)
        if is_mixture and context.on_cpu:
            return module
        members = ["w1", "w3"] if is_mixture else self._names.fused.get(name.rpartition(".")[2], [])
        # On the CPU a `Pool` stands in for vLLM's padded matrices.
        layer = from_layer(
            module, 0 if context.on_cpu else context.slots, config, members, self._model.config
        )
        if layer is not module:
            layer.set_mapping(context.punica)
            self._by_module[id(module)] = (
                AdaptedExperts(layer, context) if is_mixture else AdaptedLinear(layer, context)
            )
        return layer

    def _adapt_vocabulary(self) -> None:
        ref = self._names.find(self._context.slot_config.embedding)
        embedding = self._names.modules[ref.name] if ref else None
        # A subclass may scale its output, and would not scale an adapter's.
        if type(embedding) is VocabParallelEmbedding:
            self._by_module[id(embedding)] = AdaptedEmbedding(embedding, self._context)
        modules = list(self._model.modules())
        processors = [module for module in modules if type(module) is LogitsProcessor]
        weights = next((module for module in modules if isinstance(module, ParallelLMHead)), embedding)
        if len(processors) == 1 and isinstance(weights, VocabParallelEmbedding):
            self.head = AdaptedHead(processors[0], weights, self._context)
