"""4-bit layers on x86 CPUs without AVX-512, where vLLM loads them and then dies for want of its kernel."""

import logging
from typing import cast

import torch
from torch import Tensor, nn
from vllm.model_executor.kernels.linear import CPUWNA16LinearKernel
from vllm.model_executor.layers.quantization.utils.quant_utils import unpack_quantized_values_into_int32

from lorahost.engine import patch_table
from lorahost.engine.worker.cpu.linear import widened_linear

log = logging.getLogger(__name__)


def dequantise_without_kernel() -> None:
    if not hasattr(torch.ops._C, "cpu_gemm_wna16"):
        log.warning("This CPU has no kernel for 4-bit weights, so they take the memory of 16-bit ones.")
        patch_table.CPU_4_BIT_PREPARE.apply(_dequantise)
        patch_table.CPU_4_BIT_APPLY.apply(_apply)


def _dequantise(kernel: CPUWNA16LinearKernel, layer: nn.Module) -> None:
    """Unpacks a layer's weight to 16 bits. By now vLLM has every method's tensors in GPTQ's layout."""
    (packed, scales, zeros), kind = kernel._get_weight_params(layer), kernel.config.weight_type
    levels = unpack_quantized_values_into_int32(packed.data, kind, 0).reshape(
        len(scales), -1, scales.shape[1]
    )
    middle = kind.bias if zeros is None else unpack_quantized_values_into_int32(zeros.data, kind, 1)[:, None]
    weight = ((levels - middle) * scales.data.float()[:, None]).flatten(0, 1)
    layer.dequantised = weight.T.to(kernel.config.act_type, memory_format=torch.contiguous_format)
    packed.data = packed.new_empty(0)


def _apply(_kernel: CPUWNA16LinearKernel, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return widened_linear(x, cast(Tensor, layer.dequantised), bias)
