"""Mends the CPU's sampling of draft tokens under speculative decoding."""

from torch import Tensor
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

from lorahost.engine import patch_table


def mend_rejection_sampling() -> None:
    patch_table.CPU_DRAFT_PARAMETERS.apply(_expand)
    patch_table.CPU_NO_DRAFTS.apply(_top_k_top_p)


def _expand(values: Tensor, ends: Tensor, count: int, replace_from: int = 0, replace_to: int = 0) -> Tensor:
    """Repeats each request's temperature, top-k or top-p for its drafts, which end at its entry in `ends`.

    vLLM's kernel copies them as integers into a buffer that it then drops, so the sampler would read memory
    that was never written.
    """
    values = values.masked_fill(values == replace_from, replace_to)
    return values.repeat_interleave(ends.diff(prepend=ends.new_zeros(1)), output_size=count)


def _top_k_top_p(logits: Tensor, k: Tensor | None, p: Tensor | None) -> Tensor:
    return apply_top_k_top_p(logits, k, p) if len(logits) else logits
