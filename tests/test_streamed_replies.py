"""A stream that our connection writes by itself is, on the wire, the one that uvicorn and h11 would write."""

import asyncio
import re
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
import uvloop

from lorahost.api.connections import Connection, ConnectionLimits
from lorahost.api.http_server import HttpServer
from lorahost.api.routes import _Endpoint
from lorahost.errors import HungUp
from tests.support.server import free_port


@asynccontextmanager
async def connected(handler, predict_timeout=60):
    """A client of the real server and endpoint, with this in place of the runner of calls."""

    async def handle(call, *_):
        call.id = "id"
        await call.read(2**30)
        await handler(call)

    service = SimpleNamespace(settings=SimpleNamespace(predict_timeout=predict_timeout))
    endpoint = _Endpoint(SimpleNamespace(service=service, handle=handle), "/", None, "inference", "openai")

    async def app(scope, receive, send):
        await endpoint(scope | {"path_params": {}}, receive, send)

    server = HttpServer(app, "127.0.0.1", port := free_port(), ConnectionLimits(10))
    serving = asyncio.create_task(server.serve())
    while not (server.started and server.server_state.default_headers):
        await asyncio.sleep(0.01)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        async with asyncio.timeout(60):
            yield reader, writer
    finally:
        writer.transport.abort()
        server.should_exit = True
        await serving


def request(version="1.1", header="Accept: */*", body=b"{}"):
    return (
        f"POST / HTTP/{version}\r\nHost: x\r\n{header}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
    )


@pytest.mark.parametrize(
    ("requests", "direct"),
    [
        (request() + request(header="Connection: keep-alive") + request(header="Connection: Close"), 2),
        (request("1.0"), 0),
    ],
    ids=["pipelined", "HTTP/1.0"],
)
def test_the_bytes_are_uvicorns(requests, direct, monkeypatch):
    were_ready = []

    async def stream(call):
        call.answered_by(["digest"])
        await call.emit("sse", {"text": "é"})
        were_ready.append((sink := call.sink("sse")).is_ready())
        for line in (b"{}", b'"%b"' % (b"x" * 20_000)):
            sink.send(line) if sink.is_ready() else await call.emit("sse", line)
        await call.emit("sse", "[DONE]")
        await call.end_stream()

    async def wire():
        async with connected(stream) as (reader, writer):
            writer.write(requests)
            return re.sub(rb"date: [^\r]+", b"date", await reader.read())

    ours = uvloop.run(wire())
    monkeypatch.setattr(Connection, "start_chunks", lambda *_: False)
    assert ours == uvloop.run(wire()) and ours.count(b"[DONE]") == requests.count(b"POST")
    assert sum(were_ready) == direct


def test_a_caller_who_reads_nothing_holds_the_stream_back_and_is_then_given_up():
    async def run():
        ended = asyncio.get_running_loop().create_future()

        async def stream(call):
            await call.emit("jsonlines", {})
            sink, lines = call.sink("jsonlines"), 0
            while sink.is_ready() and lines < 100_000:
                sink.send(b"x" * 999)
                lines += 1
            with pytest.raises(HungUp):
                while True:
                    await call.emit("jsonlines", b"x" * 999)
            ended.set_result(lines)

        async with connected(stream, predict_timeout=0.2) as (_, writer):
            writer.write(request())
            return await ended

    assert 16 < uvloop.run(run()) < 100_000


@pytest.mark.parametrize("size", [2, 200_000])
def test_a_call_is_ended_when_its_caller_goes(size):
    async def run():
        reasons = asyncio.Queue()

        async def wait(call):
            call.end = reasons.put_nowait
            await call.emit("sse", {})
            await gone.wait()

        gone = asyncio.Event()
        async with connected(wait) as (reader, writer):
            writer.write(request(body=b"x" * size))
            await reader.readuntil(b"data: ")
            writer.close()
            reason = await reasons.get()
            gone.set()
            return reason

    assert isinstance(uvloop.run(run()), HungUp)
