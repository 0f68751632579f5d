"""The TCP connection between node 0 and another node, and the few messages on it, each a line of JSON."""

import select
import socket
from contextlib import suppress
from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from lorahost.engine.worker_env import SlotPlan

# The kernel's keep-alive probes give a peer up after this long. They go on however busy its processes are.
SILENCE_SECONDS = 15
_PROBE_SECONDS = 3
_LONGEST_LINE = 2**20


# The first three keep their form in every release, so that a node can be told that its release differs.
class Greeting(BaseModel):
    """From node 0, which speaks first so that nothing is ever sent to another program on its port."""

    kind: Literal["lorahost"] = "lorahost"


class Hello(BaseModel):
    """To node 0: who has connected, and what it was started with."""

    kind: Literal["hello"] = "hello"
    node: int
    description: dict[str, str]


class End(BaseModel):
    """The last message in either direction. It has every cause that the sender knows: none after a stop."""

    kind: Literal["end"] = "end"
    causes: list[str]


class Start(BaseModel):
    """From node 0, once all have connected: what it has decided for all of them."""

    kind: Literal["start"] = "start"
    # None where adapters are off.
    slots: SlotPlan | None
    # What vLLM has derived there from the settings and the hardware.
    derived: dict[str, str]


class Ready(BaseModel):
    """From node 0: the model has answered its first request."""

    kind: Literal["ready"] = "ready"


class Drain(BaseModel):
    """To node 0: the sender was told to stop, and stays until the replica has finished its requests."""

    kind: Literal["drain"] = "drain"


NodeMessage = Greeting | Hello | End | Start | Ready | Drain
_CODEC: TypeAdapter[NodeMessage] = TypeAdapter(Annotated[NodeMessage, Field(discriminator="kind")])


class NodeConnection:
    """One end of the connection. One thread may receive while another sends."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket, self._lines = connected, connected.makefile("rb")
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (
            (socket.TCP_KEEPIDLE, _PROBE_SECONDS),
            (socket.TCP_KEEPINTVL, _PROBE_SECONDS),
            (socket.TCP_USER_TIMEOUT, 1000 * SILENCE_SECONDS),
        ):
            connected.setsockopt(socket.IPPROTO_TCP, option, value)

    @property
    def own_address(self) -> str:
        """The address at which the other end reaches this machine."""
        return str(self._socket.getsockname()[0]).removeprefix("::ffff:")

    @property
    def is_readable(self) -> bool:
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(0))

    def send(self, message: NodeMessage) -> None:
        """Does nothing if the other end has gone, which `receive` reports."""
        with suppress(OSError):
            self._socket.sendall(message.model_dump_json().encode() + b"\n")

    def receive(self, timeout: float | None = None) -> NodeMessage:
        """Raises ConnectionError with the cause in words. After that the connection is of no more use."""
        self._socket.settimeout(timeout)
        try:
            line = self._lines.readline(_LONGEST_LINE)
        except ConnectionResetError:
            # A peer that no longer hears this node sends a reset too, though it is alive.
            raise ConnectionError("its process ended, or the network failed") from None
        except OSError:
            raise ConnectionError(f"it has not answered for {timeout or SILENCE_SECONDS:g} s") from None
        if not line:
            raise ConnectionError("its process ended")
        try:
            return _CODEC.validate_json(line)
        except ValidationError:
            raise ConnectionError("it is not lorahost") from None

    def hang_up(self) -> None:
        """Ends a `receive` that another thread is in, although forked processes hold the socket too."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._lines.close()
        self._socket.close()
