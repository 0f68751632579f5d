"""Bodies with `prompt` or `messages`, which vLLM's OpenAI layer answers."""

import asyncio
from contextlib import aclosing
from typing import Any

from lorahost.api.call import Call, Framing
from lorahost.api.protocols.lmi_tgi_responses import Json
from lorahost.engine.frontend.openai_layer import parse_request
from lorahost.errors import InvalidRequest
from lorahost.service.service import Lease, Service

MAX_MESSAGES = 10_000


async def generate_openai(
    service: Service, call: Call, lease: Lease, body: Json, *, chat: bool, framing: Framing
) -> Any:
    """Streams and returns None, or returns the reply."""
    _check_size(service, body)
    is_long = len(call.headers.get("content-length", "unknown")) > 5
    request = (
        await asyncio.to_thread(parse_request, body, chat=chat) if is_long else parse_request(body, chat=chat)
    )
    prompt = getattr(request, "prompt", None)
    prompts = len(prompt) if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else 1
    if prompts * (request.n or 1) > service.settings.max_choices:
        raise InvalidRequest(
            f"A request may ask for option.max_choices={service.settings.max_choices} completions at most."
        )
    await lease.take_slot()
    reply = await lease.model.text.openai.completion(request, lease.model)
    if isinstance(reply, dict):
        return reply
    async with aclosing(reply) as chunks:
        async for chunk in chunks:
            await call.emit(framing, await lease.formatters.format_output(chunk))
    if framing == "sse":
        await call.emit(framing, "[DONE]")
    return None


def _check_size(service: Service, body: Json) -> None:
    for field, limit in (("messages", MAX_MESSAGES), ("stop", service.settings.max_stop_sequences)):
        if isinstance(body.get(field), list) and len(body[field]) > limit:
            raise InvalidRequest(f"`{field}` may hold {limit:,} items at most.")
