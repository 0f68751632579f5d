"""Reads a call to an adapter route: its arguments, any uploaded archive, and whether its key allows them."""

import asyncio
import difflib
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import parse_qsl

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from lorahost.adapters.recipe import Recipe, recipe_json
from lorahost.adapters.records import UPLOAD, Percent
from lorahost.api.call import Call
from lorahost.api.inference_routes import check_model
from lorahost.api.json_body import parse_json
from lorahost.current_tenant import current_tenant
from lorahost.errors import (
    BadRequest,
    Forbidden,
    InvalidRequest,
    MalformedRequest,
    TooLarge,
    describe_invalid,
    safe_repr,
)
from lorahost.service.adapter_admin import not_registered
from lorahost.service.service import Service
from lorahost.service.version_reader import AdapterSource
from lorahost.storage.interfaces import disk_errors
from lorahost.tenants.tenant import Tenant

PAGE = 100
_LONGEST_ARGUMENTS = 2**16
_MOST_WARNINGS = 10
_UNSHARED = (
    "This changed one replica alone, which had the name from /v1/load_lora_adapter. Any adapter of that name "
    "in the registry is as it was: change that once the replica's own is unloaded."
)
_ARCHIVE_STARTS = (b"\x1f\x8b", b"PK")


def _percentage(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("give a number from 0 to 100")
    return value.strip().removesuffix("%") if isinstance(value, str) else value


class Arguments(BaseModel):
    """The arguments of all adapter routes, from the path, the query and the body."""

    name: str = ""
    src: str | None = None
    # A recipe. In a query or a form it is JSON as text.
    merged_adapters: dict[str, Any] | str | None = None
    preload: bool | None = None
    pin: bool | None = None
    load_inplace: bool = False
    traffic: Annotated[Percent | None, BeforeValidator(_percentage)] = None
    version: str | None = None
    store: bool = False
    limit: Annotated[int, Field(ge=0)] = PAGE
    next_page_token: Annotated[int, Field(ge=0)] = 0


@dataclass(frozen=True)
class AdapterRequest:
    """One call's arguments, and a warning for each that its route does not take."""

    given: Arguments
    src: AdapterSource | None
    warnings: list[str]


@asynccontextmanager
async def adapter_request(
    service: Service, call: Call, takes: Sequence[str] = (), *, exists: bool = True
) -> AsyncIterator[AdapterRequest]:
    """Reads the arguments that a route `takes`. With `exists`, the path names an adapter that is in use."""
    check_model(service, call)
    adapters = service.adapters
    body, start = call.iter_body(service.settings.max_adapter_size, "max_adapter_size"), b""
    while not _is_archive(start) and (block := await anext(body, None)) is not None:
        start += block
        if len(start) > _LONGEST_ARGUMENTS and not _is_archive(start):
            raise TooLarge("The body is neither an archive nor arguments of up to 64 KiB.")
    given, warnings = _arguments(call, b"" if _is_archive(start) else start, takes, has_name=exists)
    call.adapter = given.name[:256] or None
    current_tenant.set(service.tenant_of(call.tenant, call.adapter).name)
    src = _source_of(given)
    is_reading = call.route.startswith(("GET", "HEAD"))
    if call.tenant:
        _check_rights(call.tenant, given, src, exists=exists, is_reading=is_reading)
    if (
        not is_reading
        and adapters.admin.is_unshared(given.name)
        and not adapters.components.knows(given.name)
    ):
        warnings.append(_UNSHARED)
    if not _is_archive(start):
        yield AdapterRequest(given, src, warnings)
        return
    if src:
        option = "merged_adapters" if isinstance(src, Recipe) else "src"
        raise BadRequest(f"Give `{option}` or an archive as the body, not both.")
    adapters.admin.check_source(UPLOAD)
    async with adapters.loader.scratch() as folder:
        # The reader goes by an archive's content, and by its name only to see that it is one.
        path = folder / "upload.tar"
        with disk_errors("The upload"), path.open("wb") as file:
            await asyncio.to_thread(file.write, start)
            async for block in body:
                await asyncio.to_thread(file.write, block)
        yield AdapterRequest(given, path, warnings)


def _source_of(given: Arguments) -> str | Recipe | None:
    if given.src and given.merged_adapters is not None:
        raise BadRequest("Give `src` or `merged_adapters`, not both.")
    # A merge's `src`, as GET shows it, may be sent back.
    merged = recipe_json(given.src) if given.src else given.merged_adapters
    if merged is None:
        return given.src or None
    try:
        return Recipe.read(parse_json(merged.encode(errors="replace")) if isinstance(merged, str) else merged)
    except MalformedRequest as error:
        raise BadRequest(f"`merged_adapters` must be a JSON object. {error}") from None
    except InvalidRequest as error:
        raise BadRequest(str(error)) from None


def _check_rights(
    tenant: Tenant, given: Arguments, src: str | Recipe | None, *, exists: bool, is_reading: bool
) -> None:
    """Looks at nothing but the arguments, so no answer says whether another tenant's adapter exists."""
    if isinstance(src, str):
        raise Forbidden("A tenant may not name a `src`. Send the adapter's archive as the body.")
    if given.pin:
        raise Forbidden("A pin takes a slot from all other tenants, so it needs option.admin_key.")
    if is_reading:
        # A name can be read in several ways there, and the resolver tries only those that are the tenant's.
        return
    if exists and not tenant.owns(given.name):
        raise not_registered(given.name)
    if given.name and not tenant.owns(given.name):
        raise Forbidden(f"This tenant's adapters must be named as one of {safe_repr(list(tenant.adapters))}.")


def _is_archive(start: bytes) -> bool:
    return start.startswith(_ARCHIVE_STARTS) or start[257:262] == b"ustar"


def _arguments(
    call: Call, body: bytes, takes: Sequence[str], *, has_name: bool
) -> tuple[Arguments, list[str]]:
    is_form = "form-urlencoded" in call.headers.get("content-type", "") and b"{" not in body[:8]
    in_json: dict[str, Any] = {}
    in_form: dict[str, str] = {}
    try:
        if is_form or not body.strip():
            in_form = dict(parse_qsl(body.strip().decode(errors="replace"), keep_blank_values=True))
        else:
            in_json = parse_json(body)
    except MalformedRequest as error:
        raise BadRequest(str(error)) from None
    in_path = {"name": call.arguments["path_name"]} if "path_name" in call.arguments else {}
    in_query = {name: value for name, value in call.arguments.items() if not name.startswith("path_")}
    filled = {name: value for name, value in [*in_form.items(), *in_query.items()] if value}
    sent = in_json | filled | in_path
    # As from a script's unset variable. Taken for absent, it would send all requests to untried weights.
    if empty := {"traffic", "version"}.intersection(takes, in_form | in_query).difference(sent):
        raise BadRequest(f"`{empty.pop()}` is empty. Give it a value, or leave it out.")
    known = {*takes, "name"} if has_name else set(takes)
    # DJL passes other arguments on to its handler, so callers may send some: they are no error.
    unknown = [name for name in in_json | in_form | in_query if name not in known]
    try:
        given = Arguments.model_validate({name: value for name, value in sent.items() if name in known})
    except ValidationError as error:
        raise BadRequest(describe_invalid(error)) from None
    return given, [_ignored(name, takes) for name in unknown[:_MOST_WARNINGS]]


def _ignored(name: str, takes: Sequence[str]) -> str:
    nearest = difflib.get_close_matches(name[:100].lower(), takes, n=1, cutoff=0)
    advice = f"The nearest that this route takes is `{nearest[0]}`." if nearest else "This route takes none."
    return f"The argument {safe_repr(name)} was ignored. {advice}"
