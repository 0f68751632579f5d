"""Lets an image's tokens attend to each other, as in Gemma. vLLM's CPU attention would keep them causal.

After the usual pass, the kernel runs again without its causal mask, on the images' rows alone. For it, each
image is a sequence of its own that has its request's keys up to the image's end.
"""

from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionLayer, CommonAttentionMetadata
from vllm.v1.attention.backends.cpu_attn import (
    CPUAttentionBackendImpl,
    CPUAttentionMetadata,
    CPUAttentionMetadataBuilder,
)

from lorahost.engine import patch_table

_build, _forward = CPUAttentionMetadataBuilder.build, CPUAttentionBackendImpl.forward


@dataclass
class _MetadataWithImages(CPUAttentionMetadata):
    """The metadata of a step that has images."""

    # Their rows in the step, and the second pass's metadata. Models clear this name for causal layers.
    mm_prefix_range: tuple[Tensor, CPUAttentionMetadata] | None = None


def attend_within_images() -> None:
    patch_table.CPU_ATTENTION_METADATA.apply(_build_with_images)
    patch_table.CPU_ATTENTION.apply(_forward_with_images)


def _build_with_images(
    builder: CPUAttentionMetadataBuilder,
    common_prefix_len: int,
    common_attn_metadata: CommonAttentionMetadata,
    fast_build: bool = False,
) -> CPUAttentionMetadata:
    step, usual = common_attn_metadata, _build(builder, common_prefix_len, common_attn_metadata, fast_build)
    requests, ends, rows = [], [], []
    for request, images in (step.mm_req_doc_ranges or {}).items():
        start, stop = step.query_start_loc[request : request + 2].tolist()
        # Added to a token's position, this gives its row.
        shift = stop - int(step.seq_lens[request])
        for first, last in images:
            if own := range(max(first + shift, start), min(last + 1 + shift, stop)):
                requests.append(request)
                ends.append(own.stop - shift)
                rows.append(torch.arange(own.start, own.stop))
    if not rows:
        return usual
    starts = [0, *accumulate(map(len, rows))]
    images_alone = replace(
        step,
        num_reqs=len(rows),
        num_actual_tokens=starts[-1],
        query_start_loc=step.query_start_loc.new_tensor(starts),
        seq_lens=step.seq_lens.new_tensor(ends),
        block_table_tensor=step.block_table_tensor[requests],
        causal=False,
    )
    return _MetadataWithImages(
        **vars(usual), mm_prefix_range=(torch.cat(rows), _build(builder, 0, images_alone))
    )


def _forward_with_images(
    attention: CPUAttentionBackendImpl,
    layer: AttentionLayer,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kv_cache: Tensor,
    attn_metadata: CPUAttentionMetadata | None,
    output: Tensor,
    **scales: Tensor | None,
) -> Tensor:
    _forward(attention, layer, query, key, value, kv_cache, attn_metadata, output, **scales)
    if isinstance(attn_metadata, _MetadataWithImages) and attn_metadata.mm_prefix_range:
        rows, images = attn_metadata.mm_prefix_range
        output[rows] = _forward(attention, layer, query[rows], key, value, kv_cache, images, output[rows])
    return output
