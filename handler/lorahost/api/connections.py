"""HTTP connections: how long each may wait for its client, and which one is closed when there are too many.

uvicorn times only the silence after a reply. A client could otherwise hold a socket, and a reply, for ever.
"""

import asyncio
import re
import socket
import struct
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import cast

import h11
from starlette.types import Scope
from uvicorn.protocols.http.h11_impl import H11Protocol

from lorahost.api.joined_writes import JoiningTransport, WriteJoiner

# What the kernel may hold of a reply. With its usual megabytes, a slow reader would look like a stalled one.
_KERNEL_UNSENT_BYTES = 2**17
# Many clients read an early refusal only after sending all of their body. They get this many stalls' time.
_STALLS_FOR_AN_UNWANTED_BODY = 10
_CONNECTION = "lorahost.connection"
_EMPTY_REPLY = h11.Response(status_code=200, headers=[("content-length", "0")])
_PRINTABLE = re.compile(rb"[ -~]*")


@dataclass(frozen=True)
class ConnectionLimits:
    """The limits on a server's connections."""

    max_connections: int
    # The time for a request's head, and the longest pause in a body or in the reading of a reply.
    stall_seconds: float = 30
    # Longer than load balancers keep an idle connection, so that they are the ones to close it.
    keep_alive_seconds: int = 75
    min_bytes_per_second: int = 1000
    # Of all the replies that wait for their readers.
    max_reply_bytes: int = 2**30


class _State(Enum):
    """What a connection is waiting for."""

    NEXT_REQUEST = auto()
    HEAD = auto()
    BODY = auto()
    # The rest of a body whose request has been answered.
    UNWANTED_BODY = auto()
    APPLICATION = auto()
    READER = auto()


def connection_of(scope: Scope) -> "Connection | None":
    """None where the request has not come through our HTTP server."""
    connection: Connection | None = scope.get("state", {}).get(_CONNECTION)
    return connection


class Connections:
    """A server's connections that are waiting for their clients."""

    def __init__(self, limits: ConnectionLimits) -> None:
        self.limits = limits
        # Both have the longest wait first. To close an idle one loses no work.
        self.idle: OrderedDict[Connection, None] = OrderedDict()
        self.transferring: OrderedDict[Connection, None] = OrderedDict()
        self.joiner = WriteJoiner()

    def protocol(self) -> type[asyncio.Protocol]:
        """The value for uvicorn's `http` option."""
        return partial(Connection, self)  # type: ignore[return-value]

    def close_overdue(self) -> None:
        """Call this several times within `stall_seconds`."""
        for connection in [*self.idle, *self.transferring]:
            if connection.is_overdue():
                connection.abort()
        # A reply that is both large and long unread goes first, and the last is always spared.
        readers = sorted(self.transferring, key=lambda one: one.reply_bytes * one.seconds_waited())
        total = sum(one.reply_bytes for one in readers)
        while total > max(self.limits.max_reply_bytes, readers[-1].reply_bytes if readers else 0):
            total -= readers[-1].reply_bytes
            readers.pop().abort()

    def make_room(self) -> None:
        """Closes the longest idle connection, or the oldest transfer if only a few are idle.

        Those few are spared because they may be new callers whose requests are yet to be read.
        """
        few_are_idle = len(self.idle) <= max(1, self.limits.max_connections // 8)
        next(iter(self.transferring if few_are_idle and self.transferring else self.idle)).abort()


class Connection(H11Protocol):
    """uvicorn's HTTP/1.1 connection, with a deadline whenever it waits for its client.

    Each byte of a body or reply puts the deadline off a little, as in Apache's mod_reqtimeout.
    """

    def __init__(self, pool: Connections, **arguments: object) -> None:
        super().__init__(**arguments)  # type: ignore[arg-type]
        self._pool, self._limits = pool, pool.limits
        self._state = _State.APPLICATION
        self._since = self._deadline = 0.0
        # What is unsent, and the most that has been in this state. A reply is in memory until its last byte.
        self._unsent = self.reply_bytes = 0
        # Is called if the client goes before the present reply is complete.
        self.on_hang_up: Callable[[], None] | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._joining = JoiningTransport(transport, self._pool.joiner, self.loop)
        super().connection_made(cast(asyncio.Transport, self._joining))
        # Each request's scope gets a copy of this.
        self.app_state = self.app_state | {_CONNECTION: self}
        with suppress(OSError):
            own = transport.get_extra_info("socket")
            own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _KERNEL_UNSENT_BYTES)
        self._update()
        if len(self.connections) > self._limits.max_connections:
            self._pool.make_room()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        # uvicorn leaves its timer running after an error, and the timer keeps this object.
        self._unset_keepalive_if_required()
        self._enter(_State.APPLICATION)
        if self.on_hang_up:
            self.on_hang_up()
        # These would be reference cycles, which keep a request's body until the next collection.
        self.on_hang_up, self.app_state = None, {}
        if self.scope:
            self.scope["state"].clear()

    def data_received(self, data: bytes) -> None:
        has_patience = self.seconds_waited() < _STALLS_FOR_AN_UNWANTED_BODY * self._limits.stall_seconds
        if self._state is _State.BODY or (self._state is _State.UNWANTED_BODY and has_patience):
            self._extend_deadline(len(data))
        super().data_received(data)
        self._update()

    def on_response_complete(self) -> None:
        self.on_hang_up = None
        self._enter(_State.APPLICATION)
        super().on_response_complete()
        self._update()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._update()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._enter(_State.APPLICATION)
        self._update()

    def timeout_keep_alive_handler(self) -> None:
        """Leaves this to the deadline, which counts from when the client has taken all of the reply."""

    def has_whole_body(self) -> bool:
        return not self.cycle.more_body

    def start_chunks(self, headers: list[tuple[bytes, bytes]]) -> bool:
        """Begins a reply of status 200 and unknown length. False if that is left to uvicorn.

        h11 checks each header twice and each chunk once, which is a tenth of the work on a short request. So
        it is told of an empty reply, whose bytes are dropped. Anything unusual still goes through it.
        """
        cycle = self.cycle
        may_close = any(name == b"connection" and b"close" in value.lower() for name, value in self.headers)
        is_plain = self.scope["http_version"] == "1.1" and cycle.keep_alive and not may_close
        if (
            not is_plain
            or self.conn.their_state is not h11.DONE
            or cycle.disconnected
            or self.flow.write_paused
        ):
            return False
        lines = [b"%b: %b" % header for header in (*cycle.default_headers, *headers)]
        if not _PRINTABLE.fullmatch(b"".join(lines)):
            return False
        self.conn.send(_EMPTY_REPLY)
        cycle.response_started = True
        self._joining.write(
            b"HTTP/1.1 200 OK\r\n%b\r\nTransfer-Encoding: chunked\r\n\r\n" % b"\r\n".join(lines)
        )
        return True

    def write_chunk(self, data: bytes) -> None:
        """Follows `start_chunks`. An empty chunk ends the reply, and uvicorn must then be told so."""
        self._joining.write(b"%x\r\n%b\r\n" % (len(data), data))

    def seconds_waited(self) -> float:
        return self.loop.time() - self._since

    def is_overdue(self) -> bool:
        self._update()
        if self._state is _State.BODY and (self.flow.read_paused or self.cycle.waiting_for_100_continue):
            # The application has not asked for more, so the client is not at fault.
            self._deadline = self.loop.time() + self._limits.stall_seconds
        return self._state is not _State.APPLICATION and self.loop.time() > self._deadline

    def abort(self) -> None:
        """Closes the connection at once, and drops what the kernel has not taken."""
        self._joining.flush()
        if self._state is _State.READER:
            own = socket.socket(fileno=self.transport.get_extra_info("socket").fileno())
            with suppress(OSError):
                own.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                # uvloop ignores `abort` on a transport that is flushing to close. This fails that write.
                own.shutdown(socket.SHUT_RDWR)
            own.detach()
        self.transport.abort()
        self.connections.discard(self)
        self._enter(_State.APPLICATION)

    def _update(self) -> None:
        if self not in self.connections:
            return
        unsent = self.transport.get_write_buffer_size()
        if (state := _State.READER if unsent else self._reading_state()) is not self._state:
            self._enter(state)
        elif unsent < self._unsent:
            self._extend_deadline(self._unsent - unsent)
        self._unsent, self.reply_bytes = unsent, max(unsent, self.reply_bytes)

    def _reading_state(self) -> _State:
        if self.conn.their_state is h11.IDLE:
            # Only a connection that has carried a request is kept alive. A new one owes its first head.
            is_between_requests = self.cycle is not None and not self.conn.trailing_data[0]
            return _State.NEXT_REQUEST if is_between_requests else _State.HEAD
        if self.conn.their_state is h11.SEND_BODY:
            return _State.UNWANTED_BODY if self.cycle.response_complete else _State.BODY
        return _State.APPLICATION

    def _enter(self, state: _State) -> None:
        limits, pool = self._limits, self._pool
        self._state, self._since, self.reply_bytes = state, self.loop.time(), 0
        seconds = limits.keep_alive_seconds if state is _State.NEXT_REQUEST else limits.stall_seconds
        self._deadline = self.loop.time() + seconds
        pool.idle.pop(self, None)
        pool.transferring.pop(self, None)
        if state is not _State.APPLICATION:
            (pool.transferring if state in (_State.BODY, _State.READER) else pool.idle)[self] = None

    def _extend_deadline(self, size: int) -> None:
        earned = self._deadline + size / self._limits.min_bytes_per_second
        self._deadline = min(earned, self.loop.time() + self._limits.stall_seconds)
