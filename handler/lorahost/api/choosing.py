"""Every way that a request can name an adapter, in order of precedence."""

from typing import Any

from lorahost.api.call import Call
from lorahost.errors import InvalidRequest, shown
from lorahost.service.adapters import Choice

IDENTIFIER = "x-amzn-sagemaker-adapter-identifier"
_SOURCES = ("hub", "local", "s3")


def choose(call: Call, body: dict[str, Any]) -> Choice | list[Choice | None] | None:
    """A list has one choice for each input. None is the base model."""
    if named := call.headers.get(IDENTIFIER) or call.arguments.get("adapter"):
        return Choice(named)
    adapters = body.get("adapters")
    if isinstance(adapters, list) and adapters:
        choices = [_named("adapters", name) for name in adapters]
        return choices[0] if len(choices) == 1 else choices
    if choice := _named("adapters", adapters or None if isinstance(adapters, list) else adapters):
        return choice
    parameters = body.get("parameters")
    if isinstance(parameters, dict) and (choice := _named("adapter_id", parameters.get("adapter_id"))):
        source = parameters.get("adapter_source")
        if source is not None and source not in _SOURCES:
            raise InvalidRequest(f"adapter_source must be one of {', '.join(_SOURCES)}, not {shown(source)}.")
        return Choice(choice.name, source or "hub", insisted=source is not None)
    # A near miss must not be answered by the base model.
    for misplaced in ("adapter", "adapter_id", "adapter_name", "lora"):
        if body.get(misplaced):
            raise InvalidRequest(f'`{misplaced}` is not read. Name the adapter as "adapters": "NAME".')
    return _named("model", body.get("model"))


def _named(field: str, name: object) -> Choice | None:
    if name is not None and not isinstance(name, str):
        raise InvalidRequest(f"`{field}` must be an adapter's name, as a string.")
    return Choice(name) if name else None
