"""Every way that a request can name an adapter, in order of precedence."""

import sys
from dataclasses import replace
from typing import Any

from lorahost.adapters.recipe import Recipe
from lorahost.api.call import Call
from lorahost.errors import InvalidRequest, safe_repr
from lorahost.service.merge_names import merge_name
from lorahost.service.resolvers.resolver import AdapterRef
from lorahost.service.service import Service

IDENTIFIER = "x-amzn-sagemaker-adapter-identifier"
# The argument with the component that a caller invokes, where this server stands in for SageMaker.
COMPONENT = "path_component"
# The argument with the NAME of a route under /lora/NAME.
IN_PATH = "path_adapter"
STICKY_KEY = "x-lorahost-sticky-key"
_MERGED = "merged_adapters"
_SOURCES = ("hub", "local", "s3")


async def resolve_endpoint_names(service: Service, call: Call, body: dict[str, Any]) -> None:
    """Passes on the invoked component as SageMaker does, and takes out the names that only mean the base."""
    endpoints = list(filter(None, (service.settings.endpoint_name, call.arguments.get("path_endpoint"))))
    bases = [f"{endpoint}-base" for endpoint in endpoints]

    async def is_base(name: object, among: list[str]) -> bool:
        return name in among and not await service.is_adapter(str(name), call.tenant)

    if (component := call.arguments.get(COMPONENT)) and not await is_base(component, bases):
        call.headers[IDENTIFIER] = component
    elif await is_base(call.headers.get(IDENTIFIER), bases):
        del call.headers[IDENTIFIER]
    if not call.headers.get(IDENTIFIER) and await is_base(body.get("model"), endpoints + bases):
        del body["model"]


def select_adapter(
    call: Call | None, body: dict[str, Any], max_choices: int = sys.maxsize
) -> AdapterRef | list[AdapterRef | None] | None:
    """The adapter that the request names, or a list with one for each input. None is the base model.

    It takes `merged_adapters` out of the body, so that no protocol has to know it. Call it once for a body.
    """
    parameters = given if isinstance(given := body.get("parameters"), dict) else {}
    at_top, in_parameters = body.pop(_MERGED, None), parameters.pop(_MERGED, None)
    named = _select_by_name(call, body, max_choices)
    if at_top is None and in_parameters is None:
        return named
    if at_top is not None and in_parameters is not None:
        raise InvalidRequest(f"`{_MERGED}` is given both in `parameters` and beside them. Remove one.")
    if isinstance(named, list):
        raise InvalidRequest(f"The request has both `{_MERGED}` and a list of `adapters`. Remove one.")
    recipe = Recipe.read(in_parameters if at_top is None else at_top)
    merge = AdapterRef(merge_name(recipe.ids), recipe=recipe, beside=named.name if named else "")
    return _with_source(merge, parameters) if at_top is None else merge


def _select_by_name(
    call: Call | None, body: dict[str, Any], max_choices: int
) -> AdapterRef | list[AdapterRef | None] | None:
    if call and (
        named := call.headers.get(IDENTIFIER) or call.arguments.get(IN_PATH) or call.arguments.get("adapter")
    ):
        return AdapterRef(named, as_component=bool(call.headers.get(IDENTIFIER)))
    adapters = body.get("adapters")
    if isinstance(adapters, list):
        # Before any is read, as a body can hold millions.
        if len(adapters) > max_choices:
            raise InvalidRequest(
                f"`adapters` has {len(adapters):,} names, and option.max_choices={max_choices} is the most "
                "for one request. Split it, or raise that option."
            )
        refs = [_named("adapters", name) for name in adapters]
        if refs:
            return refs[0] if len(refs) == 1 else refs
    elif ref := _named("adapters", adapters):
        return ref
    parameters = body.get("parameters")
    if isinstance(parameters, dict) and (ref := _named("adapter_id", parameters.get("adapter_id"))):
        return _with_source(ref, parameters)
    # A near miss must not be answered by the base model.
    for misplaced in ("adapter", "adapter_id", "adapter_name", "lora"):
        if body.get(misplaced):
            raise InvalidRequest(f'`{misplaced}` is not read. Name the adapter as "adapters": "NAME".')
    for misspelt in ("merge_adapters", "merged_adapter"):
        if body.get(misspelt):
            raise InvalidRequest(f"`{misspelt}` is not read. The field is `{_MERGED}`.")
    return _named("model", body.get("model"))


def _with_source(ref: AdapterRef, parameters: dict[str, Any]) -> AdapterRef:
    source = parameters.get("adapter_source")
    if source is not None and source not in _SOURCES:
        raise InvalidRequest(f"adapter_source must be one of {', '.join(_SOURCES)}, not {safe_repr(source)}.")
    return replace(ref, source=source or "hub", source_is_explicit=source is not None)


def sticky_key(call: Call, body: dict[str, Any]) -> str:
    """What decides the version during a rollout. Without a key of the caller's, that is left to chance."""
    user = body.get("user")
    # The first characters tell callers apart, and a huge one must not take long to hash.
    return (call.headers.get(STICKY_KEY) or (str(user) if isinstance(user, str | int) else "") or call.id)[
        :4096
    ]


def _named(field: str, name: object) -> AdapterRef | None:
    if name is not None and not isinstance(name, str):
        raise InvalidRequest(f"`{field}` must be an adapter's name, as a string.")
    return AdapterRef(name) if name else None
