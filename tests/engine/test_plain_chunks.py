"""A plain stream has the bytes that vLLM's own layer makes of the same outputs. Any other is left to vLLM."""

import asyncio
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.outputs import CompletionOutput, RequestOutput

from lorahost.engine.frontend import openai_serving
from lorahost.engine.frontend.openai_serving import ChatServing, CompletionServing
from lorahost.engine.frontend.plain_chunks import PlainChunks
from lorahost.errors import GenerationFailed

texts = st.text(
    st.sampled_from('\0\n"\\\x7f\u2028é🙂 a') | st.characters(exclude_categories=["Cs"]), max_size=4
)
flags = st.none() | st.booleans()
steps = st.lists(st.tuples(texts, st.lists(st.integers(0, 2**20), max_size=3)), min_size=1, max_size=6)
endings = st.tuples(
    st.sampled_from(["stop", "length", "abort", "repetition"]), st.none() | st.integers(0, 9) | texts
)
cached = st.none() | st.integers(0, 3)
bodies = st.fixed_dictionaries(
    {},
    optional={
        "n": st.just(1),
        "return_token_ids": flags,
        "stream_options": st.fixed_dictionaries({"include_usage": flags, "continuous_usage_stats": flags}),
        "add_generation_prompt": st.booleans(),
        "include_reasoning": st.booleans(),
        "parallel_tool_calls": flags,
    },
)
servers = st.fixed_dictionaries(
    {
        "system_fingerprint": st.none() | texts,
        "enable_force_include_usage": st.booleans(),
        "enable_prompt_tokens_details": st.booleans(),
        "response_role": st.sampled_from(["assistant", "bot"]),
    }
)


def serving(kind, speculation_metrics="none", **options):
    """With only the members that a stream reads, so one that a new vLLM adds fails these tests."""
    config = SimpleNamespace(
        observability_config=SimpleNamespace(per_request_spec_decode_metrics=speculation_metrics)
    )
    made = kind.__new__(kind)
    vars(made).update(
        {
            "input_processor": SimpleNamespace(vllm_config=config),
            "system_fingerprint": None,
            "response_role": "assistant",
            "parser_cls": None,
            "enable_force_include_usage": False,
            "enable_prompt_tokens_details": False,
            "enable_per_request_metrics": False,
            "enable_log_outputs": False,
            "_include_reasoning_tokens_details": False,
        }
        | options
    )
    return made


async def outputs_of(steps, ending, counts=(0, 0)):
    for number, (text, ids) in enumerate(steps, 1):
        reason, stop = ending if number == len(steps) else (None, None)
        choice = CompletionOutput(0, text, list(ids), None, None, finish_reason=reason, stop_reason=stop)
        yield RequestOutput(
            "r",
            "prompt",
            [5, 6, 7],
            None,
            [choice],
            bool(reason),
            num_cached_tokens=counts[0],
            num_cache_creation_tokens=counts[1],
        )


async def numbered(outputs):
    async for output in outputs:
        yield 0, output


def stream_of(server, body, outputs, name="model", images=None, prompts=1):
    """Calls the method as vLLM's `create_completion` or `create_chat_completion` does."""
    body, metadata = body | {"stream": True}, SimpleNamespace()
    if isinstance(server, OpenAIServingCompletion):
        request = CompletionRequest.model_validate(body | {"prompt": "x"})
        named = {"num_prompts": prompts, "tokenizer": None, "request_metadata": metadata}
        return server.completion_stream_generator(
            request, [{}] * prompts, numbered(outputs), f"id-{name}", 7, name, **named
        )
    request = ChatCompletionRequest.model_validate(body | {"messages": [{"role": "user", "content": "x"}]})
    named = {"chat_template_kwargs": {}, "mm_token_counts": images}
    return server.chat_completion_stream_generator(
        request, outputs, f"id-{name}", name, [], None, metadata, **named
    )


def collect(generator):
    async def read():
        return [item async for item in generator]

    return asyncio.run(read())


@pytest.mark.parametrize(
    ("ours", "vllms"), [(CompletionServing, OpenAIServingCompletion), (ChatServing, OpenAIServingChat)]
)
@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    body=bodies,
    options=servers,
    steps=steps,
    ending=endings,
    counts=st.tuples(cached, cached),
    name=texts,
    images=st.none() | st.just({"image": 2}),
)
def test_the_bytes_are_vllms(ours, vllms, body, options, steps, ending, counts, name, images):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(openai_serving.time, "time", lambda: 7.5)
        own, theirs = (
            stream_of(serving(kind, **options), body, outputs_of(steps, ending, counts), name, images)
            for kind in (ours, vllms)
        )
        events = [f"data: {chunk.decode()}\n\n" for chunk in [*collect(own.encode()), b"[DONE]"]]
        assert events == collect(theirs)


@pytest.mark.parametrize(
    ("kind", "body", "options", "prompts"),
    [
        *((kind, {"n": 2}, {}, 1) for kind in (CompletionServing, ChatServing)),
        *((kind, {"echo": True}, {}, 1) for kind in (CompletionServing, ChatServing)),
        (CompletionServing, {"logprobs": 0}, {}, 1),
        (CompletionServing, {}, {}, 2),
        (CompletionServing, {}, {"speculation_metrics": "summary"}, 1),
        (ChatServing, {"logprobs": True}, {}, 1),
        (ChatServing, {"return_prompt_text": True}, {}, 1),
        (ChatServing, {}, {"parser_cls": object}, 1),
        (ChatServing, {}, {"enable_per_request_metrics": True}, 1),
    ],
)
def test_any_other_stream_is_vllms_own(kind, body, options, prompts):
    assert not isinstance(stream_of(serving(kind, **options), body, None, prompts=prompts), PlainChunks)


def test_a_failure_follows_the_chunks_before_it_and_a_reader_who_leaves_ends_the_request():
    ended = []

    async def failing():
        try:
            yield RequestOutput("r", "", [1], None, [CompletionOutput(0, "a", [1], None, None)], False)
            raise GenerationFailed("No more.")
        finally:
            ended.append(True)

    async def read():
        left, failed = (stream_of(serving(ChatServing), {}, failing()).encode() for _ in range(2))
        await anext(left)
        await left.aclose()
        assert ended == [True]
        assert b'"role"' in await anext(failed) and b'"content":"a"' in await anext(failed)
        with pytest.raises(GenerationFailed, match="No more"):
            await anext(failed)

    asyncio.run(read())
