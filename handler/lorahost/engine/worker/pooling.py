"""Makes vLLM's model a backbone that pools each sequence in the way that its request names."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import cast

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.pooler import Pooler
from vllm.model_executor.models.bert import BertEmbeddingModel, _encode_token_type_ids
from vllm.tasks import PoolingTask
from vllm.v1.pool.metadata import PoolingMetadata

from lorahost.checkpoint.layout import is_encoder
from lorahost.checkpoint.pooling.head_tensors import ENCODER_PREFIXES, head_name
from lorahost.checkpoint.pooling.pooler import PoolingMode
from lorahost.engine import patch_table
from lorahost.engine.pooling_protocol import SequencePooling

# For the sequences that vLLM makes up as it measures memory.
_WARM_UP = SequencePooling(modes=["mean"], skipped=0)
# The outermost modules of the heads that encoders are pre-trained with.
_PRE_TRAINING_HEADS = ("cls", "lm_head", "decoder")


class RequestPooler(Pooler):
    """A pooler with no parameters, which gives one float32 vector for each sequence that has ended."""

    def get_supported_tasks(self) -> set[PoolingTask]:
        return {"embed"}

    def forward(self, hidden_states: Tensor, pooling_metadata: PoolingMetadata) -> list[Tensor | None]:
        cursor = pooling_metadata.get_pooling_cursor()
        sequences = zip(
            hidden_states.split_with_sizes(cursor.num_scheduled_tokens_cpu.tolist()),
            cursor.seq_lens_cpu.tolist(),
            cursor.prompt_lens_cpu.tolist(),
            pooling_metadata.pooling_params,
            pooling_metadata.pooling_states,
            strict=True,
        )
        return [
            pool(
                rows,
                end,
                length,
                cast(SequencePooling, asked.extra_kwargs or _WARM_UP),
                own.hidden_states_cache,
            )
            for rows, end, length, asked, own in sequences
        ]


def pool(rows: Tensor, end: int, length: int, asked: SequencePooling, so_far: list[Tensor]) -> Tensor | None:
    """Pools the rows of one step, which end at place `end` of a sequence. None until that is its last.

    `so_far` carries one vector for each mode from step to step, as a decoder reads a long input in pieces.
    """
    modes, skipped, start = asked["modes"], asked["skipped"], end - len(rows)
    if end <= skipped:
        return None
    if start <= skipped:
        # Also where vLLM has set the sequence aside, and begins it again.
        so_far.clear()
        rows, start = rows[skipped - start :], skipped
    before: list[Tensor | None] = [*so_far] or [None] * len(modes)
    so_far[:] = [_reduce(mode, rows, start, own) for mode, own in zip(modes, before, strict=True)]
    if end < length:
        return None
    count = length - skipped
    divisors = {
        "mean": count,
        "mean_sqrt_len_tokens": math.sqrt(count),
        "weightedmean": count * (skipped + 1 + length) / 2,
    }
    vectors = [
        one / divisors[mode] if mode in divisors else one for mode, one in zip(modes, so_far, strict=True)
    ]
    return torch.cat(vectors) if len(vectors) > 1 else vectors[0]


def _reduce(mode: PoolingMode, rows: Tensor, start: int, before: Tensor | None) -> Tensor:
    # Copies, as the next step may write over these rows.
    if mode == "lasttoken":
        return rows[-1].to(torch.float32, copy=True)
    if mode == "cls":
        return rows[0].to(torch.float32, copy=True) if before is None else before
    if mode == "max":
        largest = rows.amax(0).float()
        return largest if before is None else largest.maximum(before)
    if mode == "weightedmean":
        rows = rows.float() * torch.arange(start + 1, start + 1 + len(rows), device=rows.device)[:, None]
    total = rows.sum(0, dtype=torch.float32)
    return total if before is None else total + before


def use_as_backbone(model: nn.Module) -> None:
    """Call it on a new model of vLLM's pooling runner, before its weights are loaded."""
    patch_table.POOLER.apply_to(model, RequestPooler())
    if isinstance(model, BertEmbeddingModel):
        patch_table.BERT_FORWARD.apply_to(model, _with_token_types(model.forward))


def _with_token_types(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(input_ids: Tensor, token_type_ids: Tensor | None = None, **inputs: object) -> Tensor:
        if token_type_ids is not None:
            _encode_token_type_ids(input_ids, token_type_ids)
        return forward(input_ids=input_ids, **inputs)

    return run


def backbone_weights(weights: Iterable[tuple[str, Tensor]], model_type: str) -> Iterator[tuple[str, Tensor]]:
    """A checkpoint's tensors without its heads, and an encoder's named as in its bare class."""
    encodes = is_encoder(model_type)
    for name, tensor in weights:
        first, _, rest = name.partition(".")
        if not (head_name(name) or first in _PRE_TRAINING_HEADS):
            yield rest if encodes and first in ENCODER_PREFIXES else name, tensor
