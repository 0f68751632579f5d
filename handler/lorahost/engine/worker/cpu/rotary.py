"""Keeps vLLM's rotary kernel for the CPU to the layouts that it is right for."""

from torch import Tensor
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding

from lorahost.engine import patch_table

_kernel = RotaryEmbedding.forward_cpu


def avoid_wrong_rotary_kernel() -> None:
    patch_table.CPU_ROTARY.apply(_rotate)


def _rotate(
    rotary: RotaryEmbedding, positions: Tensor, query: Tensor, key: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """The kernel takes each row to be one token. Some models, as with MLA, pass a row for each head."""
    if key is not None and positions.ndim == 1 and _has_token_rows(query) and _has_token_rows(key):
        return _kernel(rotary, positions, query, key)
    return rotary.forward_native(positions, query, key)


def _has_token_rows(heads: Tensor) -> bool:
    return heads.ndim == 2 and heads.stride(1) == 1
