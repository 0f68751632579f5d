"""Puts adapted layers into a loaded model, and finds the one for each of transformers' modules."""

from functools import cache
from typing import Any

from vllm.lora.utils import from_layer, is_in_target_modules, replace_submodule
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from lorahost.engine.lora.batch import Batch, Site
from lorahost.engine.lora.experts import Experts
from lorahost.engine.lora.linear import Linear
from lorahost.engine.lora.norm import Norm, is_plain_norm
from lorahost.engine.lora.vocabulary import Embedding, Head
from lorahost.engine.names import Names


class Sites:
    def __init__(self, model: Any, batch: Batch) -> None:
        self._model, self._batch = model, batch
        self._names = Names(model)
        self._by_module: dict[int, Site] = {}
        self.head: Head | None = None
        self.find = cache(self._find)
        self._adapt_vocabulary()
        # An image encoder's rows are not the batch's tokens.
        within = tuple(model.get_mm_mapping().language_model) if hasattr(model, "get_mm_mapping") else ("",)
        layers: dict[int, Any] = {}
        for name, module in self._names.modules.items():
            if not name.startswith(within):
                continue
            if is_plain_norm(module) and id(module) not in self._by_module:
                self._by_module[id(module)] = Norm(module, batch)
            elif isinstance(module, (LinearBase, MoERunner)):
                if id(module) not in layers:
                    layers[id(module)] = self._adapt_layer(name, module)
                parent, _, leaf = name.rpartition(".")
                # A router is also a child of its experts, which may have been wrapped by now.
                replace_submodule(self._names.modules[parent], leaf, layers[id(module)])

    def _find(self, source_name: str) -> tuple[Site, int] | None:
        """The site, and which of its members that module is."""
        if source_name == self._batch.buffers.head:
            return (self.head, 0) if self.head else None
        place = self._names.find(source_name)
        site = self._by_module.get(id(self._names.modules[place.name])) if place else None
        if not (place and site):
            return None
        members = 1 if place.member is None else len(self._names.fused[place.name.rpartition(".")[2]])
        return (site, place.member or 0) if members == len(site.shapes) else None

    def _adapt_layer(self, name: str, module: Any) -> Any:
        batch, config = self._batch, self._batch.lora_config
        if not is_in_target_modules(name, config.target_modules, self._names.fused):
            return module
        is_mixture = isinstance(module, MoERunner)
        if is_mixture and batch.on_cpu:
            return module
        members = ["w1", "w3"] if is_mixture else self._names.fused.get(name.rpartition(".")[2], [])
        # On the CPU a `Pool` stands in for vLLM's padded matrices.
        layer = from_layer(module, 0 if batch.on_cpu else batch.slots, config, members, self._model.config)
        if layer is not module:
            layer.set_mapping(batch.punica)
            self._by_module[id(module)] = Experts(layer, batch) if is_mixture else Linear(layer, batch)
        return layer

    def _adapt_vocabulary(self) -> None:
        place = self._names.find(self._batch.buffers.embedding)
        embedding = self._names.modules[place.name] if place else None
        # A subclass may scale its output, and would not scale an adapter's.
        if type(embedding) is VocabParallelEmbedding:
            self._by_module[id(embedding)] = Embedding(embedding, self._batch)
        modules = list(self._model.modules())
        processors = [module for module in modules if type(module) is LogitsProcessor]
        weights = next((module for module in modules if isinstance(module, ParallelLMHead)), embedding)
        if len(processors) == 1 and isinstance(weights, VocabParallelEmbedding):
            self.head = Head(processors[0], weights, self._batch)
