"""Bodies with `prompt` or `messages`, which vLLM's OpenAI layer answers."""

import asyncio
import json
from contextlib import aclosing
from functools import partial

from lorahost.api.call import Call, Framing
from lorahost.api.json_body import SMALL_BODY
from lorahost.api.protocols.chat_images import inline_images
from lorahost.errors import InvalidRequest
from lorahost.service.service import Lease, Service
from lorahost.text import Json

MAX_MESSAGES, MAX_ITEMS = 10_000, 20_000


async def generate_openai(
    service: Service, call: Call, lease: Lease, body: Json, *, chat: bool, framing: Framing
) -> Json | None:
    """Returns the reply, or streams it and returns None."""
    check_size(service, body)
    if chat:
        await inline_images(body, service.settings, call.count_body_bytes)
    parse = partial(lease.session.parse_openai, body, chat=chat)
    request = parse() if call.body_size < SMALL_BODY else await asyncio.to_thread(parse)
    if request.choices > service.settings.max_choices:
        raise InvalidRequest(
            f"A request may ask for option.max_choices={service.settings.max_choices} completions at most."
        )
    lease.gate.expect(request.choices, in_rounds=bool(body.get("use_beam_search")))
    reply = await request.respond(None if lease.formatters.output else call.sink(framing))
    if isinstance(reply, dict):
        return reply
    async with aclosing(reply) as chunks:
        async for chunk in chunks:
            if lease.formatters.output:
                decoded = json.loads(chunk) if isinstance(chunk, bytes) else chunk
                await call.emit(framing, await lease.formatters.format_output(decoded))
            else:
                await call.emit(framing, chunk)
    if framing == "sse":
        await call.emit(framing, "[DONE]")
    return None


def check_size(service: Service, body: Json, messages: str = "messages", stop: str = "stop") -> None:
    """`messages` and `stop` are the body's names for those two lists."""
    for field, limit in ((messages, MAX_MESSAGES), (stop, service.settings.max_stop_sequences)):
        if isinstance(body.get(field), list) and len(body[field]) > limit:
            raise InvalidRequest(f"`{field}` may hold {limit:,} items at most.")
    if sum(_count_parts(body.get(field)) for field in (messages, "tools", "system")) > MAX_ITEMS:
        raise InvalidRequest(f"A request may hold {MAX_ITEMS:,} messages, parts and tools. Join its texts.")


def _count_parts(items: object) -> int:
    """vLLM makes an object of each in the event loop. A tool's result has parts within a part."""
    if not isinstance(items, list):
        return 0
    inner = (one.get(field) for one in items if isinstance(one, dict) for field in ("content", "output"))
    return len(items) + sum(map(_count_parts, inner))
