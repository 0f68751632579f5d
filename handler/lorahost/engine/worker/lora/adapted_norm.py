"""A norm whose weight and bias an adapter may replace."""

import copy
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from vllm.distributed import get_tp_group

from lorahost.adapter_features import Feature
from lorahost.engine import patch_table
from lorahost.engine.worker.lora.context import CannotAdapt, LoRAContext, ModuleTensors, SlotAssignment
from lorahost.engine.worker.trace.calls import TOKENS, Call
from lorahost.engine.worker.trace.loader import MODEL_ERRORS, Placement
from lorahost.engine.worker.trace.markers import Arguments, Named

_Packed = tuple[Tensor, Tensor]
# A norm that also adds the residual returns that too.
_Normed = Tensor | tuple[Tensor, ...]


class AdaptedNorm:
    """A norm that computes the rows of some slots again, with the weight and bias that their adapter saved.

    It may be any module whose output is unit(x) * (weight + offset) + bias, which is checked with numbers.
    """

    def __init__(
        self,
        module: nn.Module,
        weight: Placement,
        bias: Placement | None,
        calls: list[Call],
        context: LoRAContext,
    ) -> None:
        self._context = context
        self.refused: dict[str, str] = {}
        if len(weight.shape) != 1 or len(weight.blocks) != 1:
            raise CannotAdapt("vLLM keeps its weight together with other values")
        self._rows = weight.blocks[0].rows
        if bias is None or len(bias.blocks) != 1 or not torch.equal(bias.blocks[0].rows, self._rows):
            self.refused["norm_bias"] = "vLLM does not keep its bias as it keeps its weight"
        if not context.has(Feature.NORMS):
            return
        in_encoder = calls[0].is_for_image
        self._slots = context.encoder_slots if in_encoder else context.token_slots
        self._axis, self._rows_per_token = (0, 1) if in_encoder else _token_axis(calls)
        self._offset, self._unit, self._share = _unit_norm(module, calls[0])
        own_weight, own_bias = cast(Tensor, module.weight).detach(), getattr(module, "bias", None)
        own_bias = torch.zeros_like(own_weight) if own_bias is None else own_bias.detach()
        self._originals = own_weight.float().cpu(), own_bias.float().cpu()
        self._weights, self._biases = (
            context.per_slot(Feature.NORMS, len(self._rows[self._share]), dtype=torch.float32)
            for _ in range(2)
        )
        self._replaced = context.per_slot(Feature.NORMS, 1, dtype=torch.bool)
        self._inner: Callable[..., _Normed] = module.forward
        patch_table.NORM_FORWARD.apply_to(module, self.forward)

    def forward(self, *arguments: object, **named: object) -> _Normed:
        if Feature.NORMS not in self._context.in_use:
            return self._inner(*arguments, **named)
        unit = _normed(self._unit, arguments, named)
        result = self._inner(*arguments, **named)
        y = result if isinstance(result, Tensor) else result[0]
        slots = self._slots(y.shape[self._axis] // self._rows_per_token)
        if self._rows_per_token > 1:
            slots = slots.repeat_interleave(self._rows_per_token)
        slots = slots.view(-1, *[1] * (y.ndim - self._axis - 2))
        own = torch.addcmul(self._biases[slots], unit, self._weights[slots])
        y = torch.where(self._replaced[slots], own.to(y.dtype), y)
        return y if isinstance(result, Tensor) else (y, *result[1:])

    def pack(self, modules: dict[str, ModuleTensors]) -> _Packed:
        (parts,) = modules.values()
        weight, bias = (
            parts[name].float()[self._rows] if name in parts else original
            for name, original in zip(("weight", "norm_bias"), self._originals, strict=True)
        )
        return weight[self._share] + self._offset, bias[self._share]

    def set_slot(self, assignment: SlotAssignment, packed: _Packed | None) -> None:
        self._replaced[assignment.slot].fill_(packed is not None)
        if packed is not None:
            self._weights[assignment.slot].copy_(packed[0], non_blocking=True)
            self._biases[assignment.slot].copy_(packed[1], non_blocking=True)


def _token_axis(calls: list[Call]) -> tuple[int, int]:
    """The dimension of the norm's input that runs over the tokens, and how many rows each has in it."""
    found = set()
    for x in (call.input for call in calls):
        if TOKENS in x.shape[:-1]:
            found.add((x.shape.index(TOKENS), 1))
        elif (
            x._base is not None
            and x._base.shape[0] == TOKENS
            and x._base.numel() == x.numel()
            and x.is_contiguous()
        ):
            # A flat view of a tensor that has the tokens first.
            found.add((0, len(x) // TOKENS) if len(x) % TOKENS == 0 else (-1, 0))
        else:
            found.add((-1, 0))
    if len(found) > 1 or (-1, 0) in found:
        raise CannotAdapt("vLLM calls it on rows whose tokens cannot be told apart")
    return found.pop()


def _unit_norm(module: nn.Module, call: Call) -> tuple[float, nn.Module, slice]:
    """What the module adds to its weight (1 in Gemma's), a copy that scales by 1, and the weights in use.

    A norm over all heads has the whole weight on every rank, and returns that rank's share.
    """
    random = torch.Generator().manual_seed(0)

    def noise(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=random).to(like) if like.is_floating_point() else like

    try:
        weight = noise(cast(Tensor, module.weight))
        bias = noise(weight) if getattr(module, "bias", None) is not None else torch.zeros_like(weight)
        arguments, named = tree_map_only(Tensor, noise, (call.arguments, call.named))
        expected = _normed(_copy_with(module, weight, bias), arguments, named)
        width = expected.shape[-1]
        start = get_tp_group().rank_in_group * width % len(weight)
        share = slice(start, start + width)
        for offset in (0.0, 1.0):
            unit = _copy_with(module, torch.full_like(weight, 1 - offset), torch.zeros_like(bias))
            found = _normed(unit, arguments, named) * (weight[share].float() + offset) + bias[share]
            if (found - expected).norm() < 0.02 * expected.norm():
                return offset, unit, share
    except MODEL_ERRORS as error:
        raise CannotAdapt(
            f"vLLM's {type(module).__name__} cannot run with another weight ({error})"
        ) from None
    raise CannotAdapt(f"vLLM's {type(module).__name__} does more with its weight than to scale by it")


def _copy_with(module: nn.Module, weight: Tensor, bias: Tensor) -> nn.Module:
    parameters = {"weight": weight, "bias": bias}
    replaced = {
        id(own): nn.Parameter(parameters[name], requires_grad=False)
        for name, own in module.named_parameters()
        if name in parameters
    }
    return copy.deepcopy(module, replaced)


def _normed(module: nn.Module, arguments: Arguments, named: Named) -> Tensor:
    """The module's first output, in float32. It gets copies, as vLLM's norms overwrite their inputs."""
    arguments, named = tree_map_only(Tensor, torch.clone, (arguments, named))
    result = module.forward(*arguments, **named)
    y: Tensor = result if isinstance(result, Tensor) else result[0]
    return y.float()
