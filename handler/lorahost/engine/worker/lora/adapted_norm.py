"""A norm whose weight an adapter may replace."""

from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

from lorahost.adapter_features import Feature
from lorahost.engine import patch_table
from lorahost.engine.worker.lora.context import LoRAContext, ModuleTensors, SlotAssignment

PlainNorm = RMSNorm | GemmaRMSNorm | nn.LayerNorm
_FORWARD_PATCHES = {
    RMSNorm: patch_table.RMS_NORM_FORWARD,
    GemmaRMSNorm: patch_table.GEMMA_NORM_FORWARD,
    nn.LayerNorm: patch_table.LAYER_NORM_FORWARD,
}


def is_plain_norm(module: nn.Module) -> TypeGuard[PlainNorm]:
    """Whether it is a norm whose arithmetic `AdaptedNorm` knows. A subclass may compute anything."""
    weight = getattr(module, "weight", None)
    known = type(module) in _FORWARD_PATCHES and isinstance(weight, nn.Parameter)
    return known and getattr(module, "variance_size_override", None) is None


class AdaptedNorm:
    """A norm that computes the rows of some slots again, with the weight that their adapter saved."""

    def __init__(self, module: PlainNorm, context: LoRAContext) -> None:
        self._module, self._context = module, context
        self.shapes = [tuple(module.weight.shape)]
        self.refused: dict[str, str] = {}
        # Gemma's norms multiply by one plus their weight.
        self._offset = 1.0 if isinstance(module, GemmaRMSNorm) else 0.0
        if context.has(Feature.NORMS):
            self._weights = context.per_slot(Feature.NORMS, *module.weight.shape, dtype=torch.float32)
            self._replaced = context.per_slot(Feature.NORMS, 1, dtype=torch.bool)
            self._inner: Callable[..., Any] = module.forward
            _FORWARD_PATCHES[type(module)].apply_to(module, self.forward)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        if residual is None:
            return self._replace(self._inner(x), x)
        y, summed = self._inner(x, residual)
        return self._replace(y, summed), summed

    def pack(self, members: list[ModuleTensors]) -> Tensor:
        return members[0]["weight"].float() + self._offset

    def set_slot(self, assignment: SlotAssignment, packed: Tensor | None) -> None:
        self._replaced[assignment.slot].fill_(packed is not None)
        if packed is not None:
            self._weights[assignment.slot].copy_(packed, non_blocking=True)

    def _replace(self, y: Tensor, x: Tensor) -> Tensor:
        if Feature.NORMS not in self._context.in_use:
            return y
        # Norms of attention heads have a dimension between the tokens and the weight's.
        slots = self._context.token_slots(x.shape[0]).view(-1, *[1] * (x.ndim - 2))
        if isinstance(self._module, nn.LayerNorm):
            own = (
                nn.functional.layer_norm(x.float(), x.shape[-1:], eps=self._module.eps) * self._weights[slots]
            )
            own = own if self._module.bias is None else own + self._module.bias
        else:
            unit = nn.functional.rms_norm(x.float(), x.shape[-1:], eps=self._module.variance_epsilon)
            own = unit * self._weights[slots]
        return torch.where(self._replaced[slots], own.to(y.dtype), y)
