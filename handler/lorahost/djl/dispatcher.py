"""Runs DJL's calls on the handlers of the HTTP server, in the order that DJL's front end has promised.

That front end answers an adapter call with 200 as soon as it has sent it here, and drops our reply. So a call
waits for the earlier changes of its adapter, and a refusal is kept for the calls that then miss the adapter.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from functools import partial

from lorahost.adapters.records import readings
from lorahost.api import adapter_routes
from lorahost.api.adapter_selection import select_adapter
from lorahost.api.call import Call
from lorahost.api.inference_routes import inference
from lorahost.api.json_body import read_json
from lorahost.api.request_runner import RequestRunner
from lorahost.djl.adapter_calls import Action, AdapterCalls
from lorahost.djl.wire import Input, QueueWriter, body_of, items, new_call, outputs
from lorahost.errors import AdapterRefused, HungUp, LorahostError, UnknownAdapter, safe_repr
from lorahost.service.admission.open_calls import MAX_ADMIN_CALLS
from lorahost.service.background_tasks import spawn_background
from lorahost.service.service import Service
from lorahost.text import Json, json_object

log = logging.getLogger(__name__)


class Dispatcher:
    """The runner of all that one worker is sent. `at_start` has the source of each start-up adapter."""

    def __init__(self, runner: RequestRunner, at_start: Mapping[str, str]) -> None:
        self._runner, self._adapter_calls = runner, AdapterCalls(at_start)
        # By name: the last of the adapter's calls while any is unfinished, and why its last call failed.
        self._changes: dict[str, asyncio.Task[None]] = {}
        self._refusals: dict[str, str] = {}
        # Admission would refuse any more, and nobody would send them again.
        self._admin_calls = asyncio.Semaphore(MAX_ADMIN_CALLS)

    async def invoke(self, inputs: Input) -> object:
        # An empty form has no items either, but unlike the call that loads the model it has headers.
        if inputs.is_empty() and not inputs.get_property("content-type"):
            return None
        writer, body = QueueWriter(), body_of(inputs)
        call = new_call(inputs, "handle", items(inputs, "adapter"), body, writer)
        call.dialect = "tgi" if self._runner.service.settings.tgi_compat else "djl"
        spawn_background(self._runner.handle(call, partial(self._infer, body or b""), "inference"))
        replies = outputs(inputs, writer)
        first = await anext(replies)
        if not writer.streamed:
            return first

        async def stream() -> AsyncGenerator[object, None]:
            try:
                yield first
                async for output in replies:
                    yield output
            finally:
                call.end(HungUp())

        return stream()

    async def manage(self, action: Action, inputs: Input) -> object:
        name = inputs.get_property("name") or ""
        # An argument that a route does not take would earn a warning.
        described = {"src": inputs.get_property("src") or ""} | items(inputs, "preload", "pin")
        arguments = {"name": name} | ({} if action == "unregister" else described)
        call = new_call(inputs, f"{action}_adapter", arguments, b"", writer := QueueWriter())
        # Only DJL's management API reaches these functions, and it passes no key on.
        call.is_admin = True
        if alias := inputs.get_property("alias"):
            call.headers[adapter_routes.ALIAS] = alias
        # Nothing is awaited before this, so the calls take their places in the order that they came.
        change = spawn_background(self._change(self._changes.get(name), action, call, writer))
        self._changes[name] = change
        change.add_done_callback(lambda _: self._changes.get(name) is change and self._changes.pop(name))
        await asyncio.shield(change)
        return await anext(outputs(inputs, writer))

    async def _change(
        self, earlier: asyncio.Task[None] | None, action: Action, call: Call, writer: QueueWriter
    ) -> None:
        name = call.arguments["name"]
        if earlier:
            await asyncio.wait([earlier])
        async with self._admin_calls:
            await self._runner.handle(call, self._adapter_calls.handler(action), "admin")
        self._refusals.pop(name, None)
        if error := writer.error:
            log.warning("Could not %s the adapter %s: %s", action, safe_repr(name), error)
            if action != "unregister":
                self._refusals[name] = error
        for warning in json_object(writer.last_block).get("warnings", ()):
            log.warning("Adapter %s: %s", safe_repr(name), warning)

    async def _infer(self, body: bytes, service: Service, call: Call) -> None:
        if self._changes and len(body) <= service.settings.max_request_size:
            names = await _adapters_named(call, body, service.settings.max_choices)
            if changes := [self._changes[name] for name in names if name in self._changes]:
                await asyncio.wait(changes)
        try:
            await inference()(service, call)
        except UnknownAdapter:
            # The adapter that was missed is among those that the call has asked a lease for.
            for name in filter(None, call.uses):
                if name in self._refusals and (call.tenant is None or call.tenant.owns(name)):
                    raise AdapterRefused(
                        f"DJL lists the adapter {safe_repr(name)}, but it was refused. Mend the cause and "
                        f"update it. The cause: {self._refusals[name]}"
                    ) from None
            raise


async def _adapters_named(call: Call, body: bytes, max_choices: int) -> list[str]:
    """The names of the adapters that the call may mean. What is wrong with it, the handler will say."""
    fields: Json = {}
    with suppress(LorahostError):
        fields = await read_json(body)
    with suppress(LorahostError):
        chosen = select_adapter(call, fields, max_choices)
        refs = chosen if isinstance(chosen, list) else [chosen]
        named = (name for ref in refs if ref for name in (ref.recipe.ids if ref.recipe else [ref.name]))
        return [reading for name in named for reading in readings(name)]
    return []
