"""The inference routes: read the body, choose the adapter, and pass it to the body's protocol."""

from email.message import Message
from typing import Any, Literal

from lorahost.api.call import Call, Framing
from lorahost.api.json_body import read_json
from lorahost.api.leases import lease_selected
from lorahost.api.pooling.handlers import answer_any
from lorahost.api.protocols.lmi_tgi import RouteOptions, generate_text, wants_events
from lorahost.api.protocols.openai import generate_openai
from lorahost.api.request_runner import Handler
from lorahost.api.task_check import require_task, wrong_task
from lorahost.errors import InvalidRequest, MalformedRequest, NotFound, safe_repr
from lorahost.service.service import Service
from lorahost.tasks import Task
from lorahost.text import decode

Schema = Literal["prompt", "inputs", "messages"]
_SCHEMAS: tuple[Schema, ...] = ("prompt", "inputs", "messages")
# Fields that only a body to embed, classify or rerank has.
_POOLING_FIELDS = {"documents", "texts", "text_pair", "text_1", "encoding_format"}
# The charsets beside Unicode that a plain-text body may declare. Some Java clients do so by default.
_LATIN_CHARSETS = ("iso-8859-1", "latin-1", "latin1", "windows-1252")


def inference(schema: Schema | None = None, route: RouteOptions | None = None) -> Handler:
    """The handler of an inference route. Without a schema, the body's keys choose one, as in DJL."""

    async def handler(service: Service, call: Call) -> None:
        check_model(service, call)
        await answer(service, call, await _read_body(service, call), schema, route)

    return handler


async def root(service: Service, call: Call) -> None:
    """POST /, which is TGI's on a server that generates, and otherwise TEI's."""
    if service.engine.task.pools:
        call.dialect = "tei"
        await answer_any(service, call, await _read_body(service, call), prefers_tei=True)
    else:
        await inference("inputs", RouteOptions(tgi=True, strict=True, in_array=True))(service, call)


async def answer(
    service: Service,
    call: Call,
    body: dict[str, Any],
    schema: Schema | None = None,
    route: RouteOptions | None = None,
) -> None:
    compatible = service.settings.tgi_compat
    if service.engine.task.pools and not schema:
        await answer_any(service, call, body, prefers_tei=compatible)
        return
    require_task(service, Task.GENERATION)
    async with lease_selected(service, call, body) as (lease, each, _):
        body = await lease.formatters.format_input(body, lease.session.tokenizer)
        found = _schema_of(service, body, schema)
        if found == "inputs":
            own = route or RouteOptions(tgi=compatible, in_array=compatible)
            reply = await generate_text(service, call, lease, body, own, each)
        elif each:
            raise InvalidRequest("A list of adapters needs a list of `inputs`.")
        else:
            framing: Framing = "sse" if schema or compatible or wants_events(service, call) else "jsonlines"
            reply = await generate_openai(
                service, call, lease, body, chat=found == "messages", framing=framing
            )
    await (call.end_stream() if reply is None else call.reply(await lease.formatters.format_output(reply)))


def check_model(service: Service, call: Call) -> None:
    """Refuses a route under the name of another model. In DJL that name is by default the folder's."""
    name = call.arguments.get("path_model", "")
    if name not in service.base_names | {"model", service.settings.folder.name}:
        raise NotFound(
            f"No model is named {safe_repr(name)}. This server's is {service.settings.served_model_name!r}."
        )


def is_plain_text(call: Call, data: bytes) -> bool:
    return call.headers.get("content-type", "").lower().startswith("text/plain") and data[:1] != b"{"


async def _read_body(service: Service, call: Call) -> dict[str, Any]:
    data = await call.read(service.settings.max_request_size)
    return await parse_body(call, data, takes_list=service.engine.task.pools)


async def parse_body(call: Call, data: bytes, *, takes_list: bool = False) -> dict[str, Any]:
    if is_plain_text(call, data):
        return {"inputs": _plain_text(data, call.headers["content-type"])}
    return await read_json(data, takes_list=takes_list)


def _plain_text(data: bytes, content_type: str) -> str:
    header = Message()
    header["content-type"] = content_type
    charset = header.get_content_charset("")
    try:
        return data.decode(charset) if charset in _LATIN_CHARSETS else decode(data)
    except UnicodeDecodeError as error:
        raise MalformedRequest(f"The body cannot be read as text ({error}). Send it as UTF-8.") from None


def _schema_of(service: Service, body: object, required: Schema | None) -> Schema:
    if not isinstance(body, dict):
        raise MalformedRequest("The input formatter must return a dict.")
    for schema in (required,) if required else _SCHEMAS:
        if schema in body:
            return schema
    if not required and body.keys() & _POOLING_FIELDS:
        raise wrong_task(service, Task.EMBEDDING, Task.CLASSIFICATION)
    raise MalformedRequest(
        f"The body needs {f'`{required}`' if required else '`inputs`, `prompt` or `messages`'}."
    )
