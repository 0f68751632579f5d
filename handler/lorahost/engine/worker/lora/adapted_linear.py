"""Adapters on one of vLLM's linear layers, which may hold several of transformers' projections."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from vllm.config import LoRAConfig
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.lora import layers
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.model_executor.layers.linear import ColumnParallelLinear, ReplicatedLinear, RowParallelLinear

from lorahost.adapter_features import Feature
from lorahost.adapters.limits import SHARED_INPUT
from lorahost.checkpoint.layout import Layout
from lorahost.engine import patch_table
from lorahost.engine.worker.lora.context import CannotAdapt, LoRAContext, ModuleTensors, SlotAssignment
from lorahost.engine.worker.lora.low_rank import attach_pairs
from lorahost.engine.worker.trace.loader import Placement

_IDENTITY_ROWS = 512
# Further apart than 8 bits reach at any one scale. As powers of two, they are exact at a scale of their own.
_PROBES = (1.0, 2.0**-8, 2.0**11)
_STATIC_SCALES = (
    "this base rounds a layer's inputs by fixed scales, so DoRA's norms of its weight cannot be measured"
)
# A layer with more slices is refused, as each reserves an A matrix in every slot.
_MOST_SLICES = 8
# By the `forward` that they stand in for: the usual class, and that for option.fully_sharded_loras.
_LORA_CLASSES: dict[object, tuple[type[BaseLinearLayerWithLoRA], ...]] = {
    ColumnParallelLinear.forward: (
        layers.ColumnParallelLinearWithLoRA,
        layers.ColumnParallelLinearWithShardedLoRA,
    ),
    RowParallelLinear.forward: (layers.RowParallelLinearWithLoRA, layers.RowParallelLinearWithShardedLoRA),
}


def wrap_linear(module: nn.Module, config: LoRAConfig, *, is_text: bool) -> BaseLinearLayerWithLoRA:
    """The module inside one of vLLM's LoRA layers, which has no slots until `AdaptedLinear` adds them."""
    is_linear = isinstance(module, (ColumnParallelLinear, RowParallelLinear, ReplicatedLinear))
    if is_linear and (classes := _LORA_CLASSES.get(type(module).forward)):
        kind = classes[config.fully_sharded_loras and is_text]
    elif is_linear and (isinstance(module, ReplicatedLinear) or module.tp_size == 1):
        # This class calls the module's own `forward`, whatever that does.
        kind = layers.ReplicatedLinearWithLoRA
    else:
        raise CannotAdapt(f"vLLM runs it as a {type(module).__name__}, for which it has no LoRA layer")
    layer = kind(cast(ReplicatedLinear, module))
    layer.create_lora_weights(0, config)
    return layer


@dataclass
class _Packed:
    """One adapter's tensors for one linear layer."""

    low_rank: object | None
    # Each slice's parts, kept until `vectors` is computed from them.
    members: list[ModuleTensors] | None
    vectors: ModuleTensors


class AdaptedLinear:
    """A linear layer with LoRA, DoRA, IA3 and biases. Each block of its placement is one slice.

    y = (1 + output_gain) * layer((1 + input_gain) * x) + shift, with the three looked up by slot.
    Gains are kept without the 1, which would cost a 16-bit type most of its precision.
    """

    def __init__(
        self,
        layer: BaseLinearLayerWithLoRA,
        placement: Placement,
        layout: Layout,
        context: LoRAContext,
        *,
        in_encoder: bool,
    ) -> None:
        self._layer, self._base, self._context = layer, layer.base_layer, context
        self._modules = [(block.source or "").removesuffix(".weight") for block in placement.blocks]
        self._rows = [_as_slice(block.rows) for block in placement.blocks]
        self._columns = _as_slice(placement.columns)
        self._sizes = [len(block.rows) for block in placement.blocks]
        self._is_row_parallel = isinstance(self._base, RowParallelLinear)
        self._bias = cast(Tensor | None, self._base.bias)
        self._has_bias = self._bias is not None
        self.refused = self._check(placement, layout)
        self._slots = context.encoder_slots if in_encoder else context.token_slots
        self._pairs = attach_pairs(layer, self._sizes, context, in_encoder=in_encoder)

        self._vectors: ModuleTensors = {}
        scaling = Feature.DORA if context.has(Feature.DORA) else Feature.IA3
        if context.has(Feature.DORA, Feature.IA3):
            self._vectors["output_gain"] = context.per_slot(scaling, sum(self._sizes))
        if context.has(Feature.IA3) and "input_scale" not in self.refused:
            self._vectors["input_gain"] = context.per_slot(Feature.IA3, layer.input_size)
        if context.has(Feature.BIAS) or (self._vectors and self._has_bias):
            self._vectors["shift"] = context.per_slot(
                Feature.BIAS if context.has(Feature.BIAS) else scaling, sum(self._sizes)
            )
        if context.has(Feature.DORA) and self._keeps_single_inputs():
            self._squared_norms = self._measure_rows()
        elif context.has(Feature.DORA):
            self.refused["magnitude"] = _STATIC_SCALES
        if self._vectors:
            self._inner = layer.apply
            patch_table.LINEAR_APPLY.apply_to(layer, self.apply)

    def _check(self, placement: Placement, layout: Layout) -> dict[str, str]:
        """Returns the parts that cannot be applied here, with the reason, or refuses the whole layer."""
        specs = [layout.modules[name] for name in self._modules if name]
        outputs = getattr(self._base, "output_size_per_partition", self._base.output_size)
        if placement.shape != (outputs, self._layer.input_size):
            raise CannotAdapt("its quantised form has another shape in vLLM")
        if len(self._sizes) > _MOST_SLICES:
            raise CannotAdapt("vLLM interleaves its rows with those of other layers")
        inputs = len(placement.columns) * (self._layer.tp_size if self._is_row_parallel else 1)
        if any(spec.shape[1] != inputs for spec in specs) or int(placement.columns.min()) < 0:
            raise CannotAdapt("vLLM pads its inputs, or shares them out among several layers")
        refused = {"input_scale": SHARED_INPUT} if len(set(self._modules)) > 1 else {}
        if any(spec.has_bias for spec in specs) and not self._has_bias:
            refused["output_scale"] = "vLLM adds this layer's bias elsewhere, where IA3 cannot scale it"
        return refused

    def apply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        in_use, vectors = self._context.in_use, self._vectors
        slots = self._slots(x.shape[-2])
        scales = Feature.DORA in in_use or Feature.IA3 in in_use
        if Feature.IA3 in in_use and "input_gain" in vectors:
            x = torch.addcmul(x, x, vectors["input_gain"][slots])
        y: Tensor = self._inner(x, bias)
        if scales:
            y = torch.addcmul(y, y, vectors["output_gain"][slots])
        if Feature.BIAS in in_use or (scales and self._has_bias):
            y = y + vectors["shift"][slots]
        return y

    def pack(self, modules: dict[str, ModuleTensors]) -> _Packed:
        members = [
            {
                part: tensor[..., self._columns] if part in ("a", "input_scale") else tensor[rows]
                for part, tensor in modules.get(name, {}).items()
            }
            for name, rows in zip(self._modules, self._rows, strict=True)
        ]
        a, b = (
            [own[part].to(self._context.dtype) if part in own else None for own in members] for part in "ab"
        )
        low_rank = self._pairs.pack(a, b) if any(matrix is not None for matrix in a) else None
        if all(own.keys() <= {"a", "b"} for own in members):
            return _Packed(low_rank, None, {})
        return _Packed(low_rank, [{part: own[part].clone() for part in own} for own in members], {})

    def set_slot(self, assignment: SlotAssignment, packed: _Packed | None) -> None:
        self._pairs.put(assignment.slot, packed.low_rank if packed else None)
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

    def _keeps_single_inputs(self) -> bool:
        """Whether a row with one input that is not zero comes out in proportion, as `_measure_rows` needs."""
        identity = torch.eye(8, self._layer.input_size, device=self._context.device)
        first, *others = (self._through_base(identity * value) / value for value in _PROBES)
        return all(bool((other - first).norm() <= 0.01 * first.norm()) for other in others)

    def _measure_rows(self) -> Tensor:
        """The squared row norms of W. Passing an identity through the layer works however W is stored."""
        inputs = torch.arange(self._layer.input_size, device=self._context.device)
        squares = self._context.reserve(Feature.DORA, sum(self._sizes), dtype=torch.float32)
        for rows in torch.split(inputs, _IDENTITY_ROWS):
            squares += self._through_base(rows[:, None] == inputs).square().sum(0)
        return squares

    def _through_base(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        x = x.to(self._context.device, self._context.dtype).contiguous()
        y: Tensor = self._base.quant_method.apply(self._base, x, bias)
        return y.float()


def _as_slice(indices: Tensor) -> Tensor | slice:
    """A slice where they are consecutive, as indexing with one copies nothing."""
    start = int(indices[0])
    return slice(start, start + len(indices)) if bool((indices.diff() == 1).all()) else indices
