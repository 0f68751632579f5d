"""Chooses the kernel for a rotary embedding. vLLM's for the CPU is right for only some layouts."""

import torch
from torch import Tensor
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding

from lorahost.engine import patch_table
from lorahost.engine.worker.cpu import kernels

_vllm_kernel = RotaryEmbedding.forward_cpu


def choose_rotary_kernel() -> None:
    patch_table.CPU_ROTARY.apply(rotate)


def rotate(
    rotary: RotaryEmbedding, positions: Tensor, query: Tensor, key: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Both kernels take each row to be one token. Some models, as with MLA, pass a row for each head."""
    if key is None or positions.ndim != 1 or not (_has_token_rows(query) and _has_token_rows(key)):
        return rotary.forward_native(positions, query, key)
    if torch.compiler.is_compiling() or not (
        rotary.is_neox_style
        and positions.dtype == torch.int64
        and key.dtype == query.dtype
        and query.shape[0] == key.shape[0] == positions.shape[0]
        and kernels.takes(query)
    ):
        return _vllm_kernel(rotary, positions, query, key)
    angles, size = rotary._match_cos_sin_cache_dtype(query).contiguous(), rotary.head_size
    for heads in (query, key):
        shape = (heads.shape[1] // size, size, angles.shape[1] // 2)
        kernels.launch(kernels.Rotary, positions.shape[0], (heads, positions), angles, *shape)
    return query, key


def _has_token_rows(heads: Tensor) -> bool:
    return heads.ndim == 2 and heads.stride(1) == 1
