"""Subclasses of vLLM's OpenAI classes.

They leave prompts' log-probs out of the replies that they build, and hand plain streams to `plain_chunks`.
"""

import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any, NamedTuple

from pydantic import BaseModel
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat, _make_prompt_tokens_details
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.entrypoints.serve.engine.protocol import PromptTokenUsageInfo
from vllm.entrypoints.serve.utils.api_utils import should_include_usage
from vllm.inputs import EngineInput
from vllm.outputs import RequestOutput

from lorahost.engine import patch_table
from lorahost.engine.frontend.openai_logprobs import Positions
from lorahost.engine.frontend.plain_chunks import ChatChunks, ChunkOptions, CompletionChunks
from lorahost.engine.frontend.vllm_errors import validation_errors


class PartialReply(NamedTuple):
    """A reply without its prompts' log-probs, and those. It passes through vLLM's code as the reply would."""

    reply: BaseModel
    # For each choice of a completion, or for a chat as a whole.
    prompts: list[Positions | None]


class CompletionServing(OpenAIServingCompletion):
    """vLLM's completions, which answer with a `PartialReply`."""

    @patch_table.COMPLETION_REPLY.overrides
    def request_output_to_completion_response(  # type: ignore[override]
        self, results: list[RequestOutput], *others: Any
    ) -> PartialReply:
        prompts = [prompt for one in results for prompt in [_take_prompt_logprobs(one)] * len(one.outputs)]
        return PartialReply(super().request_output_to_completion_response(results, *others), prompts)

    @patch_table.COMPLETION_STREAM.overrides
    def completion_stream_generator(  # type: ignore[override]
        self,
        request: CompletionRequest,
        prompts: list[EngineInput],
        outputs: AsyncGenerator[tuple[int, RequestOutput], None],
        request_id: str,
        created: int,
        model_name: str,
        **named: Any,
    ) -> CompletionChunks | AsyncGenerator[str, None]:
        if len(prompts) > 1 or request.logprobs is not None or not _is_plain(self, request):
            return super().completion_stream_generator(
                request, prompts, outputs, request_id, created, model_name, **named
            )

        def details(first: RequestOutput) -> BaseModel | None:
            is_wanted = self.enable_prompt_tokens_details and first.num_cached_tokens is not None
            return PromptTokenUsageInfo(cached_tokens=first.num_cached_tokens) if is_wanted else None

        return CompletionChunks(outputs, request_id, created, model_name, _options(self, request), details)


class ChatServing(OpenAIServingChat):
    """vLLM's chat completions, which answer with a `PartialReply`."""

    @patch_table.CHAT_RENDERING.overrides
    async def render_chat_request(self, request: ChatCompletionRequest) -> Any:
        with validation_errors(TypeError):
            return await super().render_chat_request(request)

    @patch_table.CHAT_REPLY.overrides
    async def chat_completion_full_generator(  # type: ignore[override]
        self,
        request: ChatCompletionRequest,
        outputs: AsyncIterator[RequestOutput],
        *others: Any,
        **named: Any,
    ) -> PartialReply:
        results = [output async for output in outputs]
        prompts = [_take_prompt_logprobs(result) for result in results]
        reply = await super().chat_completion_full_generator(request, _replay(results), *others, **named)
        return PartialReply(reply, prompts[-1:])

    @patch_table.CHAT_STREAM.overrides
    def chat_completion_stream_generator(  # type: ignore[override]
        self,
        request: ChatCompletionRequest,
        outputs: AsyncGenerator[RequestOutput, None],
        request_id: str,
        model_name: str,
        *others: Any,
        **named: Any,
    ) -> ChatChunks | AsyncGenerator[str, None]:
        if self.parser_cls or request.logprobs or request.return_prompt_text or not _is_plain(self, request):
            return super().chat_completion_stream_generator(
                request, outputs, request_id, model_name, *others, **named
            )

        def details(first: RequestOutput) -> BaseModel | None:
            counts = first.num_cached_tokens, first.num_cache_creation_tokens, named["mm_token_counts"]
            return _make_prompt_tokens_details(self.enable_prompt_tokens_details, *counts)

        role, options = self.get_chat_request_role(request), _options(self, request)
        return ChatChunks(outputs, request_id, int(time.time()), model_name, options, details, role)


def _is_plain(
    serving: CompletionServing | ChatServing, request: CompletionRequest | ChatCompletionRequest
) -> bool:
    observability = serving.input_processor.vllm_config.observability_config
    has_metrics = (
        serving.enable_per_request_metrics or observability.per_request_spec_decode_metrics != "none"
    )
    return (request.n or 1) == 1 and not request.echo and not has_metrics


def _options(
    serving: CompletionServing | ChatServing, request: CompletionRequest | ChatCompletionRequest
) -> ChunkOptions:
    usage = should_include_usage(request.stream_options, serving.enable_force_include_usage)
    return ChunkOptions(serving.system_fingerprint, bool(request.return_token_ids), *usage)


async def _replay(results: list[RequestOutput]) -> AsyncIterator[RequestOutput]:
    for result in results:
        yield result


def _take_prompt_logprobs(result: RequestOutput) -> Positions | None:
    if (taken := result.prompt_logprobs) is not None:
        patch_table.OUTPUT_PROMPT_LOGPROBS.apply_to(result, [])
    return taken
