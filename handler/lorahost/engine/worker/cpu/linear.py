"""16-bit linear layers on x86 CPUs without 16-bit matrix kernels, which is most that lack AVX-512.

vLLM falls back there to loops that are many times slower than float32's kernels. Widening one block of
the weight at a time gets those kernels, with the same result and no second copy of the model.
"""

import platform

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm

from lorahost.engine import patch_table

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


def widen_where_slow() -> None:
    patch_table.CPU_GEMM.apply(_choose_kernel)


def _choose_kernel(layer: nn.Module, remove_weight: bool) -> None:
    if isinstance(layer.weight, Tensor) and layer.weight.ndim == 2 and lacks_kernels(layer.weight.dtype):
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
