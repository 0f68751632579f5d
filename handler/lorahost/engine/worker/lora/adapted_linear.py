"""Adapters on one of vLLM's linear layers, which may hold several of transformers' projections."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear, RowParallelLinear

from lorahost.adapter_features import Feature
from lorahost.adapters.limits import SHARED_INPUT
from lorahost.engine import patch_table
from lorahost.engine.worker.cpu.punica import LoRAPool, PackedMatrices
from lorahost.engine.worker.lora.context import LoRAContext, ModuleTensors, SlotAssignment

_IDENTITY_ROWS = 512

_Matrices = Tensor | list[Tensor]


@dataclass
class _Packed:
    """One adapter's tensors for one linear layer."""

    # A and B, as the CPU's pool takes them or as vLLM's layer does: for a fused one, a list of each.
    low_rank: PackedMatrices | tuple[_Matrices, _Matrices] | None
    # Each projection's parts on this rank, kept until `vectors` is computed from them.
    members: list[ModuleTensors] | None
    vectors: ModuleTensors


class AdaptedLinear:
    """A linear layer with LoRA, DoRA, IA3 and biases.

    y = (1 + output_gain) * layer((1 + input_gain) * x) + shift, with the three looked up by slot.
    Gains are kept without the 1, which would cost a 16-bit type most of its precision.
    """

    def __init__(self, layer: BaseLinearLayerWithLoRA, context: LoRAContext) -> None:
        self._layer, self._base, self._context = layer, layer.base_layer, context
        self._sizes = list(layer.output_slices)
        self._is_row_parallel = isinstance(self._base, RowParallelLinear)
        self.shapes: list[tuple[int, ...]] = [(size, self._base.input_size) for size in self._full_sizes()]
        self.refused: dict[str, str] = {}
        if len(self._sizes) > 1:
            self.refused["input_scale"] = SHARED_INPUT
        self._pool = None
        if context.on_cpu:
            rank = context.lora_config.max_lora_rank
            self._pool = LoRAPool(context.slots, rank, layer.input_size, self._sizes, context.dtype)
            patch_table.CPU_STACKED_MATRICES.apply_to(layer, self._pool)

        self._vectors: ModuleTensors = {}
        self._bias = cast(Tensor | None, self._base.bias)
        self._has_bias = self._bias is not None
        scaling = Feature.DORA if context.has(Feature.DORA) else Feature.IA3
        if context.has(Feature.DORA, Feature.IA3):
            self._vectors["output_gain"] = context.per_slot(scaling, sum(self._sizes))
        if context.has(Feature.IA3) and not self.refused:
            self._vectors["input_gain"] = context.per_slot(Feature.IA3, layer.input_size)
        if context.has(Feature.BIAS) or (self._vectors and self._has_bias):
            self._vectors["shift"] = context.per_slot(
                Feature.BIAS if context.has(Feature.BIAS) else scaling, sum(self._sizes)
            )
        if context.has(Feature.DORA):
            self._squared_norms = self._measure_rows()
        if self._vectors:
            self._inner = layer.apply
            patch_table.LINEAR_APPLY.apply_to(layer, self.apply)

    def apply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        in_use, vectors = self._context.in_use, self._vectors
        slots = self._context.token_slots(x.shape[-2])
        scales = Feature.DORA in in_use or Feature.IA3 in in_use
        if Feature.IA3 in in_use and "input_gain" in vectors:
            x = torch.addcmul(x, x, vectors["input_gain"][slots])
        y: Tensor = self._inner(x, bias)
        if scales:
            y = torch.addcmul(y, y, vectors["output_gain"][slots])
        if Feature.BIAS in in_use or (scales and self._has_bias):
            y = y + vectors["shift"][slots]
        return y

    def pack(self, members: list[ModuleTensors]) -> _Packed:
        a, b = ([self._cast(own.get(part)) for own in members] for part in "ab")
        low_rank: PackedMatrices | tuple[_Matrices, _Matrices] | None = None
        if any(matrix is not None for matrix in a):
            if self._pool:
                low_rank = self._pool.pack(self._own_columns(a), self._own_rows(b))
            else:
                # vLLM takes None for a projection that has no pair, although its types do not say so.
                low_rank = cast(tuple[_Matrices, _Matrices], (a, b) if len(members) > 1 else (a[0], b[0]))
        plain = all(own.keys() <= {"a", "b"} for own in members)
        return _Packed(low_rank, None if plain else self._own_parts(members), {})

    def set_slot(self, assignment: SlotAssignment, packed: _Packed | None) -> None:
        low_rank = packed.low_rank if packed else None
        if self._pool:
            self._pool.put(assignment.slot, cast(PackedMatrices | None, low_rank))
        elif low_rank and not isinstance(low_rank, PackedMatrices):
            self._layer.set_lora(assignment.slot, *low_rank)
        else:
            self._layer.reset_lora(assignment.slot)
        if packed and packed.members:
            # Here rather than in `pack`, as it runs the base layer and talks to the other ranks.
            packed.vectors, packed.members = self._compute_gain_and_shift(packed.members), None
        for name, buffer in self._vectors.items():
            if packed and name in packed.vectors:
                buffer[assignment.slot].copy_(packed.vectors[name], non_blocking=True)
            else:
                buffer[assignment.slot].zero_()

    def _compute_gain_and_shift(self, members: list[ModuleTensors]) -> ModuleTensors:
        gain, shift = torch.zeros(2, sum(self._sizes), device=self._context.device)
        base_bias = self._through_base(torch.zeros(1, self._layer.input_size), self._bias)[0]
        vectors, start = {}, 0
        for own, size in zip(members, self._sizes, strict=True):
            own = {part: tensor.to(self._context.device, torch.float32) for part, tensor in own.items()}
            rows = slice(start, start := start + size)
            if "magnitude" in own:
                gain[rows] = own["magnitude"] / self._adapted_norms(own, rows) - 1
                # DoRA does not scale the base's bias, and IA3 does.
                if not self._base.skip_bias_add:
                    shift[rows] -= gain[rows] * base_bias[rows]
            elif "output_scale" in own:
                gain[rows] = own["output_scale"] - 1
                if self._base.skip_bias_add:
                    shift[rows] += gain[rows] * base_bias[rows]
            if "input_scale" in own:
                vectors["input_gain"] = own["input_scale"] - 1
            if "bias" in own:
                shift[rows] += own["bias"]
        vectors["output_gain"] = gain
        # The ranks' outputs are summed, so only one of them adds it.
        if not (self._is_row_parallel and self._layer.tp_rank):
            vectors["shift"] = shift
        return {name: vector.to("cpu", self._context.dtype) for name, vector in vectors.items()}

    def _adapted_norms(self, own: ModuleTensors, rows: slice) -> Tensor:
        """The row norms of W + b a, from |W|^2 + 2 W.(b a) + |b a|^2, so that W itself is never needed."""
        squares = self._squared_norms[rows].clone()
        if "a" in own:
            a, b = own["a"], own["b"]
            squares += (b * (2 * self._through_base(a)[:, rows].T + b @ (a @ a.T))).sum(1)
        if self._is_row_parallel and self._layer.tp_size > 1:
            squares = tensor_model_parallel_all_reduce(squares)
        return squares.clamp_min(1e-24).sqrt()

    def _measure_rows(self) -> Tensor:
        """The squared row norms of W. Passing an identity through the layer works however W is stored."""
        inputs = self._layer.input_size
        squares = self._context.reserve(Feature.DORA, sum(self._sizes), dtype=torch.float32)
        for start in range(0, inputs, _IDENTITY_ROWS):
            rows = torch.arange(start, min(start + _IDENTITY_ROWS, inputs))
            squares += self._through_base(rows[:, None] == torch.arange(inputs)).square().sum(0)
        return squares

    def _through_base(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        x = x.to(self._context.device, self._context.dtype).contiguous()
        y: Tensor = self._base.quant_method.apply(self._base, x, bias)
        return y.float()

    def _own_parts(self, members: list[ModuleTensors]) -> list[ModuleTensors]:
        own: list[ModuleTensors] = [{} for _ in members]
        for part in {part for member in members for part in member}:
            whole = [member.get(part) for member in members]
            if part in ("a", "input_scale"):
                cut = self._own_columns([t if t is None else t.view(-1, t.shape[-1]) for t in whole])
            else:
                cut = self._own_rows([t if t is None else t.view(len(t), -1) for t in whole])
            for parts, tensor in zip(own, cut, strict=True):
                if tensor is not None:
                    parts[part] = (tensor if part in ("a", "b") else tensor.flatten()).clone()
        return own

    def _own_columns(self, matrices: Sequence[Tensor | None]) -> list[Tensor | None]:
        return [matrix if matrix is None else self._layer.slice_lora_a(matrix) for matrix in matrices]

    def _own_rows(self, matrices: Sequence[Tensor | None]) -> list[Tensor | None]:
        if len(matrices) > 1:
            return list(self._layer.slice_lora_b(list(matrices)))
        return [matrix if matrix is None else self._layer.slice_lora_b(matrix) for matrix in matrices]

    def _cast(self, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else self._context.for_engine(tensor)

    def _full_sizes(self) -> list[int]:
        sizes = source_sizes(self._base)
        return sizes if len(self._sizes) > 1 else [sum(sizes)]


def source_sizes(layer: LinearBase) -> list[int]:
    """The rows of each projection in the checkpoint. vLLM's own count includes repeated key-value heads."""
    if isinstance(layer, QKVParallelLinear):
        copies = (1, layer.num_kv_head_replicas, layer.num_kv_head_replicas)
        return [size // count for size, count in zip(layer.output_sizes, copies, strict=True)]
    return list(getattr(layer, "output_sizes", None) or [layer.output_size])
