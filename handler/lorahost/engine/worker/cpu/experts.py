"""Experts with adapters on a CPU. vLLM's kernel keeps the base's tokens; an adapter's are computed here."""

from collections.abc import Callable
from functools import cache
from itertools import product
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional
from vllm._custom_ops import cpu_prepack_moe_weight
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from lorahost.engine import patch_table
from lorahost.engine.worker.cpu.punica import CpuPunica

# a [experts, r, inputs] and b [experts, outputs, r], for each half of w13 and then for w2.
ExpertPairs = list[tuple[Tensor, Tensor]]


def _gpt_oss_swiglu(x: Tensor) -> Tensor:
    gate, up = x[:, ::2].clamp(max=7.0), x[:, 1::2].clamp(-7.0, 7.0)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


def _gated(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1]


_ACTIVATIONS = {
    MoEActivation.SILU: _gated(functional.silu),
    MoEActivation.GELU: _gated(functional.gelu),
    MoEActivation.GELU_TANH: _gated(lambda x: functional.gelu(x, approximate="tanh")),
    MoEActivation.SWIGLUOAI: _gpt_oss_swiglu,
}


class UnknownKernel(Exception):
    """Says that what the kernel computes for these experts cannot be reproduced."""


class CpuExperts:
    """One layer's experts, computed in torch from the weights as vLLM's kernel has packed them."""

    def __init__(self, experts: RoutedExperts, punica: CpuPunica, slots: int) -> None:
        self._experts, self._punica = experts, punica
        self.pairs: list[ExpertPairs | None] = [None] * slots
        kernel = getattr(getattr(experts.quant_method, "moe_kernel", None), "fused_experts", None)
        isa, weight = getattr(kernel, "isa", None), getattr(experts, "w2_weight", None)
        if (
            not isa
            or weight is None
            or experts.activation not in _ACTIVATIONS
            or experts.expert_map is not None
        ):
            raise UnknownKernel("on a CPU they must be unquantised, and not expert-parallel")
        if weight.shape[2] != experts.moe_config.intermediate_size_per_partition:
            raise UnknownKernel("on a CPU their size on each rank must be a multiple of 32")
        self._tile = _find_tile(isa, weight.dtype)
        self._kernel = cast(Callable[..., Tensor], experts.forward_modular)
        self._check_against_kernel(weight)
        patch_table.CPU_EXPERTS.apply_to(experts, self.forward)

    def forward(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: object) -> Tensor:
        runs = [(run, pairs) for run in self._punica.tokens.runs if (pairs := self.pairs[run.slot])]
        if not runs:
            return self._kernel(x, topk_weights, topk_ids, **shared)
        y, rest = torch.empty_like(x), torch.ones(len(x), dtype=torch.bool)
        for (_, start, stop), pairs in runs:
            y[start:stop] = self._compute(
                x[start:stop], topk_weights[start:stop], topk_ids[start:stop], pairs
            )
            rest[start:stop] = False
        if rest.any():
            y[rest] = self._kernel(x[rest], topk_weights[rest], topk_ids[rest], **shared)
        return y

    def _compute(self, x: Tensor, weights: Tensor, ids: Tensor, pairs: ExpertPairs | None) -> Tensor:
        weighs_inputs, y = self._experts.apply_router_weight_on_input, torch.zeros(x.shape)
        for expert in ids.unique().tolist():  # type: ignore[no-untyped-call]
            tokens, places = (ids == expert).nonzero().unbind(1)
            weight = weights[tokens, places, None].float()
            own = x[tokens].float() * (weight if weighs_inputs else 1)
            inner = _ACTIVATIONS[self._experts.activation](
                self._project(own, "w13", expert, pairs and pairs[:2])
            )
            output = self._project(inner, "w2", expert, pairs and pairs[2:])
            y.index_add_(0, tokens, output if weighs_inputs else output * weight)
        return y

    def _project(self, x: Tensor, name: str, expert: int, pairs: ExpertPairs | None) -> Tensor:
        weight, bias = getattr(self._experts, f"{name}_weight"), getattr(self._experts, f"{name}_bias", None)
        y = x @ _unpack(weight[expert], *self._tile).float().T
        if pairs:
            y += torch.cat([x @ a[expert].float().T @ b[expert].float().T for a, b in pairs], 1)
        return y if bias is None else y + bias[expert]

    def _check_against_kernel(self, w2: Tensor) -> None:
        count = self._experts.moe_config.experts_per_token
        x = torch.randn(1, w2.shape[1], generator=torch.Generator().manual_seed(0)).to(w2.dtype)
        routing = (
            torch.full((1, count), 0.5, dtype=torch.float32),
            torch.arange(count, dtype=torch.int32)[None],
        )
        # Copies, as the kernel may overwrite its inputs.
        expected = self._kernel(*(one.clone() for one in (x, *routing))).float()
        if not (self._compute(x, *routing, None) - expected).norm() <= 0.03 * expected.norm():
            raise UnknownKernel("it computes something that lorahost does not")


def _unpack(packed: Tensor, rows: int, columns: int) -> Tensor:
    """A matrix that is stored as tiles of this size, one row of tiles after another."""
    return packed.view(len(packed) // rows, -1, rows, columns).transpose(1, 2).reshape(packed.shape)


@cache
def _find_tile(isa: str, dtype: torch.dtype) -> tuple[int, int]:
    matrix = torch.randn(128, 128, generator=torch.Generator().manual_seed(0)).to(dtype)
    packed = cpu_prepack_moe_weight(matrix[None], isa)[0]
    for tile in product((32, 16, 8), (1, 2, 4)):
        if torch.equal(_unpack(packed, *tile), matrix):
            return tile
    raise UnknownKernel("it packs their weights in a way that lorahost does not know")
