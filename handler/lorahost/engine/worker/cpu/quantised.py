"""4-bit layers. They stay packed on the compiled kernel, and with no kernel at all they are unpacked."""

import logging
from typing import cast

import torch
from torch import Tensor, nn
from vllm.model_executor.kernels.linear import CPUWNA16LinearKernel
from vllm.model_executor.layers.quantization.utils.quant_utils import unpack_quantized_values_into_int32

from lorahost.engine import patch_table
from lorahost.engine.worker.cpu.linear import suits_kernel, widened_linear
from lorahost.engine.worker.cpu.packed_weight import PackedWeight

log = logging.getLogger(__name__)

# The kernel takes a word's eight values to have one scale.
_IN_WORD = 8


def choose_4_bit_kernel(dtype: torch.dtype, *, is_eager: bool) -> None:
    if is_eager and suits_kernel(dtype):
        patch_table.CPU_4_BIT_PREPARE.apply(pack)
    elif not hasattr(torch.ops._C, "cpu_gemm_wna16"):
        log.warning("There is no kernel for 4-bit weights here, so they take the memory of 16-bit ones.")
        patch_table.CPU_4_BIT_PREPARE.apply(dequantise)
    else:
        return
    patch_table.CPU_4_BIT_APPLY.apply(apply)


def pack(kernel: CPUWNA16LinearKernel, layer: nn.Module) -> None:
    words, scales, zeros = _tensors(kernel, layer)
    if _IN_WORD * len(words) // len(scales) % _IN_WORD:
        dequantise(kernel, layer)
        return
    weight = PackedWeight.of_4_bits(words.data, scales.to(kernel.config.act_type), zeros)
    layer.four_bit_linear, words.data = weight.linear, words.new_empty(0)  # type: ignore[assignment]


def dequantise(kernel: CPUWNA16LinearKernel, layer: nn.Module) -> None:
    words, scales, zeros = _tensors(kernel, layer)
    levels = unpack_quantized_values_into_int32(words.data, kernel.config.weight_type, 0)
    values = (levels.unflatten(0, (len(scales), -1)) - zeros[:, None]) * scales.float()[:, None]
    weight = values.flatten(0, 1).T.to(kernel.config.act_type, memory_format=torch.contiguous_format)
    layer.four_bit_linear = lambda x, bias: widened_linear(x, weight, bias)  # type: ignore[assignment]
    words.data = words.new_empty(0)


def apply(_kernel: CPUWNA16LinearKernel, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return cast(Tensor, layer.four_bit_linear(x, bias))  # type: ignore[operator]


def _tensors(kernel: CPUWNA16LinearKernel, layer: nn.Module) -> tuple[Tensor, Tensor, Tensor]:
    """The packed weight, and each group's scales and zero points. vLLM has them in GPTQ's layout by now."""
    (words, scales, zeros), kind = kernel._get_weight_params(layer), kernel.config.weight_type
    if zeros is None:
        return words, scales.data, torch.full(scales.shape, kind.bias)
    return words, scales.data, unpack_quantized_values_into_int32(zeros.data, kind, 1)
