"""Subclasses of vLLM's OpenAI classes. They build a reply with many log-probs outside the event loop."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import BaseModel
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.outputs import RequestOutput

from lorahost.engine import patch_table
from lorahost.engine.frontend.vllm_errors import validation_errors
from lorahost.errors import InvalidRequest
from lorahost.text import Json

_FEW_SCORED_TOKENS = 256
# One thread, as each further one would take a share of the interpreter from the event loop.
_builder = ThreadPoolExecutor(1, "replies")


@dataclass(frozen=True)
class LargeReply:
    """A reply that is yet to be built. It passes through vLLM's code in place of the reply itself."""

    build: Callable[[], BaseModel]

    async def dump(self) -> Json:
        return await asyncio.get_running_loop().run_in_executor(_builder, self._dump)

    def _dump(self) -> Json:
        reply = self.build()
        # A choice at a time, as pydantic lets no other thread run while it dumps.
        choices = [choice.model_dump() for choice in getattr(reply, "choices", ())]
        return reply.model_dump(exclude={"choices"}) | {"choices": choices}


class CompletionServing(OpenAIServingCompletion):
    """vLLM's completions, which may answer with a `LargeReply`."""

    @patch_table.COMPLETION_REPLY.overrides
    def request_output_to_completion_response(  # type: ignore[override]
        self, results: list[RequestOutput], *others: Any
    ) -> BaseModel | LargeReply:
        build = partial(super().request_output_to_completion_response, results, *others)
        return LargeReply(build) if _is_large(results) else build()


class ChatServing(OpenAIServingChat):
    """vLLM's chat completions, which may answer with a `LargeReply`."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        # vLLM unpacks a request's images at once, and they stay whole until its one thread has scaled them.
        # An adapter with its own template has its own serving object, so a slow one holds up no other.
        self._unpacking_images = asyncio.Semaphore(2)

    @patch_table.CHAT_RENDERING.overrides
    async def render_chat_request(self, request: ChatCompletionRequest) -> Any:
        if not _has_images(request):
            with validation_errors(TypeError):
                return await super().render_chat_request(request)
        try:
            # Pillow raises SyntaxError for some damaged files.
            with validation_errors(TypeError, SyntaxError):
                async with self._unpacking_images:
                    return await super().render_chat_request(request)
        except (AssertionError, RuntimeError) as error:
            if not any(words in str(error) for words in ("prompt replacement", "prompt placeholders")):
                raise
        raise InvalidRequest(
            "The prompt does not have one place for each image. Remove `truncate_prompt_tokens`, and use a "
            "chat template that writes images."
        )

    @patch_table.CHAT_REPLY.overrides
    async def chat_completion_full_generator(  # type: ignore[override]
        self,
        request: ChatCompletionRequest,
        outputs: AsyncIterator[RequestOutput],
        *others: Any,
        **named: Any,
    ) -> BaseModel | LargeReply:
        results = [output async for output in outputs]
        # With the outputs collected, vLLM's coroutine never suspends, so it can run in another thread.
        build = partial(super().chat_completion_full_generator, request, _replay(results), *others, **named)
        return LargeReply(lambda: asyncio.run(build())) if _is_large(results) else await build()


def _has_images(request: ChatCompletionRequest) -> bool:
    contents = (message.get("content") for message in request.messages)
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return any(isinstance(part, dict) and "image_url" in part for part in parts)


async def _replay(results: Sequence[RequestOutput]) -> AsyncIterator[RequestOutput]:
    for result in results:
        yield result


def _is_large(results: Sequence[RequestOutput]) -> bool:
    in_prompts = sum(len(result.prompt_logprobs or ()) for result in results)
    in_choices = sum(len(choice.logprobs or ()) for result in results for choice in result.outputs)
    return in_prompts + in_choices > _FEW_SCORED_TOKENS
