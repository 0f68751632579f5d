"""Puts adapted layers into a loaded model, wherever the loader's trace and a forward pass prove them right.

One of transformers' modules is adapted only if the loader moves its weight unchanged, and every layer that
it lands in is called, on one row for each token. Any other is refused, with the reason.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.lora.layers import LoRAMapping
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from lorahost.adapters.reservation import is_targeted
from lorahost.engine.messages import LayerReport
from lorahost.engine.worker.lora.adapted_embedding_head import AdaptedEmbedding, AdaptedHead
from lorahost.engine.worker.lora.adapted_experts import AdaptedExperts, wrap_experts
from lorahost.engine.worker.lora.adapted_linear import AdaptedLinear, wrap_linear
from lorahost.engine.worker.lora.adapted_norm import AdaptedNorm
from lorahost.engine.worker.lora.context import AnyAdaptedLayer, CannotAdapt, LoRAContext
from lorahost.engine.worker.trace.calls import TOKENS, Call, observe_calls
from lorahost.engine.worker.trace.loader import MODEL_ERRORS, Placement, trace_loader

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Candidate:
    """One of vLLM's modules that holds weights of transformers' modules, before it is seen to be called."""

    members: list[str]
    watched: nn.Module
    adapt: Callable[[list[Call]], AnyAdaptedLayer]
    # Takes out again whatever was put into the model to watch it.
    undo: Callable[[], None] = lambda: None


class AdaptedModel:
    """All the layers of one rank that adapters can change."""

    def __init__(self, model: nn.Module, config: VllmConfig, context: LoRAContext) -> None:
        self._context = context
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._names: dict[nn.Module, list[str]] = defaultdict(list)
        for name, module in self._modules.items():
            self._names[module].append(name)
        # By the name of transformers' module. One that the loader splits or copies may have several.
        self.layers: dict[str, list[AnyAdaptedLayer]] = {}
        self.head: AdaptedHead | None = None
        self._uncalled: set[str] = set()
        self._refused: dict[str, str] = {}
        self._trace = trace_loader(config)
        self._layout = self._trace.layout
        if self._trace.failure:
            self._refuse_all(f"vLLM's loader for this model could not be traced ({self._trace.failure})")
            return
        candidates = list(self._candidates())
        # A GPU's experts read the step's slots even in the trial pass.
        context.begin_step(LoRAMapping((0,) * TOKENS, (0,)))
        try:
            calls = observe_calls(model, {one.watched for one in candidates}, config, context.device)
        except MODEL_ERRORS as error:
            log.warning("A trial pass through this model failed.", exc_info=True)
            self._refuse_all(f"a trial pass through this model failed ({type(error).__name__}: {error})")
            calls = {}
        for candidate in candidates:
            self._adapt(candidate, calls.get(candidate.watched, []))

    def report(self) -> LayerReport:
        in_part = dict.fromkeys(
            self._uncalled & self.layers.keys(), "vLLM uses a part of it without calling it"
        )
        reserved = dict(self._context.reserved_bytes)
        return LayerReport(list(self.layers), list(self._uncalled), in_part | self._refused, reserved)

    def _refuse_all(self, reason: str) -> None:
        self._refused = dict.fromkeys(self._layout.modules, reason)

    @contextmanager
    def _refusing(self, members: list[str]) -> Iterator[None]:
        try:
            yield
        except CannotAdapt as reason:
            self._refused |= dict.fromkeys(members, str(reason))

    def _adapt(self, candidate: _Candidate, calls: list[Call]) -> None:
        layer = None
        if not calls:
            self._uncalled.update(candidate.members)
        else:
            with self._refusing(candidate.members):
                if len({call.is_for_image for call in calls}) > 1:
                    raise CannotAdapt("vLLM calls it both for images and for tokens")
                layer = candidate.adapt(calls)
        if layer is None:
            candidate.undo()
            return
        for name in candidate.members:
            self.layers.setdefault(name, []).append(layer)
            self._refused |= {f"{name}:{part}": reason for part, reason in layer.refused.items()}

    def _candidates(self) -> Iterator[_Candidate]:
        seen: set[Placement] = set()
        for name, spec in self._layout.modules.items():
            leaves = ("gate_up_proj", "down_proj") if spec.kind == "experts" else ("weight",)
            source = self._layout.embedding if spec.kind == "head" and self._layout.tied else name
            found = [self._trace.placements.get(f"{source}.{leaf}", []) for leaf in leaves]
            is_wanted = spec.is_text or self._context.slot_config.takes_images
            if spec.kind == "other" or not (is_wanted or found[0]):
                continue
            with self._refusing([name]):
                if any(f"{source}.{leaf}" in self._trace.changed for leaf in leaves):
                    raise CannotAdapt(
                        "vLLM computes with its weight while loading, rather than only placing it"
                    )
                if spec.kind in ("embedding", "head"):
                    yield from self._embedding_or_head(name, found[0])
                elif spec.kind == "norm":
                    yield from map(partial(self._norm, name), found[0])
                elif not is_targeted(name, self._context.lora_config.target_modules):
                    continue
                elif spec.kind == "experts":
                    yield from self._experts(name, *found)
                else:
                    for placement in (one for one in found[0] if one not in seen):
                        candidate = self._linear(placement)
                        seen.add(placement)
                        yield candidate

    def _owners(self, placement: Placement) -> list[nn.Module]:
        """The modules of the real model that have this parameter."""
        names = [name.rpartition(".")[0] for name in placement.names]
        if not all(name in self._modules for name in names):
            raise CannotAdapt("vLLM builds other layers for its quantised form")
        return list(dict.fromkeys(self._modules[name] for name in names))

    def _owner(self, placement: Placement) -> nn.Module:
        owner, *others = self._owners(placement)
        if others or not placement.names[0].endswith(".weight"):
            raise CannotAdapt("vLLM keeps its weight outside a layer of its own")
        return owner

    def _put(self, original: nn.Module, module: nn.Module) -> None:
        """Puts a module in every place where the model had `original`."""
        for name in self._names[original]:
            parent, _, leaf = name.rpartition(".")
            self._modules[parent].register_module(leaf, module)

    def _linear(self, placement: Placement) -> _Candidate:
        sources = dict.fromkeys(block.source for block in placement.blocks if block.source)
        members, module = [source.removesuffix(".weight") for source in sources], self._owner(placement)
        specs = [self._layout.modules.get(name) for name in members]
        if not all(spec and spec.kind == "linear" for spec in specs):
            raise CannotAdapt("vLLM keeps its weight together with other values")
        layer = wrap_linear(
            module, self._context.lora_config, is_text=self._layout.modules[members[0]].is_text
        )
        self._put(module, layer)

        def adapt(calls: list[Call]) -> AdaptedLinear:
            _require_token_rows(calls)
            return AdaptedLinear(
                layer, placement, self._layout, self._context, in_encoder=calls[0].is_for_image
            )

        return _Candidate(members, layer, adapt, partial(self._put, module, module))

    def _norm(self, name: str, placement: Placement) -> _Candidate:
        module, biases = self._owner(placement), self._trace.placements.get(f"{name}.bias", [])
        own_bias = placement.names[0].removesuffix("weight") + "bias"
        is_traced = (
            len(biases) == 1 and own_bias in biases[0].names and f"{name}.bias" not in self._trace.changed
        )
        bias = biases[0] if is_traced else None
        return _Candidate(
            [name], module, lambda calls: AdaptedNorm(module, placement, bias, calls, self._context)
        )

    def _experts(self, name: str, w13: list[Placement], w2: list[Placement]) -> Iterator[_Candidate]:
        if not (w13 or w2) or not self._context.slot_config.expert_rank:
            return
        owners = {owner for placement in (*w13, *w2) for owner in self._owners(placement)}
        runners = [
            one for one in self._names if isinstance(one, MoERunner) and {one.routed_experts} == owners
        ]
        if not len(w13) == len(w2) == len(runners) == 1:
            raise CannotAdapt("vLLM does not run these experts with its fused kernels")
        layer, shape = wrap_experts(runners[0], self._context), self._layout.modules[name].shape

        def adapt(calls: list[Call]) -> AdaptedExperts:
            _require_token_rows(calls, images=False)
            experts = AdaptedExperts(runners[0], layer, w13[0], w2[0], shape, self._context)
            self._put(runners[0], layer or runners[0])
            return experts

        yield _Candidate([name], runners[0], adapt)

    def _embedding_or_head(self, name: str, placements: list[Placement]) -> Iterator[_Candidate]:
        # A tied pair shares one parameter, or has a copy each.
        modules = {owner: placement for placement in placements for owner in self._owners(placement)}
        if not all(_is_in_order(module, placement) for module, placement in modules.items()):
            raise CannotAdapt("vLLM keeps it in a layer of another kind, or reorders it")
        is_wanted = is_targeted(name, self._context.lora_config.target_modules)
        rank = self._context.slot_config.embedding_rank if is_wanted else 0
        if name == self._layout.embedding:
            for module in modules:
                if type(module).forward is VocabParallelEmbedding.forward:
                    yield _Candidate([name], module, partial(self._embedding, module, rank))
        elif modules:
            for processor in (one for one in self._names if type(one) is LogitsProcessor):
                yield _Candidate([name], processor, partial(self._head, processor, list(modules), rank))

    def _embedding(self, module: nn.Module, rank: int, calls: list[Call]) -> AdaptedEmbedding:
        if any(call.input.shape not in _TOKEN_ROWS for call in calls):
            raise CannotAdapt(_NOT_BY_TOKEN)
        return AdaptedEmbedding(cast(VocabParallelEmbedding, module), rank, self._context)

    def _head(
        self, processor: nn.Module, holders: list[nn.Module], rank: int, calls: list[Call]
    ) -> AdaptedHead:
        module = calls[0].arguments[0]
        if len(calls) > 1 or module not in holders or self.head:
            raise CannotAdapt("vLLM computes the logits from other weights too")
        self.head = AdaptedHead(cast(LogitsProcessor, processor), module, rank, self._context)
        return self.head


_TOKEN_ROWS = ((TOKENS,), (1, TOKENS))
_NOT_BY_TOKEN = "vLLM calls it on other rows than one for each token"


def _require_token_rows(calls: list[Call], *, images: bool = True) -> None:
    for call in calls:
        if not ((images and call.is_for_image) or call.input.shape[:-1] in _TOKEN_ROWS):
            raise CannotAdapt(_NOT_BY_TOKEN)


def _is_in_order(module: nn.Module, placement: Placement) -> bool:
    """Whether it is vLLM's layer for a vocabulary, and holds its own share of the rows as they were."""
    if not isinstance(module, VocabParallelEmbedding):
        return False
    share = torch.arange(module.shard_indices.org_vocab_start_index, module.shard_indices.org_vocab_end_index)
    in_order = torch.equal(placement.columns, torch.arange(module.embedding_dim))
    return in_order and torch.equal(placement.blocks[0].rows, share)
