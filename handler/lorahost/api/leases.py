"""From the adapters that a call names to its leases on them."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import asynccontextmanager
from typing import Any, NamedTuple, TypeVar

from lorahost.api.adapter_selection import resolve_endpoint_names, select_adapter, sticky_key
from lorahost.api.call import Call
from lorahost.errors import InvalidRequest, safe_repr
from lorahost.service.resolvers.resolver import AdapterRef
from lorahost.service.service import Lease, Service
from lorahost.text import Json

T = TypeVar("T")


class Selection(NamedTuple):
    """What a call runs on."""

    # With a list of adapters it is the base's, and only lends its tokenizer and formatters.
    lease: Lease
    # That list, with one adapter for each input.
    each: list[AdapterRef | None] | None
    # The model's name in a reply.
    name: str


@asynccontextmanager
async def lease_selected(service: Service, call: Call, body: Json) -> AsyncIterator[Selection]:
    """Holds the adapter that the call names, or the base."""
    await resolve_endpoint_names(service, call, body)
    chosen = select_adapter(call, body, service.settings.max_choices)
    call.sticky_key = sticky_key(call, body)
    one, each = (None, chosen) if isinstance(chosen, list) else (chosen, None)
    async with service.lease(one, call.ticket, call.uses, call.sticky_key, runs=not each) as lease:
        if lease.version:
            call.answered_by([lease.version])
        yield Selection(
            lease, each, one.name if one and lease.version else service.settings.served_model_name
        )


@asynccontextmanager
async def lease_one(service: Service, call: Call, body: Json) -> AsyncIterator[Lease]:
    """As `lease_selected`, for a route that takes no list of adapters."""
    async with lease_selected(service, call, body) as selection:
        if selection.each:
            raise InvalidRequest("This route takes one adapter, not a list. Name it as `model`.")
        yield selection.lease


@asynccontextmanager
async def lease_listed(service: Service, call: Call, ref: AdapterRef | None) -> AsyncIterator[Lease]:
    """Holds one of a list of adapters."""
    async with service.lease(ref, call.ticket, call.uses, call.sticky_key) as lease:
        if ref and lease.has_own_formatters:
            raise InvalidRequest(
                f"{safe_repr(ref.name)} has formatters of its own, which work on a whole request and its "
                "reply. Call it alone, not in a list of adapters."
            )
        yield lease


def check_one_for_each(each: list[AdapterRef | None], inputs: int) -> None:
    if len(each) != inputs:
        raise InvalidRequest(
            f"`adapters` has {len(each)} names for {inputs} inputs. Give one, or one for each."
        )


async def together(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs the coroutines at once. The first failure cancels the rest, and is raised without a group."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(item) for item in work]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]
