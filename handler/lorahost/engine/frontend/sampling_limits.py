"""Limits on the sampling parameters whose size adds work to every step, or would stop the engine."""

import copy

from vllm import envs
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.input_processor import InputProcessor

from lorahost.engine.frontend.vllm_errors import validation_errors
from lorahost.errors import InvalidRequest

# Model runner V2, which GPUs use, has buffers of these sizes. A request that overfills one stops the engine.
V2_ALLOWED_TOKEN_IDS, V2_LOGIT_BIASES, V2_STOP_TOKEN_IDS = 1024, 1024, 128


def check_sampling_limits(sampling: SamplingParams, inputs: InputProcessor) -> None:
    _at_most(2**19, len(sampling.allowed_token_ids or ()), "ids in `allowed_token_ids`")
    _at_most(2**15, len(sampling.logit_bias or ()) * sampling.n, "entries in `logit_bias`, times `n`")
    _at_most(2**10, len(sampling.stop_token_ids or ()), "ids in `stop_token_ids`")
    _at_most(2**14, sum(map(len, sampling.bad_words or ())), "characters in `bad_words`")
    _at_most(2**16, sum(map(len, sampling.stop or ())), "characters in `stop`")
    _at_most(2**20, len(repr(sampling.extra_args)), "characters in `vllm_xargs` and `kv_transfer_params`")
    if repetition := sampling.repetition_detection:
        _at_most(2**9, repetition.max_pattern_size, "as `repetition_detection.max_pattern_size`")
        _at_most(2**9, repetition.min_count, "as `repetition_detection.min_count`")
    # On a GPU vLLM works its choice of runner out anew each time.
    fills_buffers = (
        sampling.allowed_token_ids or sampling.logit_bias or sampling.min_tokens or sampling.bad_words
    )
    if fills_buffers and inputs.vllm_config.use_v2_model_runner:
        _check_v2_buffers(sampling, inputs)


def _check_v2_buffers(sampling: SamplingParams, inputs: InputProcessor) -> None:
    _at_most(V2_ALLOWED_TOKEN_IDS, len(sampling.allowed_token_ids or ()), "ids in `allowed_token_ids`")
    _at_most(V2_LOGIT_BIASES, len(sampling.logit_bias or ()), "entries in `logit_bias`")
    if sampling.min_tokens:
        count = len(all_stop_ids(sampling, inputs))
        _at_most(V2_STOP_TOKEN_IDS, count, "stop token ids beside `min_tokens`, counting the model's own")
    if sampling.bad_words:
        tokenised = copy.copy(sampling)
        with validation_errors():
            tokenised.update_from_tokenizer(inputs.renderer.get_tokenizer())
        count = sum(map(len, tokenised.bad_words_token_ids or ()))
        _at_most(envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS, count, "tokens in `bad_words`")


def all_stop_ids(sampling: SamplingParams, inputs: InputProcessor) -> set[int]:
    """The request's stop tokens and the model's, as vLLM will join them."""
    stops = SamplingParams(stop_token_ids=sampling.stop_token_ids)
    stops.update_from_generation_config(inputs.generation_config_fields, inputs.renderer.get_eos_token_id())
    return stops.all_stop_token_ids


def _at_most(limit: int, given: int, what: str) -> None:
    if given > limit:
        raise InvalidRequest(f"The request has {given:,} {what}. Send at most {limit:,}.")
