"""The inference routes: read the body, choose the adapter, and pass it to the body's protocol."""

from typing import Any, Literal

from lorahost.api.adapter_selection import choose
from lorahost.api.call import Call, Framing
from lorahost.api.json_body import read_json
from lorahost.api.protocols.lmi_tgi import RouteOptions, generate_text, wants_events
from lorahost.api.protocols.openai import generate_openai
from lorahost.api.request_runner import Handler
from lorahost.errors import InvalidRequest, MalformedRequest, NotFound, safe_repr
from lorahost.service.service import Service
from lorahost.text import decode

Schema = Literal["prompt", "inputs", "messages"]
_SCHEMAS: tuple[Schema, ...] = ("prompt", "inputs", "messages")


def inference(schema: Schema | None = None, route: RouteOptions | None = None) -> Handler:
    """Without a schema the body's shape picks one, as on DJL's routes."""

    async def handler(service: Service, call: Call) -> None:
        check_model(service, call)
        compatible = service.settings.tgi_compat
        body = await _read_body(service, call)
        chosen = choose(call, body)
        one, each = (None, chosen) if isinstance(chosen, list) else (chosen, None)
        call.adapter = one.name[:256] if one else None
        async with service.lease(one, counted=not each) as lease:
            if lease.version:
                call.answered_by([lease.version])
            body = await lease.formatters.format_input(body, lease.model.text.tokenizer)
            found = _schema_of(body, schema)
            if found == "inputs":
                own = route or RouteOptions(tgi=compatible, in_array=compatible)
                reply = await generate_text(service, call, lease, body, own, each)
            elif each:
                raise InvalidRequest("A list of adapters needs a list of `inputs`.")
            else:
                framing: Framing = (
                    "sse" if schema or compatible or wants_events(service, call) else "jsonlines"
                )
                reply = await generate_openai(
                    service, call, lease, body, chat=found == "messages", framing=framing
                )
        # The adapter has been let go, so a caller who reads slowly holds nothing.
        await (
            call.end_stream() if reply is None else call.reply(await lease.formatters.format_output(reply))
        )

    return handler


def check_model(service: Service, call: Call) -> None:
    """For DJL's routes under a model's name, which by default is its folder's."""
    name = call.arguments.get("path_model", "")
    if name not in service.base_names | {"model", service.settings.folder.name}:
        raise NotFound(
            f"No model is named {safe_repr(name)}. This server's is {service.settings.served_model_name!r}."
        )


async def _read_body(service: Service, call: Call) -> dict[str, Any]:
    data = await call.read(service.settings.max_request_size)
    if call.headers.get("content-type", "").lower().startswith("text/plain") and data[:1] != b"{":
        return {"inputs": decode(data)}
    return await read_json(data)


def _schema_of(body: object, required: Schema | None) -> Schema:
    if not isinstance(body, dict):
        raise MalformedRequest("The input formatter must return a dict.")
    for schema in (required,) if required else _SCHEMAS:
        if schema in body:
            return schema
    raise MalformedRequest(
        f"The body needs {f'`{required}`' if required else '`inputs`, `prompt` or `messages`'}."
    )
