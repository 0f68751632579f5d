"""No client holds a connection without using it, and none that uses it loses it."""

import asyncio
import http.client
import resource
import select
import socket
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
import uvloop

from lorahost.api.connections import ConnectionLimits
from lorahost.api.http_server import HttpServer
from lorahost.settings import Settings
from lorahost.startup.open_files import fit_job_queue, raise_open_file_limit
from tests.support.server import free_port, together, until

LARGE = 2**22
STALL = 1.0


class Site:
    """The real HTTP server. `/wait` reads no body until `go` is set, and `/early` reads none at all."""

    def __init__(self, closing, **limits):
        self.port, self.go, self._closing = free_port(), threading.Event(), closing
        limits = ConnectionLimits(**{"max_connections": 100, "keep_alive_seconds": 600} | limits)
        self.server = HttpServer(self.answer, "127.0.0.1", self.port, limits)

    async def answer(self, scope, receive, send):
        while scope["path"] == "/wait" and not self.go.is_set():
            await asyncio.sleep(0.02)
        while scope["path"] != "/early" and (await receive()).get("more_body"):
            pass
        body = b"x" * (LARGE if scope["path"] == "/large" else 2)
        headers = [(b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    def connect(self, data=b""):
        client = self._closing.enter_context(socket.socket())
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        client.settimeout(60)
        client.connect(("127.0.0.1", self.port))
        client.sendall(data)
        return client

    def clients(self):
        return {connection.client for connection in list(self.server.server_state.connections)}


@contextmanager
def serving(**limits):
    with ExitStack() as closing:
        site = Site(closing, **limits)
        thread = threading.Thread(target=lambda: uvloop.run(site.server.serve()))
        thread.start()
        try:
            until(lambda: site.server.started)
            yield site
        finally:
            site.go.set()
            site.server.should_exit = True
            thread.join()


def head(path, length=0, *more):
    lines = [f"POST {path} HTTP/1.1", "Host: x", f"Content-Length: {length}", *more, "", ""]
    return "\r\n".join(lines).encode()


def reply(client, pause=0.0):
    response, body = http.client.HTTPResponse(client), b""
    response.begin()
    while block := response.read(2**16):
        body += block
        time.sleep(pause)
    return body


def is_dropped(client, trickle=b""):
    """Whether the server has closed its socket, without reading what it sent before."""
    with suppress(ConnectionError):
        client.sendall(trickle)
    poll = select.poll()
    poll.register(client, select.POLLRDHUP)
    return bool(poll.poll(0))


def test_clients_that_stall_are_dropped():
    with serving(stall_seconds=0.3) as site:
        second_head = site.connect(head("/"))
        reply(second_head)
        stalled = {
            site.connect(): b"",
            site.connect(b"POST / HTTP/1.1\r\nHost: "): b"x",
            second_head: b"G",
            site.connect(head("/", 10**6)): b"",
            site.connect(head("/", 10**6)): b"x",
            # Fast enough for a body that is wanted.
            site.connect(head("/early", 10**9)): b"x" * 1000,
            site.connect(head("/large")): b"",
            site.connect(head("/large", 0, "Connection: close")): b"",
        }
        until(lambda: sum(is_dropped(*pair) for pair in stalled.items()) == len(stalled))
        until(lambda: not site.clients())


def test_an_idle_connection_is_closed_after_the_keep_alive():
    with serving(keep_alive_seconds=0.1) as site:
        client = site.connect(head("/"))
        assert reply(client) == b"xx"
        until(lambda: is_dropped(client))


def test_unread_replies_share_a_budget_and_the_oldest_goes_first():
    with serving(max_reply_bytes=LARGE // 2, stall_seconds=600) as site:
        older = site.connect(head("/large"))
        older.recv(1, socket.MSG_PEEK)
        time.sleep(1)
        newer = site.connect(head("/large"))
        until(lambda: is_dropped(older))
        assert len(reply(newer)) == LARGE


def test_clients_that_are_slow_or_kept_waiting_are_served():
    def reads_slowly(close):
        return len(reply(site.connect(head("/large", 0, *close)), pause=0.04)) == LARGE

    def sends_slowly(path="/"):
        client = site.connect(head(path, 50_000))
        for _ in range(50):
            client.sendall(b"x" * 1000)
            time.sleep(0.05)
        return reply(client) == b"xx"

    with serving(stall_seconds=STALL) as site:
        pooled, waiting = site.connect(head("/")), site.connect(head("/wait"))
        reply(pooled)
        unread = site.connect(head("/wait", 70_001) + b"x" * 70_000)
        expecting = site.connect(head("/wait", 1, "Expect: 100-continue"))
        slow = [lambda: reads_slowly([]), lambda: reads_slowly(["Connection: close"]), sends_slowly]
        assert together(lambda client: client(), [*slow, lambda: sends_slowly("/early")]) == [True] * 4
        site.go.set()
        rests = {pooled: head("/"), waiting: b"", unread: b"x", expecting: b"x"}
        for client, rest in rests.items():
            client.sendall(rest)
            assert reply(client) == b"xx"


def test_a_full_server_closes_the_longest_idle_connection():
    with serving(max_connections=8) as site:
        busy, reading = site.connect(head("/wait")), site.connect(head("/large"))
        reading.recv(1, socket.MSG_PEEK)
        idle = [site.connect() for _ in range(20)]
        assert reply(site.connect(head("/"))) == b"xx"
        until(lambda: [is_dropped(client) for client in idle] == [True] * 15 + [False] * 5)
        site.go.set()
        assert reply(busy) == b"xx" and len(reply(reading)) == LARGE


def test_slow_transfers_cannot_keep_a_new_caller_out():
    with serving(max_connections=4) as site:
        readers = []
        for _ in range(4):
            readers.append(site.connect(head("/large")))
            readers[-1].recv(1, socket.MSG_PEEK)
        assert reply(site.connect(head("/"))) == b"xx"
        until(lambda: [is_dropped(client) for client in readers] == [True, False, False, False])


@pytest.mark.parametrize(
    ("soft", "hard", "raised_to", "queue"),
    [(1024, 2**19, [16384], 1000), (2**20, 2**20, [], 1000), (512, 1024, [1024], 528)],
)
def test_the_queue_and_connections_fit_the_limit_on_open_files(monkeypatch, soft, hard, raised_to, queue):
    raised, settings = [], Settings(folder=Path())
    monkeypatch.setattr(resource, "getrlimit", lambda _: (soft, hard))
    monkeypatch.setattr(resource, "setrlimit", lambda _, limits: raised.append(limits[0]))
    connections = raise_open_file_limit(settings)
    assert raised == raised_to
    assert fit_job_queue(settings, connections).job_queue_size == queue < connections < hard
