"""RMS norms and the SiLU gate on the compiled kernels. In torch each takes a call for every operation."""

import torch
from torch import Tensor
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm

from lorahost.engine import patch_table
from lorahost.engine.worker.cpu import kernels


def use_row_kernels() -> None:
    patch_table.CPU_RMS_NORM.apply(rms_norm)
    patch_table.CPU_SILU_AND_MUL.apply(silu_and_mul)


def rms_norm(norm: RMSNorm, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
    weight = norm.weight
    if not (
        type(norm).forward_native is RMSNorm.forward_native
        and norm.pass_weight
        and norm.pass_weight_add
        and norm.variance_size_override is None
        and (weight.dtype, weight.shape, weight.stride()) == (x.dtype, x.shape[-1:], (1,))
        and _has_adjacent_heads(x)
        and (residual is None or (_is_like(residual, x) and _has_adjacent_heads(residual)))
    ):
        return norm.forward_native(x) if residual is None else norm.forward_native(x, residual)
    shape = x.shape
    y = torch.empty(shape, dtype=x.dtype)
    total = None if residual is None else torch.empty(shape, dtype=x.dtype)
    tensors = [y, x, total, residual]
    if len(shape) == 3 and shape[0] == 1:
        # Models that vLLM takes from transformers pass a batch of one, and threads share out only rows.
        tensors, shape = [None if one is None else one[0] for one in tensors], x[0].shape
    heads = shape[1] if len(shape) == 3 else 1
    kernels.launch(kernels.RmsNorm, shape[0], tensors, weight, heads, shape[-1], norm.variance_epsilon)
    return y if total is None else (y, total)


def silu_and_mul(gate: SiluAndMul, x: Tensor) -> Tensor:
    is_plain = type(gate).forward_native is SiluAndMul.forward_native
    if not (is_plain and x.ndim == 2 and x.shape[1] % 2 == 0 and kernels.takes(x)):
        return gate.forward_native(x)
    rows, size = x.shape[0], x.shape[1] // 2
    y = torch.empty(rows, size, dtype=x.dtype)
    kernels.launch(kernels.SiluAndMul, rows, (y, x), size)
    return y


def _has_adjacent_heads(x: Tensor) -> bool:
    """Whether it is [tokens, size] or [tokens, heads, size], with no gap within a token's values."""
    return (x.ndim == 2 or (x.ndim == 3 and x.stride(1) == x.shape[2])) and kernels.takes(x)


def _is_like(one: Tensor, other: Tensor) -> bool:
    return one.dtype == other.dtype and one.shape == other.shape
