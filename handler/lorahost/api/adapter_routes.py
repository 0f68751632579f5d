"""The adapter routes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any
from urllib.parse import parse_qsl

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lorahost.adapters.records import UPLOAD, Record
from lorahost.api.call import Call
from lorahost.api.inference_routes import check_model
from lorahost.api.json_body import parse_json
from lorahost.current_tenant import current_tenant
from lorahost.errors import BadRequest, Forbidden, MalformedRequest, TooLarge, describe_invalid, safe_repr
from lorahost.service.adapter_admin import AdapterAdmin, AdapterSource, not_registered
from lorahost.service.service import Service
from lorahost.storage.interfaces import disk_errors
from lorahost.tenants.tenant import Tenant

PAGE = 100
ALIAS = "x-amzn-sagemaker-adapter-alias"
_LONGEST_ARGUMENTS = 2**16
_ARCHIVE_STARTS = (b"\x1f\x8b", b"PK")


class _Arguments(BaseModel):
    """The arguments of all adapter routes, from the path, the query and the body."""

    # DJL passes other arguments on to its handler, so callers may send some.
    model_config = ConfigDict(extra="ignore")

    name: str = ""
    src: str | None = None
    preload: bool | None = None
    pin: bool | None = None
    limit: Annotated[int, Field(ge=0)] = PAGE
    next_page_token: Annotated[int, Field(ge=0)] = 0


async def register(service: Service, call: Call) -> None:
    async with _request(service, call, exists=False) as (admin, given, src):
        if not given.name or not src:
            raise BadRequest(
                "Give `name` and `src`, in the query string or a JSON body, or send an archive as the body."
            )
        record, warnings = await admin.register(
            given.name, src, preload=given.preload is not False, pin=bool(given.pin), tenant=call.tenant
        )
    await _done(call, "registered", record, warnings)


async def update(service: Service, call: Call) -> None:
    async with _request(service, call) as (admin, given, src):
        record, warnings = await admin.update(
            given.name, src, preload=given.preload, pin=given.pin, tenant=call.tenant
        )
    await _done(call, "updated", record, warnings)


async def rollback(service: Service, call: Call) -> None:
    async with _request(service, call) as (admin, given, _):
        record = await admin.rollback(given.name)
    await _done(call, "rolled back", record, [])


async def unregister(service: Service, call: Call) -> None:
    async with _request(service, call) as (admin, given, _):
        await admin.unregister(given.name)
    await _done(call, "unregistered", None, [])


async def describe(service: Service, call: Call) -> None:
    async with _request(service, call) as (admin, given, _):
        await call.reply(_described(call, given.name, await admin.describe(given.name)))


async def listing(service: Service, call: Call) -> None:
    async with _request(service, call, exists=False) as (_, given, _):
        catalog = service.adapters.catalog
        names = catalog.names(call.tenant)
        start, stop = given.next_page_token, given.next_page_token + min(given.limit or PAGE, PAGE)
        page = [_described(call, name, catalog.records[name]) for name in names[start:stop]]
        await call.reply({"adapters": page} | ({"nextPageToken": str(stop)} if stop < len(names) else {}))


def _described(call: Call, name: str, record: Record) -> dict[str, Any]:
    versions = {
        "version": record.current.digest,
        "previous_version": record.previous and record.previous.digest,
    }
    # The server's paths and buckets are not for tenants to know.
    src = "" if call.tenant and record.current.src != UPLOAD else record.current.src
    return {"name": name, "src": src, "preload": record.preload, "pin": record.pin} | versions


async def _done(call: Call, action: str, record: Record | None, warnings: list[str]) -> None:
    if record:
        call.answered_by([record.current.digest])
    status = {"status": f"Adapter {call.headers.get(ALIAS) or call.adapter} {action}"}
    await call.reply(status | ({"warnings": warnings} if warnings else {}))


@asynccontextmanager
async def _request(
    service: Service, call: Call, *, exists: bool = True
) -> AsyncIterator[tuple[AdapterAdmin, _Arguments, AdapterSource | None]]:
    """The call's arguments and source, if its key allows them. With `exists` the name must be in use."""
    check_model(service, call)
    adapters = service.adapters
    body, start = call.iter_body(service.settings.max_adapter_size, "max_adapter_size"), b""
    while not _is_archive(start) and (block := await anext(body, None)) is not None:
        start += block
        if len(start) > _LONGEST_ARGUMENTS and not _is_archive(start):
            raise TooLarge("The body is neither an archive nor arguments of up to 64 KiB.")
    given = _arguments(call, b"" if _is_archive(start) else start)
    call.adapter = given.name[:256] or None
    current_tenant.set(service.tenant_of(call.tenant, call.adapter).name)
    if call.tenant:
        _check_rights(call.tenant, given, exists=exists)
    if not _is_archive(start):
        yield adapters.admin, given, given.src or None
        return
    if given.src:
        raise BadRequest("Give `src` or an archive as the body, not both.")
    adapters.admin.check_source(UPLOAD)
    async with adapters.loader.scratch() as folder:
        # The reader goes by an archive's content, and by its name only to see that it is one.
        path = folder / "upload.tar"
        with disk_errors("The upload"), path.open("wb") as file:
            await asyncio.to_thread(file.write, start)
            async for block in body:
                await asyncio.to_thread(file.write, block)
        yield adapters.admin, given, path


def _check_rights(tenant: Tenant, given: _Arguments, *, exists: bool) -> None:
    """Looks at nothing but the arguments, so no answer says whether another tenant's adapter exists."""
    if given.src:
        raise Forbidden("A tenant may not name a `src`. Send the adapter's archive as the body.")
    if given.pin:
        raise Forbidden("A pin takes a slot from all other tenants, so it needs option.admin_key.")
    if exists and not tenant.owns(given.name):
        raise not_registered(given.name)
    if given.name and not tenant.owns(given.name):
        raise Forbidden(f"This tenant's adapters must be named as one of {safe_repr(list(tenant.adapters))}.")


def _is_archive(start: bytes) -> bool:
    return start.startswith(_ARCHIVE_STARTS) or start[257:262] == b"ustar"


def _arguments(call: Call, body: bytes) -> _Arguments:
    is_form = "form-urlencoded" in call.headers.get("content-type", "") and b"{" not in body[:8]
    try:
        in_body = (
            dict(parse_qsl(body.decode(errors="replace")))
            if is_form or not body.strip()
            else parse_json(body)
        )
        in_path = {"name": call.arguments["path_name"]} if "path_name" in call.arguments else {}
        in_query = {name: value for name, value in call.arguments.items() if value}
        return _Arguments.model_validate(in_body | in_query | in_path)
    except MalformedRequest as error:
        raise BadRequest(str(error)) from None
    except ValidationError as error:
        raise BadRequest(describe_invalid(error)) from None
