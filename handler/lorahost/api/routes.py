"""The router, and the ASGI side of a call."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from urllib.parse import parse_qsl

from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.flow_control import FlowControl

from lorahost.api.authentication import RouteKind
from lorahost.api.call import Call, Dialect, with_custom_attributes
from lorahost.api.connections import flow_of
from lorahost.api.openapi import describe_routes
from lorahost.api.protocols.sagemaker_runtime import emulate_sagemaker_runtime
from lorahost.api.request_runner import Handler, RequestRunner
from lorahost.api.route_table import RouteRow, route_rows
from lorahost.errors import HungUp, NotFound, WrongMethod
from lorahost.service.service import Service

# How long a caller may neither send nor read.
STALL_SECONDS = 30.0


def build_router(runner: RequestRunner) -> Router:
    async def openapi(_service: Service, call: Call) -> None:
        await call.reply(describe_routes(rows))

    rows = route_rows("tgi" if runner.service.settings.tgi_compat else "djl")
    rows.append(RouteRow("GET", "/openapi.json", openapi, "info", "openai", "This description"))
    routes = [
        Route(
            row.path,
            _Endpoint(runner, row.public_path, row.handler, row.kind, row.dialect),
            methods=[row.method],
        )
        for row in rows
    ]

    async def no_route(_service: Service, call: Call) -> None:
        if any(route.path_regex.match("/" + call.arguments["path_rest"]) for route in routes[:-1]):
            raise WrongMethod("This route does not take that method. docs/api.md lists the routes.")
        raise NotFound("There is no such route. docs/api.md lists them.")

    routes.append(Route("/{path_rest:path}", _Endpoint(runner, "(no route)", no_route, "probe", "djl")))
    return Router(routes, redirect_slashes=False)


@dataclass(frozen=True)
class _Endpoint:
    """The ASGI application of one route."""

    runner: RequestRunner
    path: str
    handler: Handler
    kind: RouteKind
    dialect: Dialect

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = {name.decode("latin-1"): value.decode(errors="replace") for name, value in scope["headers"]}
        query = parse_qsl(scope["query_string"].decode(errors="replace"), keep_blank_values=True)
        arguments = {name: value for name, value in query if not name.startswith("path_")} | scope[
            "path_params"
        ]
        received = asyncio.Event()
        route, body = f"{scope['method']} {self.path}", _body(receive, received)
        timeout = self.runner.service.settings.predict_timeout if self.kind == "inference" else None
        writer = _HttpWriter(send, flow_of(scope), min(STALL_SECONDS, timeout or STALL_SECONDS))
        call = Call(route, self.dialect, with_custom_attributes(headers), arguments, body, writer)
        if self.path.startswith("/endpoints/{endpoint}/invocations"):
            emulate_sagemaker_runtime(call, event_stream=self.path.endswith("-stream"))

        async def end_on_disconnect() -> None:
            await received.wait()
            await receive()
            call.end(HungUp())

        # A change to an adapter runs to its end, whether or not its caller waits.
        watching = asyncio.create_task(end_on_disconnect()) if self.kind == "inference" else None
        try:
            await self.runner.handle(call, self.handler, self.kind)
        finally:
            if watching:
                watching.cancel()


async def _body(receive: Receive, received: asyncio.Event) -> AsyncIterator[bytes]:
    while not received.is_set():
        try:
            async with asyncio.timeout(STALL_SECONDS):
                message = await receive()
        except TimeoutError:
            raise HungUp from None
        if message["type"] != "http.request":
            raise HungUp
        if not message.get("more_body"):
            received.set()
        yield message.get("body", b"")


@dataclass(frozen=True)
class _HttpWriter:
    """A reply over ASGI."""

    send: Send
    flow: FlowControl | None
    stall_seconds: float

    async def start(self, status: int, headers: dict[str, str], *, streamed: bool) -> None:
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self.send({"type": "http.response.start", "status": status, "headers": encoded})

    async def write(self, data: bytes, *, last: bool) -> None:
        message = {"type": "http.response.body", "body": data, "more_body": not last}
        if self.flow and not self.flow.write_paused:
            # This never waits, so it is spared a timer.
            await self.send(message)
            return
        try:
            async with asyncio.timeout(self.stall_seconds):
                await self.send(message)
        except TimeoutError:
            raise HungUp from None
