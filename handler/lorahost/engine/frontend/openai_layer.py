"""vLLM's own OpenAI layer: chat templates, tools, structured output and log-probs."""

import asyncio
import copy
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.models.protocol import BaseModelPath
from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.renderers.online_renderer import OnlineRenderer

from lorahost.engine.frontend.large_replies import Chat, Completions, LargeReply
from lorahost.engine.frontend.vllm_errors import vllm_errors
from lorahost.errors import GenerationFailed, InvalidRequest, safe_repr

if TYPE_CHECKING:
    from lorahost.engine.frontend.request_submitter import Model

Json = dict[str, Any]


def parse_request(body: Json, *, chat: bool) -> Any:
    schema = ChatCompletionRequest if chat else CompletionRequest
    try:
        with vllm_errors():
            # The adapter has been chosen already.
            request = schema.model_validate(body | {"model": None})
    except (AttributeError, LookupError) as error:
        # Some of vLLM's checks look inside a field before its type has been checked.
        raise InvalidRequest(f"A field has the wrong type or lacks a key: {safe_repr(str(error))}.") from None
    # Without a side, vLLM tokenises all of a text however little of it is kept.
    if request.truncate_prompt_tokens is not None:
        request.truncation_side = request.truncation_side or "left"
    return request


class OpenAILayer:
    def __init__(self, llm: Any, options: Json) -> None:
        templates = {
            "request_logger": None,
            "chat_template": options["chat_template"],
            "chat_template_content_format": options.get("chat_template_content_format", "auto"),
            "trust_request_chat_template": options.get("trust_request_chat_template", False),
            "default_chat_template_kwargs": options.get("default_chat_template_kwargs"),
            "enable_auto_tools": options.get("enable_auto_tool_choice", False),
            "tool_parser": options.get("tool_call_parser"),
            "reasoning_parser": llm.vllm_config.structured_outputs_config.reasoning_parser,
        }
        shared = {
            "online_renderer": OnlineRenderer(llm.model_config, llm.renderer, **templates),
            "enable_prompt_tokens_details": options.get("enable_prompt_tokens_details", False),
        }
        models = OpenAIServingModels(llm, [])
        role = options.get("response_role", "assistant")
        self._chat = Chat(llm, models, role, **shared, **templates)
        self._completion = Completions(llm, models, request_logger=None, **shared)

    async def answer(self, request: Any, model: "Model") -> Json | AsyncGenerator[Json, None]:
        chat = isinstance(request, ChatCompletionRequest)
        serving = copy.copy(self._chat if chat else self._completion)
        serving.engine_client, serving.models = model, copy.copy(serving.models)
        serving.models.base_model_paths = [BaseModelPath(model.name, model.name)]
        with vllm_errors():
            reply = await (serving.create_chat_completion if chat else serving.create_completion)(request)
            if isinstance(reply, LargeReply):
                return _checked(await reply.dumped(), model)
        if (task := asyncio.current_task()) and task.cancelling():
            # vLLM has turned the cancellation into a reply.
            raise asyncio.CancelledError
        if isinstance(reply, AsyncGenerator):
            return _chunks(reply, model)
        dumped: Json = reply.model_dump()
        return _checked(dumped, model)


async def _chunks(events: AsyncGenerator[str, None], model: "Model") -> AsyncGenerator[Json, None]:
    async with aclosing(events):
        async for event in events:
            if event.startswith("data: {"):
                yield _checked(json.loads(event.removeprefix("data: ")), model)


def _checked(reply: Json, model: "Model") -> Json:
    if "error" not in reply:
        return reply
    if reply["error"]["code"] >= 500:
        raise model.failure or GenerationFailed("The engine could not finish this request.")
    raise InvalidRequest(reply["error"]["message"])
