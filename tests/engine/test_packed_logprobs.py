"""Log-probs read as vLLM's own do, but cost nothing until they are read, and then come in slices."""

import asyncio
import gc
import json
import math
from types import SimpleNamespace

import pytest
import torch
from vllm.entrypoints.openai.completion.protocol import CompletionLogProbs
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.logprobs import LogprobsProcessor
from vllm.v1.outputs import LogprobsTensors

from lorahost.api.protocols.lmi_tgi_parameters import Parameters
from lorahost.api.protocols.lmi_tgi_responses import Completion, ResponseBuilder
from lorahost.engine.encoded_json import encode_json
from lorahost.engine.frontend.logprob_limit import LogprobLimit
from lorahost.engine.frontend.openai_logprobs import DeferredLogprobs
from lorahost.engine.frontend.packed_logprobs import PackingProcessor, has_nan
from lorahost.engine.interface import Step, Token
from lorahost.engine.pacing import SLICE_LOGPROBS, Pacer
from lorahost.errors import InvalidRequest
from tests.engine.test_output_queue import turns_of_others
from tests.support.models import VOCAB, make_tokenizer

TOKENIZER = make_tokenizer()
# Its characters span tokens.
IDS = TOKENIZER.encode("héllo 世界 🙂 " * 10)


def scored(ids, top):
    """Random log-probs for these tokens. Some are among their own alternatives."""
    torch.manual_seed(0)
    logprobs = torch.randn(len(ids), VOCAB).log_softmax(-1)
    rows = torch.cat([torch.tensor(ids)[:, None], logprobs.topk(top).indices], 1)
    chosen = logprobs.gather(1, rows)
    return LogprobsTensors(rows, chosen, (logprobs >= chosen[:, :1]).sum(1))


def processed(kind, top, prompt=None, generated=(), tokenizer=TOKENIZER):
    request = SimpleNamespace(sampling_params=SamplingParams(logprobs=top, prompt_logprobs=top))
    processor = kind.from_new_request(tokenizer, request)
    if prompt:
        processor._update_prompt_logprobs(prompt)
    for step in generated:
        processor._update_sample_logprobs(step.tolists())
    return processor


@pytest.mark.parametrize("tokenizer", [TOKENIZER, None])
@pytest.mark.parametrize("top", [0, 5, 20])
def test_positions_read_as_vllms(top, tokenizer):
    # Steps of one and of several tokens, padded as another request's would make them.
    steps = [scored(IDS[:1], 20), scored(IDS[1:9], top), scored(IDS[9:40], 20)]
    ours, theirs = (
        processed(kind, top, scored(IDS[1:], top), steps, tokenizer)
        for kind in (PackingProcessor, LogprobsProcessor)
    )
    assert ours.cumulative_logprob == pytest.approx(theirs.cumulative_logprob)
    for name in ("prompt_logprobs", "logprobs"):
        found, expected = ([one and list(one.items()) for one in getattr(of, name)] for of in (ours, theirs))
        assert found == expected


def test_a_long_prompt_is_kept_without_decoding_or_objects():
    prompt = scored(IDS * 50, 20)
    before = len(gc.get_objects())
    processor = processed(PackingProcessor, 20, prompt, tokenizer=object())
    assert len(gc.get_objects()) - before < 1000 and not has_nan(processor.prompt_logprobs)
    prompt.logprobs[7, 3] = math.nan
    assert has_nan(processed(PackingProcessor, 20, prompt).prompt_logprobs)


def test_an_openai_choice_is_formatted_in_slices_as_vllm_would_at_once():
    create = OpenAIServingCompletion.__new__(OpenAIServingCompletion)._create_completion_logprobs
    options = {"num_output_top_logprobs": 20, "tokenizer": TOKENIZER, "return_as_token_id": False}
    ours, theirs = (
        list(processed(kind, 20, scored(IDS[1:], 20)).prompt_logprobs)
        for kind in (PackingProcessor, LogprobsProcessor)
    )
    deferred = DeferredLogprobs()
    placeholder = deferred.defer(CompletionLogProbs, create, token_ids=IDS, top_logprobs=ours, **options)
    choice = {"index": 0, "logprobs": placeholder.model_dump()}
    _, turns = asyncio.run(turns_of_others(deferred.fill(choice)))
    assert turns >= 20 * len(IDS) // (SLICE_LOGPROBS + 20)
    assert (
        json.loads(asyncio.run(encode_json(choice)))["logprobs"]
        == create(IDS, theirs, **options).model_dump()
    )


def test_a_formatter_reads_prompt_logprobs_by_token_id():
    prompt = processed(PackingProcessor, 0, scored(IDS[1:], 0)).prompt_logprobs
    first, *rest = asyncio.run(DeferredLogprobs().prompt_logprobs(prompt))
    assert first is None and [list(position) for position in rest] == [[id_] for id_ in IDS[1:]]


def test_tgis_details_are_formatted_in_slices():
    token, count = Token(1, '"é', -1.0, False), 4 * SLICE_LOGPROBS
    builder = ResponseBuilder(Parameters.read({"details": True, "top_n_tokens": 2}), tgi=True)
    completion = Completion("x", SimpleNamespace(prompt=[1], prefill=[token] * count), None)

    async def build():
        for _ in range(count):
            await builder.add(completion, Step(token, "a", [token] * 2, "length"))
        return json.loads(await encode_json(await builder.whole([completion])))["details"]

    details, turns = asyncio.run(turns_of_others(build()))
    shown = {"id": 1, "text": '"é', "logprob": -1.0, "special": False}
    assert turns >= 12 and details["prefill"] == [shown] * count
    assert details["top_tokens"] == [[shown] * 2] * count


def test_many_calls_do_one_slice_in_a_turn():
    async def work():
        await asyncio.gather(*(Pacer().add(SLICE_LOGPROBS) for _ in range(50)))

    assert asyncio.run(turns_of_others(work()))[1] >= 50


def test_the_limit_is_above_an_evaluations_batch_and_counts_every_prompt_and_choice():
    limit = LogprobLimit(VOCAB)
    limit.count_prompt(100, SamplingParams(n=128, logprobs=20, max_tokens=10**6))
    for _ in range(128):
        limit.count_prompt(4096, SamplingParams(prompt_logprobs=10))
    with pytest.raises(InvalidRequest, match=r"8,000,000 log-probs.*fewer prompts"):
        limit.count_prompt(4096, SamplingParams(n=64, prompt_logprobs=10))
