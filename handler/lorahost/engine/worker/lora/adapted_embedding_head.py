"""The embedding and the head: a low-rank term, then the rows or whole matrix that an adapter replaces."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from lorahost.adapter_features import Feature
from lorahost.engine import patch_table
from lorahost.engine.worker.cpu.linear import lacks_kernels, widened_linear
from lorahost.engine.worker.cpu.punica import LoRAPool, PackedMatrices
from lorahost.engine.worker.lora.context import LoRAContext, ModuleTensors, SlotAssignment
from lorahost.engine.worker.lora.low_rank import fill_corner

# vLLM's limit for its kernels
_LARGEST_GPU_VOCABULARY = 258_048


_Pair = tuple[Tensor, Tensor]
_LowRank = TypeVar("_LowRank")


class _Packed(NamedTuple, Generic[_LowRank]):
    """One adapter's low-rank pair for the embedding or the head, and the rows or matrix that it replaces."""

    low_rank: _LowRank | None
    replaced: ModuleTensors


class _Replacements:
    """The rows and whole matrices that adapters replace. A matrix is large, so few slots have one."""

    def __init__(self, context: LoRAContext, hidden: int) -> None:
        self._context, slot_config = context, context.slot_config
        self.size = slot_config.vocab_size + slot_config.token_rows
        self.enabled = context.has(Feature.TOKENS)
        if self.enabled:
            count = max(1, slot_config.token_rows)
            self.rows = context.per_slot(Feature.TOKENS, count, hidden)
            # Ascending. Unused places name the id after the last, which no token has.
            self.ids = context.per_slot(Feature.TOKENS, count, fill=self.size, dtype=torch.long)
        if context.has(Feature.VOCABULARY):
            self.matrices = context.reserve(
                Feature.VOCABULARY, slot_config.vocabulary_slots, self.size, hidden
            )
            self.matrix_of = context.per_slot(Feature.VOCABULARY, fill=-1, dtype=torch.long)

    def pack(self, parts: ModuleTensors) -> ModuleTensors:
        floats = {name: self._context.for_engine(parts[name]) for name in parts.keys() & {"rows", "weight"}}
        return floats | {name: parts[name].clone() for name in parts.keys() & {"row_ids"}}

    def set_slot(self, assignment: SlotAssignment, parts: ModuleTensors) -> None:
        if self.enabled:
            self.ids[assignment.slot].fill_(self.size)
        if "rows" in parts:
            self.ids[assignment.slot, : len(parts["rows"])].copy_(parts["row_ids"], non_blocking=True)
            self.rows[assignment.slot, : len(parts["rows"])].copy_(parts["rows"], non_blocking=True)
        if self._context.has(Feature.VOCABULARY):
            self.matrix_of[assignment.slot] = -1
        if "weight" in parts and assignment.vocabulary_slot is not None:
            self.matrix_of[assignment.slot] = assignment.vocabulary_slot
            self.matrices[assignment.vocabulary_slot, : len(parts["weight"])].copy_(parts["weight"], True)


class AdaptedEmbedding:
    """The token embedding, with LoRA and with the rows or the whole matrix that an adapter replaces."""

    def __init__(self, module: VocabParallelEmbedding, rank: int, context: LoRAContext) -> None:
        self._context = context
        self.refused: dict[str, str] = {}
        self._replacements = _Replacements(context, module.embedding_dim)
        # A CPU keeps each adapter's own pair, and a GPU all slots' A and B, padded to `rank`.
        self._pairs: list[_Pair | None] = [None] * context.slots
        self._stacks: _Pair | None = None
        if rank and not context.on_cpu:
            self._stacks = (
                context.reserve("embedding", context.slots, context.slot_config.vocab_size, rank),
                context.reserve("embedding", context.slots, 1, module.embedding_dim, rank),
            )
        # The module stays in place, as some models also use it as their head.
        self._look_up: Callable[[Tensor], Tensor] = module.forward
        patch_table.EMBEDDING_FORWARD.apply_to(module, self.forward)

    def forward(self, ids: Tensor) -> Tensor:
        # Models that vLLM takes from transformers pass a batch of one.
        return self._embed(ids) if ids.ndim == 1 else self._embed(ids[0])[None]

    def _embed(self, ids: Tensor) -> Tensor:
        context, replaced = self._context, self._replacements
        known = ids.clamp_max(context.slot_config.vocab_size - 1) if replaced.enabled else ids
        y: Tensor = self._look_up(known)
        if self._stacks is not None:
            a, b = self._stacks
            # Each token's offset is that of its slot's A matrix.
            offsets = context.punica._embeddings_indices[: ids.shape[0]]
            context.punica.add_lora_embedding(y, nn.functional.embedding(known + offsets, a.flatten(0, 1)), b)
        if context.cpu_punica is not None:
            context.cpu_punica.add_lora_rows(y, known, self._pairs)
        if Feature.TOKENS in context.in_use:
            slots = context.token_slots(ids.shape[0])
            found, row = (replaced.ids[slots] == ids[:, None]).max(1)
            y = torch.where(found[:, None], replaced.rows[slots, row], y)
        if Feature.VOCABULARY in context.in_use:
            matrix = replaced.matrix_of[context.token_slots(ids.shape[0])]
            y = torch.where(matrix[:, None] >= 0, replaced.matrices[matrix, ids], y)
        return y

    def pack(self, modules: dict[str, ModuleTensors]) -> _Packed[_Pair]:
        (parts,) = modules.values()
        pair = None
        if "a" in parts:
            a, b = parts["a"].T, parts["b"].T if self._context.on_cpu else parts["b"]
            pair = self._context.for_engine(a.contiguous()), self._context.for_engine(b.contiguous())
        return _Packed(pair, self._replacements.pack(parts))

    def set_slot(self, assignment: SlotAssignment, packed: _Packed[_Pair] | None) -> None:
        pair, replaced = packed or (None, {})
        self._replacements.set_slot(assignment, replaced)
        if self._stacks is None:
            self._pairs[assignment.slot] = pair
        else:
            _fill_slot(self._stacks, assignment.slot, pair)


class AdaptedHead:
    """The language-model head, with LoRA, replaced rows or matrix, and each adapter's own vocabulary size."""

    def __init__(
        self, processor: LogitsProcessor, module: VocabParallelEmbedding, rank: int, context: LoRAContext
    ) -> None:
        self._context = context
        size, hidden = context.slot_config.vocab_size, module.embedding_dim
        self.refused: dict[str, str] = {}
        if getattr(module, "bias", None) is not None:
            self.refused = dict.fromkeys(("rows", "weight"), "rows of a head with a bias cannot be replaced")
        self._replacements = _Replacements(context, hidden)
        self._pool: LoRAPool | None = None
        self._stacks: _Pair | None = None
        self._linear = (
            widened_linear if context.on_cpu and lacks_kernels(context.dtype) else nn.functional.linear
        )
        if context.on_cpu:
            self._pool = LoRAPool(
                context.slots, context.lora_config.max_lora_rank, hidden, [size], context.dtype
            )
        elif size > _LARGEST_GPU_VOCABULARY:
            self.refused["a"] = f"vLLM's kernels take no head of over {_LARGEST_GPU_VOCABULARY:,} tokens"
        elif rank:
            self._stacks = (
                context.reserve("embedding", context.slots, 1, rank, hidden),
                context.reserve("embedding", context.slots, 1, size, rank),
            )
        self._processor, self._base_logits = processor, processor._get_logits
        patch_table.HEAD_LOGITS.apply_to(processor, self.logits)
        if self._replacements.enabled:
            self._limits = context.per_slot(Feature.TOKENS, 1, fill=size, dtype=torch.long)
            self._all_ids = torch.arange(self._replacements.size, device=context.device)
            self._capped_logits = processor.forward
            patch_table.HEAD_FORWARD.apply_to(processor, self.mask_other_tokens)

    def logits(self, hidden: Tensor, *head: Any) -> Tensor | None:
        """The logits before the model caps or scales them. None on ranks that do not gather them."""
        context, replaced = self._context, self._replacements
        context.align_head(hidden)
        y: Tensor | None = (self._base_logits if self._stacks is None else self._with_low_rank)(hidden, *head)
        if y is None:
            return None
        if self._pool and context.cpu_punica is not None:
            context.cpu_punica.add_lora_logits(y, hidden, self._pool)
        if replaced.enabled:
            y = self._replace_rows(y, hidden)
        if replaced.enabled or not self._pool or any(self._pool.ranks):
            # Infinities become NaN, which vLLM reports for that request. It would sample from infinities.
            y.nan_to_num_(torch.nan, torch.nan, torch.nan)
        return y

    def _with_low_rank(
        self, hidden: Tensor, module: VocabParallelEmbedding, bias: Tensor | None = None, *_: object
    ) -> Tensor | None:
        """vLLM's own steps, with the low-rank term added while the logits are still padded and contiguous."""
        y: Tensor | None = self._processor._apply_head(module, hidden, bias)
        if module.tp_size > 1:
            y = self._processor._gather_logits(cast(Tensor, y))
        if y is None:
            return None
        self._context.punica.add_lora_logits(y, hidden, *cast(_Pair, self._stacks), 1.0)
        return y[:, : self._context.slot_config.vocab_size]

    def _replace_rows(self, y: Tensor, hidden: Tensor) -> Tensor:
        context, replaced = self._context, self._replacements
        slots = context.head_slots(hidden.shape[0])
        # One column more, where the unused places of `replaced.ids` land.
        y = nn.functional.pad(y, (0, replaced.size + 1 - y.shape[1]))
        if Feature.TOKENS in context.step_features:
            by_slot = (hidden @ replaced.rows.flatten(0, 1).T).view(-1, *replaced.ids.shape)
            own = by_slot[torch.arange(hidden.shape[0], device=hidden.device), slots]
            y.scatter_(1, replaced.ids[slots], own.to(y.dtype))
        y = y[:, :-1]
        if Feature.VOCABULARY in context.step_features:
            for index in range(context.slot_config.vocabulary_slots):
                whole = self._linear(hidden, replaced.matrices[index], None)
                y = torch.where(replaced.matrix_of[slots, None] == index, whole.to(y.dtype), y)
        return y

    def mask_other_tokens(self, *arguments: Any, **named: Any) -> Tensor | None:
        """Masks ids outside each request's vocabulary. Runs after soft-capping, which makes -inf finite."""
        y: Tensor | None = self._capped_logits(*arguments, **named)
        if y is None:
            return None
        return y.masked_fill_(self._all_ids >= self._limits[self._context.head_slots(y.shape[0])], -torch.inf)

    def set_vocab_size(self, slot: int, vocab_size: int) -> None:
        if self._replacements.enabled:
            self._limits[slot] = vocab_size

    def pack(self, modules: dict[str, ModuleTensors]) -> _Packed[PackedMatrices | _Pair]:
        (parts,) = modules.values()
        pair: PackedMatrices | _Pair | None = None
        if "a" in parts:
            a, b = (self._context.for_engine(parts[name]) for name in "ab")
            pair = self._pool.pack([a], [b]) if self._pool else (a, b)
        return _Packed(pair, self._replacements.pack(parts))

    def set_slot(self, assignment: SlotAssignment, packed: _Packed[PackedMatrices | _Pair] | None) -> None:
        pair, replaced = packed or (None, {})
        self._replacements.set_slot(assignment, replaced)
        if self._pool:
            self._pool.put(assignment.slot, cast(PackedMatrices | None, pair))
        elif self._stacks:
            _fill_slot(self._stacks, assignment.slot, cast(_Pair | None, pair))


def _fill_slot(stacks: _Pair, slot: int, pair: _Pair | None) -> None:
    for stack, matrix in zip(stacks, pair or (None, None), strict=True):
        fill_corner(stack[slot], matrix)
