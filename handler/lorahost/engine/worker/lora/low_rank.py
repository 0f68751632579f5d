"""Where a linear layer keeps its slots' low-rank pairs, and how its calls reach them.

The stores for a GPU and for an image encoder are here. The language model on a CPU has `cpu.punica.LoRAPool`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from vllm.lora.layers import ColumnParallelLinearWithShardedLoRA, RowParallelLinearWithShardedLoRA
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from lorahost.engine import patch_table
from lorahost.engine.worker.cpu.packed_weight import PackedWeight
from lorahost.engine.worker.cpu.punica import CpuPunica, LoRAPool
from lorahost.engine.worker.lora.context import LoRAContext

Packed = TypeVar("Packed")
_Pairs = list[tuple[Tensor, Tensor] | None]


class PairStore(Protocol[Packed]):
    """One layer's pairs for every slot. The layer's outputs are cut into slices, each with its own pair."""

    def pack(self, a: Sequence[Tensor | None], b: Sequence[Tensor | None]) -> Packed:
        """For each slice, a [r, inputs] and b [outputs, r], or None."""

    def put(self, slot: int, packed: Packed | None) -> None: ...


class StackedPairs:
    """The matrices that vLLM's Punica kernels read, padded to the largest rank."""

    def __init__(self, layer: BaseLinearLayerWithLoRA, sizes: Sequence[int], context: LoRAContext) -> None:
        self._context = context
        rank = a_rows = int(context.lora_config.max_lora_rank)
        # With option.fully_sharded_loras, a rank has only its share of the rows of A, or of B.
        self._a_rows = self._b_rows = slice(None)
        if isinstance(layer, ColumnParallelLinearWithShardedLoRA):
            a_rows //= layer.tp_size
            self._a_rows = slice(layer.tp_rank * a_rows, (layer.tp_rank + 1) * a_rows)
        elif isinstance(layer, RowParallelLinearWithShardedLoRA):
            sizes = [sizes[0] // layer.tp_size]
            self._b_rows = slice(layer.tp_rank * sizes[0], (layer.tp_rank + 1) * sizes[0])
        self.sizes = tuple(sizes)
        self.a = tuple(self._zeros(a_rows, layer.input_size) for _ in sizes)
        self.b = tuple(self._zeros(size, rank) for size in sizes)

    def pack(self, a: Sequence[Tensor | None], b: Sequence[Tensor | None]) -> _Pairs:
        pin = self._context.for_engine
        return [
            None if left is None or right is None else (pin(left[self._a_rows]), pin(right[self._b_rows]))
            for left, right in zip(a, b, strict=True)
        ]

    def put(self, slot: int, packed: _Pairs | None) -> None:
        for index, stacks in enumerate(zip(self.a, self.b, strict=True)):
            pair = packed[index] if packed else None
            for half, stack in enumerate(stacks):
                fill_corner(stack[slot, 0], pair[half] if pair else None)

    def _zeros(self, *shape: int) -> Tensor:
        return self._context.reserve("linear", self._context.slots, 1, *shape)


def fill_corner(target: Tensor, matrices: Tensor | None) -> None:
    """Copies matrices into the top left of larger ones, and zeroes the rest."""
    target.zero_()
    if matrices is not None:
        target[..., : matrices.shape[-2], : matrices.shape[-1]].copy_(matrices, non_blocking=True)


class EncoderPairs:
    """The pairs of an image encoder's layer, and that layer's Punica wrapper.

    The encoder runs for one adapter at a time, and only for new images, so the pairs stay in host memory.
    """

    def __init__(self, context: LoRAContext) -> None:
        self._context = context
        # The last is the base's.
        self._slots: list[_Pairs | None] = [None] * (context.slots + 1)

    def pack(self, a: Sequence[Tensor | None], b: Sequence[Tensor | None]) -> _Pairs:
        pin = self._context.for_engine
        return [
            None if left is None or right is None else (pin(left), pin(right))
            for left, right in zip(a, b, strict=True)
        ]

    def put(self, slot: int, packed: _Pairs | None) -> None:
        self._slots[slot] = packed

    def add_lora_linear(
        self, y: Tensor, x: Tensor, _a: object, _b: object, _scale: float, sizes: list[int]
    ) -> Tensor:
        for pair, part in zip(
            self._slots[self._context.encoder_slot] or (), torch.split(y, sizes, -1), strict=False
        ):
            if pair:
                a, b = (half.to(x.device, non_blocking=True).float() for half in pair)
                part += x.float() @ a.T @ b.T
        return y


def attach_pairs(
    layer: BaseLinearLayerWithLoRA, sizes: Sequence[int], context: LoRAContext, *, in_encoder: bool
) -> PairStore[Any]:
    """Gives vLLM's layer these slices in place of its own, and returns where their pairs go."""
    store: EncoderPairs | LoRAPool | StackedPairs
    a: object
    b: object = None
    if in_encoder:
        store = a = EncoderPairs(context)
    elif context.cpu_punica:
        rank = context.lora_config.max_lora_rank
        store = a = LoRAPool(context.slots, rank, layer.input_size, sizes, context.dtype)
        _fuse_with_base(layer, store, context.cpu_punica)
    else:
        store = stacked = StackedPairs(layer, sizes, context)
        a, b, sizes = stacked.a, stacked.b, stacked.sizes
    layer.set_mapping(store if in_encoder else context.punica)
    for patch, value in zip(patch_table.LINEAR_SLICES, (len(sizes), tuple(sizes), a, b), strict=True):
        patch.apply_to(layer, value)
    return store


def _fuse_with_base(layer: BaseLinearLayerWithLoRA, pool: LoRAPool, punica: CpuPunica) -> None:
    """Makes one call of the base's product and the low-rank terms, where the layer does nothing between."""
    base = layer.base_layer
    weight = getattr(base, "cpu_linear", None)
    if (
        type(layer).apply is BaseLinearLayerWithLoRA.apply
        and type(base.quant_method) is UnquantizedLinearMethod
        and isinstance(weight, PackedWeight)
        and (weight.outputs, weight.inputs, weight.dtype)
        == (sum(pool.outputs), pool.a.shape[1], pool.a.dtype)
    ):
        patch_table.LINEAR_APPLY.apply_to(layer, partial(punica.linear, weight, pool))
