"""The routes of vLLM's server beyond chats and completions: Responses, Messages and the tokenizer."""

import asyncio
from contextlib import aclosing
from functools import partial

from lorahost.api.call import Call
from lorahost.api.json_body import SMALL_BODY, read_json
from lorahost.api.leases import lease_one
from lorahost.api.protocols.chat_images import image_parts, inline_images
from lorahost.api.protocols.lmi_tgi_parameters import Parameters
from lorahost.api.protocols.openai import check_size
from lorahost.api.request_runner import Handler
from lorahost.api.task_check import require_task
from lorahost.engine.interface import Api, ApiRequest, CheckMessages
from lorahost.errors import InvalidRequest, TooLarge
from lorahost.service.formatters import Formatters
from lorahost.service.service import Lease, Service
from lorahost.tasks import Task
from lorahost.text import Json

# Some requests tokenise more text than the model takes. All callers share the thread that reads it.
_LEAST_TEXT_LIMIT, _BYTES_A_TOKEN = 2**20, 8
_MOST_PARTS = 1000


def conversation(api: Api) -> Handler:
    """The handler of /v1/responses, /v1/messages or its count_tokens."""

    async def handler(service: Service, call: Call) -> None:
        body = await _read_body(service, call)
        require_task(service, Task.GENERATION)
        if api == "responses":
            check_size(service, body, messages="input")
            _check_parts(body.get("input"))
        else:
            check_size(service, body, stop="stop_sequences")
            _check_parts(body.get("messages"))
        check = _inlining_images(service, call, body)
        if api == "responses" and body.get("truncation") == "auto":
            # vLLM tokenises all of such a text, however little of it is kept.
            check = _limiting_text(service, call, body, may_have_images=isinstance(body.get("input"), list))
        async with lease_one(service, call, body) as lease:
            request = await _parse(call, lease, api, body)
            if api != "count_tokens":
                _refuse_formatters(lease)
                lease.gate.expect(1)
            reply = await request.respond(check)
            if not isinstance(reply, dict):
                async with aclosing(reply) as events:
                    async for event in events:
                        await call.emit("typed_sse", event)
        await (call.reply(reply) if isinstance(reply, dict) else call.end_stream())

    return handler


async def tokenize(service: Service, call: Call) -> None:
    body = await _read_body(service, call)
    if "inputs" in body and not body.keys() & {"prompt", "messages"}:
        await _tokenize_as_tgi(service, call, body)
        return
    check_size(service, body)
    check = _limiting_text(service, call, body, may_have_images="prompt" not in body)
    async with lease_one(service, call, body) as lease:
        reply = await (await _parse(call, lease, "tokenize", body)).respond(check)
    await call.reply(reply)


async def detokenize(service: Service, call: Call) -> None:
    body = await _read_body(service, call)
    _check_text_size(service, call.body_size)
    async with lease_one(service, call, body) as lease:
        request = await _parse(call, lease, "detokenize", body)
        reply = await request.respond(_inlining_images(service, call, body))
    await call.reply(reply)


async def tokenizer_info(service: Service, call: Call) -> None:
    async with lease_one(service, call, {"model": call.arguments.get("model")}) as lease:
        described = await asyncio.to_thread(lease.session.describe_tokenizer)
    await call.reply(described)


async def _tokenize_as_tgi(service: Service, call: Call, body: Json) -> None:
    call.dialect = "tgi"
    text, special = body["inputs"], body.get("add_special_tokens", True)
    if not isinstance(text, str) or not isinstance(special, bool):
        raise InvalidRequest("`inputs` must be a string, and `add_special_tokens` true or false.")
    _check_text_size(service, call.body_size)
    keep_last = Parameters.read(body.get("parameters")).truncate
    async with lease_one(service, call, body) as lease:
        tokens = await lease.session.locate_tokens(text, keep_last, add_special_tokens=special)
    await call.reply(tokens)


async def _read_body(service: Service, call: Call) -> Json:
    return await read_json(await call.read(service.settings.max_request_size))


async def _parse(call: Call, lease: Lease, api: Api, body: Json) -> ApiRequest:
    parse = partial(lease.session.parse, api, body)
    # An item of a response is tried against dozens of kinds, so even a small body takes long.
    is_quick = call.body_size < SMALL_BODY and api != "responses"
    return parse() if is_quick else await asyncio.to_thread(parse)


def _inlining_images(service: Service, call: Call, body: Json) -> CheckMessages:
    return lambda chat: inline_images(body | {"messages": chat}, service.settings, call.count_body_bytes)


def _limiting_text(service: Service, call: Call, body: Json, *, may_have_images: bool) -> CheckMessages:
    """As `_inlining_images`, and also refuses too long a text: at once, if the body is nothing but text."""
    if not (may_have_images and service.settings.takes_images):
        _check_text_size(service, call.body_size)

    async def check(messages: list[Json]) -> None:
        images = sum(len(str(part["image_url"])) for part in image_parts(messages))
        _check_text_size(service, call.body_size - images)
        await _inlining_images(service, call, body)(messages)

    return check


def _refuse_formatters(lease: Lease) -> None:
    """A formatter may guard or rewrite what the model is asked, so no route may pass it by."""
    if lease.formatters != Formatters():
        raise InvalidRequest(
            "This model has formatters in a model.py, which do not know this API's bodies. Use "
            "/v1/chat/completions or /invocations."
        )


def _check_parts(messages: object) -> None:
    """pydantic checks a message's parts in one call, during which no other thread runs."""
    for message in messages if isinstance(messages, list) else ():
        lists = (
            (one for one in message.values() if isinstance(one, list)) if isinstance(message, dict) else ()
        )
        if any(len(parts) > _MOST_PARTS for parts in lists):
            raise InvalidRequest(f"A message may have {_MOST_PARTS:,} parts at most. Join its texts.")


def _check_text_size(service: Service, size: int) -> None:
    if size > (limit := max(_LEAST_TEXT_LIMIT, _BYTES_A_TOKEN * service.engine.max_model_len)):
        raise TooLarge(
            f"This request may have {limit:,} bytes, beside images. Split the text, or shorten it."
        )
