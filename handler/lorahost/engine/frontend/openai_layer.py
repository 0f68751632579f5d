"""vLLM's own OpenAI layer: chat templates, tools, structured output and log-probs."""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from vllm.entrypoints.generate.base.serving import GenerateBaseServing
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionLogProbs, ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionLogProbs, CompletionRequest
from vllm.entrypoints.openai.models.protocol import BaseModelPath
from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.v1.engine.async_llm import AsyncLLM

from lorahost.engine import patch_table
from lorahost.engine.frontend.chat_renderer import ChatRenderer, with_plain_parts
from lorahost.engine.frontend.direct_outputs import DirectReader
from lorahost.engine.frontend.grammar_checks import check_grammar_beside_tools
from lorahost.engine.frontend.openai_logprobs import DeferredLogprobs
from lorahost.engine.frontend.openai_serving import ChatServing, CompletionServing, PartialReply
from lorahost.engine.frontend.plain_chunks import PlainChunks
from lorahost.engine.frontend.request_submitter import RequestSubmitter
from lorahost.engine.frontend.vllm_errors import COULD_NOT_FINISH, validation_errors
from lorahost.engine.interface import Sink
from lorahost.errors import GenerationFailed, InvalidRequest
from lorahost.text import Json

T = TypeVar("T")
Serving = TypeVar("Serving", bound=GenerateBaseServing)
WithLogprobs = TypeVar("WithLogprobs", ChatServing, CompletionServing)


def parse_request(body: Json, *, chat: bool) -> ChatCompletionRequest | CompletionRequest:
    schema = ChatCompletionRequest if chat else CompletionRequest
    with validation_errors(TypeError, AttributeError, LookupError):
        # The adapter has been chosen already.
        request = schema.model_validate(body | {"model": None})
        for message in getattr(request, "messages", ()):
            message.update(with_plain_parts(message))
        is_forced = getattr(request, "tool_choice", None) not in (None, "none", "auto")
        if request.use_beam_search and (is_forced or request.extract_structured_outputs()):
            raise InvalidRequest(
                "Beam search follows no grammar. Remove `use_beam_search`, or the grammar, response format "
                "or forced tool choice."
            )
    # vLLM 0.32 does these two itself.
    if isinstance(request, ChatCompletionRequest):
        request.top_logprobs = request.top_logprobs or 0
    elif request.use_beam_search and request.echo and request.logprobs is not None:
        raise InvalidRequest("Beam search scores no prompt. Remove `use_beam_search`, `echo` or `logprobs`.")
    # Without a side, vLLM tokenises all of a text however little of it is kept.
    if request.truncate_prompt_tokens is not None:
        request.truncation_side = request.truncation_side or "left"
    return request


class OpenAILayer:
    """vLLM's objects that serve chats and completions for one tokenizer and template, and their arguments."""

    def __init__(self, llm: AsyncLLM, options: Json) -> None:
        self.llm, self.models = llm, OpenAIServingModels(llm, [])
        self.response_role: str = options.get("response_role", "assistant")
        self.templates: Json = {
            "request_logger": None,
            "chat_template": options["chat_template"],
            "chat_template_content_format": options.get("chat_template_content_format", "auto"),
            "trust_request_chat_template": options.get("trust_request_chat_template", False),
            "default_chat_template_kwargs": options.get("default_chat_template_kwargs"),
            "enable_auto_tools": options.get("enable_auto_tool_choice", False),
            "exclude_tools_when_tool_choice_none": options.get("exclude_tools_when_tool_choice_none", False),
            "tool_parser": options.get("tool_call_parser"),
            "tool_strict_level": options.get("tool_strict_level", "auto"),
            "reasoning_parser": llm.vllm_config.structured_outputs_config.reasoning_parser,
        }
        shared: Json = {
            "online_renderer": ChatRenderer(llm.model_config, llm.renderer, **self.templates),
            "enable_prompt_tokens_details": options.get("enable_prompt_tokens_details", False),
            "enable_force_include_usage": options.get("enable_force_include_usage", False),
            "return_tokens_as_token_ids": options.get("return_tokens_as_token_ids", False),
        }
        self.chat = ChatServing(llm, self.models, self.response_role, **shared, **self.templates)
        self.completion = CompletionServing(llm, self.models, request_logger=None, **shared)
        # For the other APIs, which leave these two to the renderer.
        self.arguments = shared | self.templates
        del (
            self.arguments["trust_request_chat_template"],
            self.arguments["exclude_tools_when_tool_choice_none"],
        )


def own_copy(shared: Serving, submitter: RequestSubmitter, model_name: str) -> Serving:
    """A copy of a serving object that sends to one call's submitter, and replies under its model's name."""
    serving, models = _shallow_copy(shared), _shallow_copy(shared.models)
    patch_table.SERVED_NAMES.apply_to(models, [BaseModelPath(model_name, model_name)])
    patch_table.SERVING_MODELS.apply_to(serving, models)
    patch_table.SERVING_ENGINE.apply_to(serving, submitter)
    return serving


def _shallow_copy(original: T) -> T:
    """As `copy.copy`, without its detour through the pickle protocol."""
    made = object.__new__(type(original))
    vars(made).update(vars(original))
    return made


def raise_if_failed(reply: object, submitter: RequestSubmitter) -> None:
    """Raises what vLLM has turned into a reply: a refusal, a failure, or the call's cancellation."""
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError
    if not isinstance(reply, ErrorResponse):
        return
    if reply.error.code >= 500:
        raise submitter.failure or GenerationFailed(COULD_NOT_FINISH)
    raise InvalidRequest(reply.error.message)


@dataclass(frozen=True)
class VllmOpenAIRequest:
    """`interface.OpenAIRequest` on vLLM: a parsed body, with all that is needed to run it."""

    request: ChatCompletionRequest | CompletionRequest
    layer: OpenAILayer
    submitter: RequestSubmitter
    model_name: str
    _logprobs: DeferredLogprobs = field(default_factory=DeferredLogprobs)

    @property
    def choices(self) -> int:
        prompt = getattr(self.request, "prompt", None)
        is_several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        texts = len(prompt or ()) if is_several else int(prompt is not None)
        embeddings = getattr(self.request, "prompt_embeds", None)
        prompts = texts + (len(embeddings) if isinstance(embeddings, list) else embeddings is not None)
        return max(prompts, 1) * (self.request.n or 1)

    async def respond(self, sink: Sink[bytes] | None = None) -> Json | AsyncGenerator[Json | bytes, None]:
        if isinstance(self.request, ChatCompletionRequest):
            await check_grammar_beside_tools(self.request, self.submitter.grammars)
        with validation_errors():
            reply = await (
                self._own_copy(self.layer.chat).create_chat_completion(self.request)
                if isinstance(self.request, ChatCompletionRequest)
                else self._own_copy(self.layer.completion).create_completion(self.request)
            )
        raise_if_failed(reply.reply if isinstance(reply, PartialReply) else reply, self.submitter)
        if isinstance(reply, PlainChunks):
            if sink and not self.request.stop:
                self.submitter.read_directly(DirectReader(sink.is_ready, partial(reply.read, sink.send)))
            return reply.encode()
        if isinstance(reply, AsyncGenerator):
            return self._chunks(reply)
        return await self._complete(reply) if isinstance(reply, PartialReply) else reply.model_dump()

    def _own_copy(self, shared: WithLogprobs) -> WithLogprobs:
        serving = own_copy(shared, self.submitter, self.model_name)
        if self.request.logprobs is None or self.request.logprobs is False:
            return serving
        if isinstance(shared, ChatServing):
            defer = partial(self._logprobs.defer, ChatCompletionLogProbs, shared._create_chat_logprobs)
            patch_table.CHAT_LOGPROBS.apply_to(serving, defer)
        else:
            defer = partial(self._logprobs.defer, CompletionLogProbs, shared._create_completion_logprobs)
            patch_table.COMPLETION_LOGPROBS.apply_to(serving, defer)
        return serving

    async def _complete(self, built: PartialReply) -> Json:
        reply = built.reply.model_dump()
        is_chat = isinstance(self.request, ChatCompletionRequest)
        for index, choice in enumerate(reply["choices"]):
            await self._logprobs.fill(choice, None if is_chat else built.prompts[index])
        for owner, prompt in zip([reply] if is_chat else reply["choices"], built.prompts, strict=True):
            if prompt is not None:
                owner["prompt_logprobs"] = await self._logprobs.prompt_logprobs(prompt)
        return reply

    async def _chunks(self, events: AsyncGenerator[str, None]) -> AsyncGenerator[Json | bytes, None]:
        async with aclosing(events):
            async for event in events:
                if event.startswith('data: {"id":') and not self._logprobs.has_deferred:
                    yield event.removeprefix("data: ").rstrip("\n").encode()
                elif event.startswith("data: {"):
                    chunk = json.loads(event.removeprefix("data: "))
                    if "error" in chunk:
                        # By now only the submitter can refuse a request, so any other error is a bug.
                        raise self.submitter.failure or RuntimeError("vLLM's stream failed, and logged why.")
                    for choice in chunk["choices"]:
                        await self._logprobs.fill(choice)
                    yield chunk
