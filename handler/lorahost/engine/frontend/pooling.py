"""One call to embed or classify: its inputs become tokens, the engine pools them, and the layers follow."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeVar, cast

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase
from vllm.pooling_params import PoolingParams
from vllm.v1.engine.async_llm import AsyncLLM

from lorahost.checkpoint.pooling.backbone import LIKE_ROBERTA
from lorahost.checkpoint.pooling.pooler import Pooler, PoolingMode
from lorahost.engine.frontend.pooling_inputs import EncodedInput, InputEncoder, check_lengths
from lorahost.engine.frontend.request_submitter import RequestSubmitter
from lorahost.engine.frontend.vllm_errors import OVERFLOWED
from lorahost.engine.interface import Pooled, PoolingInput, PoolingOptions
from lorahost.engine.pacing import slices_by_size
from lorahost.engine.pooling_protocol import SequencePooling
from lorahost.errors import GenerationFailed

T = TypeVar("T")

# What one turn at the renderer's threads does, so that a large call holds up no other for long.
_CHARACTERS_A_TURN = 2**16
_PRODUCTS_A_TURN = 2**29
# Layers with less work than this take less time than a change of thread.
_FEW_PRODUCTS = 2**20


@dataclass(frozen=True)
class PoolingFrontend:
    """A pooler with the tokenizer that goes with it: the base's, or those of an adapter."""

    llm: AsyncLLM
    pooler: Pooler
    max_input_tokens: int

    async def pool(
        self, submitter: RequestSubmitter, inputs: Sequence[PoolingInput], options: PoolingOptions
    ) -> Pooled:
        encoded: list[EncodedInput] = []
        ids: dict[str, list[int]] = {}
        for turn in slices_by_size(check_lengths(inputs), _CHARACTERS_A_TURN):
            encoded += await self._in_turn(
                partial(self._encoder.encode, inputs[turn], options, turn.start, ids)
            )
        modes = self.pooler.config.modes
        vectors = await submitter.pool([(one.ids, pooling_params(modes, one)) for one in encoded])
        values = await self._apply_layers(pooled := torch.stack(vectors), options)
        # A layer such as tanh would hide an infinity.
        if not (values.isfinite().all() and pooled.isfinite().all()):
            raise GenerationFailed(OVERFLOWED)
        return Pooled(values, [len(one.ids) for one in encoded])

    async def _apply_layers(self, pooled: Tensor, options: PoolingOptions) -> Tensor:
        apply = partial(self.pooler.apply, unnormalized=options.unnormalized)
        products = sum(tensor.numel() for tensor in self.pooler.tensors.values())
        if products * len(pooled) <= _FEW_PRODUCTS:
            return apply(pooled)
        turns = pooled.split(max(1, _PRODUCTS_A_TURN // products))  # type: ignore[no-untyped-call]
        return torch.cat([await self._in_turn(partial(apply, rows)) for rows in turns])

    async def _in_turn(self, job: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self.llm.renderer._executor, job)

    @cached_property
    def _encoder(self) -> InputEncoder:
        config = self.llm.model_config.hf_config
        return InputEncoder(
            cast(PreTrainedTokenizerBase, self.llm.renderer.get_tokenizer()),
            self.pooler.config,
            self.max_input_tokens,
            has_token_types=getattr(config, "type_vocab_size", 1) > 1,
            refused_id=config.pad_token_id if config.model_type in LIKE_ROBERTA else None,
        )


def pooling_params(modes: Sequence[PoolingMode], encoded: EncodedInput) -> PoolingParams:
    asked = SequencePooling(modes=modes, skipped=encoded.skipped)
    if encoded.second_type_from is not None:
        asked["compressed_token_type_ids"] = encoded.second_type_from
    # The prefix cache keeps no hidden states, which all other modes need.
    return PoolingParams(
        task="embed", extra_kwargs=dict(asked), skip_reading_prefix_cache=set(modes) != {"lasttoken"}
    )
