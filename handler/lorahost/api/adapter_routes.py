"""The adapter routes."""

import asyncio

from lorahost.api.adapter_descriptions import Describer
from lorahost.api.adapter_request import PAGE, AdapterRequest, adapter_request
from lorahost.api.authentication import key_needed
from lorahost.api.call import Call
from lorahost.errors import BadRequest
from lorahost.service.adapter_admin import Outcome, not_registered
from lorahost.service.resolvers.name_order import NameOrder
from lorahost.service.resolvers.resolver import Adapter, MayUse
from lorahost.service.service import Service
from lorahost.text import Json

ALIAS = "x-amzn-sagemaker-adapter-alias"
REGISTER_TAKES = ("name", "src", "merged_adapters", "preload", "pin", "load_inplace")
UPDATE_TAKES = ("src", "merged_adapters", "preload", "pin", "traffic")
ROLLBACK_TAKES = ("version",)
LISTING_TAKES = ("limit", "next_page_token", "store")


async def register(service: Service, call: Call) -> None:
    async with adapter_request(service, call, REGISTER_TAKES, exists=False) as request:
        given = request.given
        if not given.name or not request.src:
            missing = (
                "Give `name` and `src`, in the query string or a JSON body, or send an archive as the body. "
                "A merge has `merged_adapters` in place of `src`."
            )
            raise BadRequest(" ".join([missing, *request.warnings]))
        adapters, preload, pin = service.adapters, given.preload is not False, bool(given.pin)
        if pin and not call.is_admin:
            raise key_needed()
        if adapters.components.is_source(given.name, request.src):
            outcome = await adapters.components.register(given.name, preload=preload, pin=pin)
        elif given.load_inplace and await adapters.catalog.latest(given.name):
            outcome = await adapters.admin.update(
                given.name, request.src, preload=given.preload, pin=given.pin, tenant=call.tenant
            )
        else:
            outcome = await adapters.admin.register(
                given.name, request.src, preload=preload, pin=pin, tenant=call.tenant
            )
    await _done(call, request, "registered", outcome)


async def update(service: Service, call: Call) -> None:
    async with adapter_request(service, call, UPDATE_TAKES) as request:
        given = request.given
        outcome = await service.adapters.admin.update(
            given.name,
            request.src,
            preload=given.preload,
            pin=given.pin,
            traffic=given.traffic,
            tenant=call.tenant,
        )
    await _done(call, request, "updated", outcome)


async def promote(service: Service, call: Call) -> None:
    async with adapter_request(service, call) as request:
        outcome = await service.adapters.admin.promote(request.given.name, call.tenant)
    await _done(call, request, "promoted", outcome)


async def rollback(service: Service, call: Call) -> None:
    async with adapter_request(service, call, ROLLBACK_TAKES) as request:
        outcome = await service.adapters.admin.rollback(
            request.given.name, request.given.version, call.tenant
        )
    await _done(call, request, "rolled back", outcome)


async def unregister(service: Service, call: Call) -> None:
    async with adapter_request(service, call) as request:
        if not await service.adapters.components.unregister(request.given.name):
            # A call without a key gets this far if the name has a component's folder.
            if not (call.is_admin or call.tenant):
                raise key_needed()
            await service.adapters.admin.unregister(request.given.name)
    await _done(call, request, "unregistered", Outcome(None, []))


async def describe(service: Service, call: Call) -> None:
    async with adapter_request(service, call) as request:
        adapter = await _find(service, call, request.given.name)
        await _reply(call, (await Describer.create(service, call)).adapter(adapter), request.warnings)


async def versions(service: Service, call: Call) -> None:
    async with adapter_request(service, call) as request:
        # This path also describes an adapter whose own name ends in /versions.
        whole = f"{request.given.name}/versions"
        if _may_use(call)(whole) and (record := await service.adapters.catalog.find(whole)):
            described = (await Describer.create(service, call)).adapter(Adapter(whole, "registered", record))
        else:
            adapter = await _find(service, call, request.given.name)
            described = (await Describer.create(service, call)).versions(adapter)
        await _reply(call, described, request.warnings)


async def listing(service: Service, call: Call) -> None:
    async with adapter_request(service, call, LISTING_TAKES, exists=False) as request:
        start, limit = min(request.given.next_page_token, 2**62), min(request.given.limit or PAGE, PAGE)
        if request.given.store:
            resolver = service.adapters.resolver
            order = await asyncio.to_thread(NameOrder, await resolver.store_names())
            names, has_more = await asyncio.to_thread(order.page, call.tenant, start, limit)
            adapters = list(map(resolver.as_last_seen, names))
        else:
            records, has_more = await service.adapters.catalog.page(call.tenant, start, limit)
            adapters = [Adapter(name, "registered", record) for name, record in records.items()]
        page: Json = {"adapters": list(map((await Describer.create(service, call)).adapter, adapters))}
        await _reply(
            call, page | ({"nextPageToken": str(start + limit)} if has_more else {}), request.warnings
        )


async def _find(service: Service, call: Call, name: str) -> Adapter:
    if (adapter := await service.adapters.resolver.find(name, _may_use(call))) is None:
        raise not_registered(name)
    return adapter


def _may_use(call: Call) -> MayUse:
    return call.tenant.owns if call.tenant else lambda _name: True


async def _done(call: Call, request: AdapterRequest, action: str, outcome: Outcome) -> None:
    if outcome.digest:
        call.answered_by([outcome.digest])
    status = {"status": f"Adapter {call.headers.get(ALIAS) or call.adapter} {action}"}
    await _reply(call, status, request.warnings + outcome.warnings)


async def _reply(call: Call, body: Json, warnings: list[str]) -> None:
    await call.reply(body | ({"warnings": warnings} if warnings else {}))
