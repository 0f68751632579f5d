"""vLLM's OpenAI classes, changed to build a reply with many log-probs beside the event loop."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion

_FEW_SCORED_TOKENS = 256
# Each further thread would take a share of the interpreter from the loop.
_builder = ThreadPoolExecutor(1, "replies")


@dataclass(frozen=True)
class LargeReply:
    build: Callable[[], Any]

    async def dumped(self) -> dict[str, Any]:
        return await asyncio.get_running_loop().run_in_executor(_builder, self._dump)

    def _dump(self) -> dict[str, Any]:
        reply = self.build()
        # A choice at a time, as pydantic lets no other thread run while it dumps.
        choices = [choice.model_dump() for choice in getattr(reply, "choices", ())]
        rest: dict[str, Any] = reply.model_dump(exclude={"choices"})
        return rest | {"choices": choices}


class Completions(OpenAIServingCompletion):
    def request_output_to_completion_response(self, results: Sequence[Any], *others: Any) -> Any:
        build = partial(super().request_output_to_completion_response, results, *others)
        return LargeReply(build) if _is_large(results) else build()


class Chat(OpenAIServingChat):
    async def chat_completion_full_generator(
        self, request: Any, outputs: AsyncIterator[Any], *others: Any, **named: Any
    ) -> Any:
        results = [output async for output in outputs]
        # Once it has the outputs, it waits for nothing.
        build = partial(super().chat_completion_full_generator, request, _again(results), *others, **named)
        return LargeReply(lambda: asyncio.run(build())) if _is_large(results) else await build()


async def _again(results: Sequence[Any]) -> AsyncIterator[Any]:
    for result in results:
        yield result


def _is_large(results: Sequence[Any]) -> bool:
    in_prompts = sum(len(result.prompt_logprobs or ()) for result in results)
    in_choices = sum(len(choice.logprobs or ()) for result in results for choice in result.outputs)
    return in_prompts + in_choices > _FEW_SCORED_TOKENS
