"""Tokens that go round vLLM's output processor reach the caller, and are counted, as if they had not."""

import asyncio
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, EngineCoreRequest, FinishReason
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector
from vllm.v1.metrics.stats import IterationStats
from vllm.v1.outputs import LogprobsLists
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from lorahost.engine.frontend.direct_outputs import DirectOutputs, DirectReader, decode_arrays_directly
from lorahost.engine.frontend.generation import VllmGeneration
from lorahost.engine.frontend.output_queue import OutputQueue
from lorahost.engine.frontend.plain_chunks import ChunkOptions, CompletionChunks
from lorahost.engine.interface import GenerationParams, Sink
from tests.support.models import EOS, make_tokenizer

TOKENIZER = make_tokenizer()
# Its characters span tokens. One step has several tokens, as with speculation.
IDS = TOKENIZER.encode('héllo "世界" <|endoftext|>🙂 and so on')
STEPS = [IDS[:1], IDS[1:2], IDS[2:5], *([id_] for id_ in IDS[5:])]


def output(ids, width=3, **fields):
    rows = np.array(ids, np.int32)[:, None] + np.arange(width, dtype=np.int32)
    scores = LogprobsLists(rows, (rows / -7).astype(np.float32), np.ones(len(ids), np.int64))
    return EngineCoreOutput("sequence", list(ids), scores, **fields)


class Submitter:
    """vLLM's own output processor with one request, which is fed by hand."""

    def __init__(self, interval=1):
        self.processor = OutputProcessor(TOKENIZER, log_stats=True, stream_interval=interval)
        self.statistics, self._direct = IterationStats(), DirectOutputs(self.processor)
        self._reader, self._steps = None, 0

    def read_directly(self, reader):
        self._reader = reader

    async def generate(self, _prompt, sampling, **_):
        request = EngineCoreRequest(
            "sequence", [0], None, sampling, None, 0.0, None, None, None, external_req_id="r"
        )
        collector = RequestOutputCollector(sampling.output_kind, "sequence")
        self.processor.add_request(request, None, queue=collector)
        queue, is_finished = OutputQueue(collector), False
        if self._reader:
            self._direct.divert("r", self._reader, queue)
        while not is_finished:
            yield (one := await queue.next())
            is_finished = one.finished

    def feed(self, one):
        self._steps += 1
        self.processor.process_outputs([one], float(self._steps**2), self.statistics)


def completion(submitter, sink, *, has_ids_and_usage):
    outputs = submitter.generate(None, SamplingParams(logprobs=0, output_kind=RequestOutputKind.DELTA))
    options = ChunkOptions(None, has_ids_and_usage, True, has_ids_and_usage)
    chunks = CompletionChunks(outputs, "id", 0, "model", options, lambda _: None)
    if sink:
        submitter.read_directly(DirectReader(sink.is_ready, partial(chunks.read, sink.send)))
    return chunks.encode()


def lmi(submitter, sink, **params):
    llm = SimpleNamespace(model_config=SimpleNamespace(max_model_len=100))
    frontend = SimpleNamespace(tokenizer=TOKENIZER, special_ids={EOS}, llm=llm)
    return VllmGeneration(submitter, frontend, [0], GenerationParams(logprobs=True, **params)).steps(sink)


async def streamed(stream, is_ready=None, *, interval=1, pauses=lambda step: True):
    """What the caller gets, vLLM's statistics, and how many items went through the sink."""
    submitter, items, direct = Submitter(interval), [], []
    sink = is_ready and Sink(is_ready, lambda item: (items.append(item), direct.append(item)))

    async def read():
        async for item in stream(submitter, sink):
            items.append(item)

    reading = asyncio.create_task(read())
    for number, ids in enumerate(STEPS):
        for _ in range(3 * pauses(number)):
            await asyncio.sleep(0)
        submitter.feed(output(ids, finish_reason=FinishReason.LENGTH if ids is STEPS[-1] else None))
    await reading
    statistics = submitter.statistics
    (finished,) = statistics.finished_requests
    counts = statistics.num_generation_tokens, finished.num_generation_tokens, finished.decode_time
    return items, (*counts, statistics.inter_token_latencies_iter), len(direct)


STREAMS = [partial(completion, has_ids_and_usage=False), partial(completion, has_ids_and_usage=True), lmi]


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("readiness", [[True], [True, False, False, True]])
def test_the_stream_and_its_statistics_are_as_through_vllm(stream, readiness):
    answers = iter(readiness * len(STEPS))
    *ours, direct = asyncio.run(streamed(stream, lambda: next(answers)))
    *vllms, _ = asyncio.run(streamed(stream))
    assert ours == vllms and len(ours[0]) >= len(STEPS) and direct >= len(STEPS) // 2 - 2


def test_no_token_passes_one_that_the_caller_has_yet_to_read():
    answers = iter([True, False] * len(STEPS))
    ours = asyncio.run(streamed(lmi, lambda: next(answers), pauses=lambda step: step % 5 == 0))
    assert [step.token.id for step in ours[0]] == IDS and ours[2]


@pytest.mark.parametrize(
    ("stream", "interval"), [(lmi, 4), (partial(lmi, stop=["never"]), 1), (partial(lmi, top_logprobs=2), 1)]
)
def test_what_needs_more_than_each_token_is_left_to_vllm(stream, interval):
    items, _, direct = asyncio.run(streamed(stream, lambda: True, interval=interval))
    assert [step.token.id for step in items] == IDS and not direct


def test_an_overflow_is_left_to_vllm_and_a_readers_bug_fails_only_its_own_request():
    def broken(_state, _output):
        raise KeyError("bug")

    async def read():
        (submitter := Submitter()).read_directly(DirectReader(lambda: True, broken))
        outputs = submitter.generate(None, SamplingParams(logprobs=0, output_kind=RequestOutputKind.DELTA))
        loop = asyncio.get_running_loop()
        for one in (output([1]), output([2], num_nans_in_logits=1)):
            loop.call_soon(submitter.feed, one)
            assert (await anext(outputs)).outputs[0].token_ids == one.new_token_ids
        loop.call_later(0.01, submitter.feed, output([3]))
        with pytest.raises(KeyError, match="bug"):
            await asyncio.wait_for(anext(outputs), 10)

    asyncio.run(read())


@pytest.mark.parametrize("width", [1, 5000])
def test_arrays_are_decoded_as_vllm_does(width):
    frames = MsgpackEncoder().encode(EngineCoreOutputs(outputs=[output([1], width), output([2, 3], width)]))
    assert (len(frames) > 1) == (width > 1)
    decode_arrays_directly(direct := MsgpackDecoder(EngineCoreOutputs))
    ours, vllms = (
        [
            (array.dtype, array.tolist())
            for one in decoder.decode(frames).outputs
            for array in one.new_logprobs[:3]
        ]
        for decoder in (direct, MsgpackDecoder(EngineCoreOutputs))
    )
    assert ours == vllms and len(ours) == 6
