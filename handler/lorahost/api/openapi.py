"""/openapi.json, made from the table of routes."""

import re
from collections.abc import Sequence

from pydantic.json_schema import models_json_schema

from lorahost import __version__
from lorahost.api.adapter_request import Arguments
from lorahost.api.route_table import RouteRow
from lorahost.text import Json

_SCHEMAS = "#/components/schemas/{model}"
_KEY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "apiKey": {"type": "apiKey", "in": "header", "name": "X-Api-Key"},
}
_ERRORS = {
    "djl": "DJL's error: `code`, `error`, `type` and `message`",
    "tgi": "TGI's error: `error` and `error_type`",
    "tei": "TEI's error: `error` and `error_type`",
    "openai": "OpenAI's error: `error` with `message`, `type`, `param` and `code`",
    "anthropic": "Anthropic's error: `error` with `type` and `message`",
}


def describe_routes(rows: Sequence[RouteRow]) -> Json:
    bodies = dict.fromkeys(row.body for row in rows if row.body)
    _, schemas = models_json_schema([(body, "validation") for body in bodies], ref_template=_SCHEMAS)
    arguments = Arguments.model_json_schema()["properties"]
    paths: dict[str, Json] = {}
    for row in rows:
        paths.setdefault(row.public_path, {})[row.method.lower()] = _operation(row, arguments)
    return {
        "openapi": "3.1.0",
        "info": {"title": "lorahost", "version": __version__},
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": _KEY_SCHEMES},
    }


def _operation(row: RouteRow, arguments: Json) -> Json:
    in_path = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)}", row.public_path)
    ]
    operation: Json = {
        "summary": row.summary,
        "tags": [row.kind],
        "parameters": in_path
        + [{"name": name, "in": "query", "schema": arguments[name]} for name in row.arguments],
        "security": [] if row.kind == "probe" else [{scheme: []} for scheme in _KEY_SCHEMES],
        "responses": {"200": {"description": "Done"}, "default": {"description": _ERRORS[row.dialect]}},
    }
    if row.body:
        schema = {"$ref": _SCHEMAS.format(model=row.body.__name__)}
        operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": schema}}}
    return operation
