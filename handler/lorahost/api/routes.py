"""The router, and the ASGI side of a call."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import parse_qsl

from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from lorahost.api.authentication import RouteKind
from lorahost.api.call import Call, Dialect, ImmediateWriter, with_custom_attributes
from lorahost.api.connections import Connection, connection_of
from lorahost.api.openapi import describe_routes
from lorahost.api.protocols.sagemaker_runtime import emulate_sagemaker_runtime
from lorahost.api.request_runner import Handler, RequestRunner
from lorahost.api.route_table import RouteRow, route_rows
from lorahost.errors import HungUp, NotFound, WrongMethod
from lorahost.service.service import Service

T = TypeVar("T")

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
        connection = connection_of(scope)
        timeout = self.runner.service.settings.predict_timeout if self.kind == "inference" else None
        writer = _HttpWriter(send, connection, min(STALL_SECONDS, timeout or STALL_SECONDS))
        route, body = f"{scope['method']} {self.path}", _body(receive, connection)
        call = Call(route, self.dialect, with_custom_attributes(headers), arguments, body, writer)
        if self.path.startswith("/endpoints/{endpoint}/invocations"):
            emulate_sagemaker_runtime(call, event_stream=self.path.endswith("-stream"))
        # A change to an adapter runs to its end, whether or not its caller waits.
        if connection and self.kind == "inference":
            connection.on_hang_up = lambda: call.end(HungUp())
        await self.runner.handle(call, self.handler, self.kind)


async def _body(receive: Receive, connection: Connection | None) -> AsyncIterator[bytes]:
    has_more = True
    while has_more:
        is_there = connection and connection.has_whole_body()
        message = await (receive() if is_there else _unless_stalled(receive(), STALL_SECONDS))
        if message["type"] != "http.request":
            raise HungUp
        has_more = message.get("more_body", False)
        if connection and not has_more:
            # A large last block pauses reading, and only a read shows that the client has gone.
            connection.flow.resume_reading()
        yield message.get("body", b"")


async def _unless_stalled(transfer: Awaitable[T], seconds: float) -> T:
    try:
        async with asyncio.timeout(seconds):
            return await transfer
    except TimeoutError:
        raise HungUp from None


@dataclass
class _HttpWriter(ImmediateWriter):
    """A reply over ASGI. A stream's head and lines go straight to the connection, where it takes them."""

    send: Send
    connection: Connection | None
    stall_seconds: float
    # The connection, once it has begun a stream by itself.
    _chunked: Connection | None = None

    async def start(self, status: int, headers: dict[str, str], *, streamed: bool) -> None:
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        if streamed and status == 200 and self.connection and self.connection.start_chunks(encoded):
            self._chunked = self.connection
        else:
            await self.send({"type": "http.response.start", "status": status, "headers": encoded})

    async def write(self, data: bytes, *, last: bool) -> None:
        if self.connection and self.connection.flow.write_paused:
            await _unless_stalled(self.connection.flow.drain(), self.stall_seconds)
        if not self._chunked:
            await self.send({"type": "http.response.body", "body": data, "more_body": not last})
            return
        if data:
            self._chunked.write_chunk(data)
        if last:
            self._chunked.write_chunk(b"")
            await self.send({"type": "http.response.body"})

    def is_ready(self) -> bool:
        return self._chunked is not None and not self._chunked.flow.write_paused

    def write_now(self, data: bytes) -> None:
        assert self._chunked
        self._chunked.write_chunk(data)
