"""Chooses how a linear layer multiplies: on the compiled kernel if it can, and else in torch.

Most x86 CPUs that lack AVX-512 have no 16-bit matrix kernels in torch, and vLLM falls back to loops that are
many times slower than float32's. Widening one block of the weight at a time gets float32's kernels.
"""

import platform
from functools import cache, partial
from typing import cast

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from lorahost.engine import patch_table
from lorahost.engine.worker.cpu import kernels
from lorahost.engine.worker.cpu.packed_weight import PackedWeight

# Values in a block, which should stay in the processor's cache.
BLOCK = 2**20
# Up to this many tokens, reading the weight is all the cost, and torch's own loop is the faster.
FEW_TOKENS = 2
# Up to this many, the product is faster with the weight on the left.
SOME_TOKENS = 128


def lacks_kernels(dtype: torch.dtype) -> bool:
    checks = {
        torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported,
        torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported,
    }
    return platform.machine() == "x86_64" and dtype in checks and not checks[dtype]()


def suits_kernel(dtype: torch.dtype) -> bool:
    """vLLM's kernels use AMX's matrix units, which are several times faster on a prompt than ours."""
    has_amx = dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported()
    return bool(kernels.instruction_set()) and dtype in kernels.TYPES and not has_amx


def choose_linear_kernels() -> None:
    patch_table.CPU_GEMM.apply(_choose_kernel)


def _choose_kernel(layer: nn.Module, remove_weight: bool) -> None:
    weight = cast(Tensor, layer.weight)
    is_matrix = weight.ndim == 2 and weight.is_cpu and weight.numel() > 0
    is_embedding = isinstance(layer, VocabParallelEmbedding) and not isinstance(layer, ParallelLMHead)
    if is_matrix and suits_kernel(weight.dtype) and is_embedding:
        # Few models multiply by their embedding, so its packed copy is made only if one does.
        packed = cache(partial(PackedWeight.of_floats, weight.detach()))
        layer.cpu_linear = lambda x, _weight, bias: packed().linear(x, bias)  # type: ignore[assignment]
    elif is_matrix and suits_kernel(weight.dtype):
        layer.cpu_linear = PackedWeight.of_floats(weight.detach())  # type: ignore[assignment]
        if remove_weight:
            layer.weight = nn.Parameter(weight.new_empty(0), requires_grad=False)
    elif is_matrix and lacks_kernels(weight.dtype):
        layer.cpu_linear = widened_linear  # type: ignore[assignment]
    else:
        dispatch_cpu_unquantized_gemm(layer, remove_weight)


def widened_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs, inputs = weight.shape
    tokens = x.numel() // inputs
    if tokens <= FEW_TOKENS:
        return torch.nn.functional.linear(x, weight, bias)
    wide, rows = x.reshape(tokens, inputs).float(), max(1, BLOCK // inputs)
    y = wide.new_empty(outputs, tokens).T if tokens <= SOME_TOKENS else wide.new_empty(tokens, outputs)
    for start in range(0, outputs, rows):
        torch.mm(wide, weight[start : start + rows].float().T, out=y[:, start : start + rows])
    if bias is not None:
        y += bias
    return y.to(x.dtype, memory_format=torch.contiguous_format).view(*x.shape[:-1], outputs)
