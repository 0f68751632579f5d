"""Sends all that a connection is given in one turn of the event loop with one system call.

uvicorn writes a reply's head, each line of its body and its end separately. Each write costs about as much
as the rest of a streamed token, and wakes the client.
"""

import asyncio
from typing import Any

# More than this is passed on at once, so that the transport's own limit holds the writer back.
_MOST_HELD_BYTES = 2**14


class WriteJoiner:
    """The transports of one event loop that hold data. One callback sends for all of them."""

    def __init__(self) -> None:
        self._holding: list[JoiningTransport] = []

    def flush_soon(self, transport: "JoiningTransport", loop: asyncio.AbstractEventLoop) -> None:
        if not self._holding:
            loop.call_soon(self._flush)
        self._holding.append(transport)

    def _flush(self) -> None:
        holding, self._holding = self._holding, []
        for transport in holding:
            transport.flush()


class JoiningTransport:
    """A transport that holds small writes until the loop's next turn, and is otherwise the one it wraps."""

    def __init__(
        self, inner: asyncio.Transport, joiner: WriteJoiner, loop: asyncio.AbstractEventLoop
    ) -> None:
        self._inner, self._joiner, self._loop = inner, joiner, loop
        self._held = b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def write(self, data: bytes) -> None:
        if len(self._held) + len(data) > _MOST_HELD_BYTES:
            self.flush()
            self._pass_on(data)
            return
        if data and not self._held:
            self._joiner.flush_soon(self, self._loop)
        self._held += data

    def flush(self) -> None:
        held, self._held = self._held, b""
        self._pass_on(held)

    def close(self) -> None:
        self.flush()
        self._inner.close()

    def _pass_on(self, data: bytes) -> None:
        # uvloop raises for a write to a closed transport.
        if data and not self._inner.is_closing():
            self._inner.write(data)
