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
    """The kernel takes a token's heads to follow each other. In MLA each is the end of a wider one."""
    fits = key is not None and positions.ndim == 1 and _is_packed(query) and _is_packed(key)
    return _kernel(rotary, positions, query, key) if fits else rotary.forward_native(positions, query, key)


def _is_packed(heads: Tensor) -> bool:
    return heads.stride(-1) == 1 and (heads.ndim == 2 or heads.stride(1) == heads.shape[2])
