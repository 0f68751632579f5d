"""One request and its reply, whether they travel over HTTP or through DJL's worker."""

import asyncio
import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Protocol

from lorahost.engine.encoded_json import encode_json
from lorahost.engine.interface import Sink
from lorahost.errors import BadRequest, LorahostError, TooLarge
from lorahost.service.admission.ticket import Ticket
from lorahost.service.service import Uses
from lorahost.tenants.tenant import Tenant

# Whose codes and error bodies a caller expects.
Dialect = Literal["djl", "tgi", "tei", "openai", "anthropic"]
# "typed_sse" also names each event after its `type`, as the Responses and Messages APIs do.
Framing = Literal["jsonlines", "sse", "typed_sse"]

CUSTOM_ATTRIBUTES = "x-amzn-sagemaker-custom-attributes"
_CONTENT_TYPES = {
    "jsonlines": "application/jsonlines",
    "sse": "text/event-stream",
    "typed_sse": "text/event-stream",
}
# The share of `idle_timeout` by which a stream's deadline may be late.
_DEADLINE_SLACK = 0.001


class ResponseWriter(Protocol):
    """The place that a reply is written to: an HTTP connection, or DJL's worker."""

    async def start(self, status: int, headers: dict[str, str], *, streamed: bool) -> None: ...

    async def write(self, data: bytes, *, last: bool) -> None:
        """Raises HungUp if the caller has stopped reading."""


class ImmediateWriter(ABC):
    """A `ResponseWriter` that can add to a stream without waiting, whenever it says so."""

    @abstractmethod
    def is_ready(self) -> bool: ...

    @abstractmethod
    def write_now(self, data: bytes) -> None: ...


def with_custom_attributes(headers: Mapping[str, str]) -> dict[str, str]:
    """The headers in lower case, and as further headers each `key=value` of SageMaker's custom attributes.

    SageMaker drops other headers, so this is how DJL's callers send them.
    """
    lowered = {name.lower(): value for name, value in headers.items()}
    pairs = (item.partition("=") for item in lowered.get(CUSTOM_ATTRIBUTES, "").split(";"))
    return {name.strip().lower(): value.strip() for name, equals, value in pairs if equals} | lowered


def encode(value: Any) -> bytes:
    if isinstance(value, bytes):
        return value
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="replace")


async def _encode_reply(value: Any) -> bytes:
    return encode(value) if isinstance(value, bytes | str) else await encode_json(value)


@dataclass
class Call:
    """One request, and the means to reply to it."""

    route: str
    dialect: Dialect
    headers: dict[str, str]
    # The query's arguments, and the path's with the prefix `path_`.
    arguments: dict[str, str]
    body: AsyncIterator[bytes]
    writer: ResponseWriter
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    # Who it is from. It has neither if it carries the API key, or needs none.
    is_admin: bool = False
    tenant: Tenant | None = None
    # The adapter that an admin call is about.
    adapter: str | None = None
    sticky_key: str = ""
    uses: Uses = field(default_factory=dict)
    # In bytes, once `read` has read it.
    body_size: int = 0
    # Whether its body is JSON lines, each of which is a call of its own.
    has_lines: bool = False
    reply_headers: dict[str, str] = field(default_factory=dict)
    # None until the reply has begun.
    status: int | None = None
    framing: Framing | None = None
    # What else a stream's last line holds if it fails.
    failed_stream: dict[str, Any] = field(default_factory=dict)
    deadline: asyncio.Timeout | None = None
    # Each line of a stream sets the deadline this many seconds ahead.
    idle_timeout: float | None = None
    ended_by: LorahostError | None = None
    # Is given the size of each block of the body that is kept, and may refuse it.
    count_body_bytes: Callable[[int], None] = lambda size: None
    _extend_at: float = field(default=0, init=False)

    @cached_property
    def ticket(self) -> Ticket:
        """The call as admission knows it, from authentication on."""
        return Ticket(self.tenant, self.end)

    def end(self, reason: LorahostError) -> None:
        """Interrupts the call wherever it is waiting. Another task calls this."""
        if self.deadline and not self.deadline.expired() and not self.ended_by:
            self.ended_by = reason
            self.deadline.reschedule(0)

    async def iter_body(self, limit: int, option: str) -> AsyncIterator[bytes]:
        declared, size = self.headers.get("content-length", ""), 0
        too_large = TooLarge(f"The body is larger than option.{option}={limit} bytes.")
        if declared.isdecimal() and (len(declared) > 18 or int(declared) > limit):
            raise too_large
        async for block in self.body:
            if (size := size + len(block)) > limit:
                raise too_large
            self.count_body_bytes(len(block))
            yield block

    async def read(self, limit: int) -> bytes:
        if "handler" in self.headers or "handler" in self.arguments:
            raise BadRequest("A request may not choose its `handler`. Remove that header or attribute.")
        data = bytearray()
        async for block in self.iter_body(limit, "max_request_size"):
            data += block
        self.body_size = len(data)
        return bytes(data)

    def answered_by(self, versions: list[str]) -> None:
        """Names in the reply's headers the adapter versions that answer."""
        self.reply_headers["x-lorahost-adapter-version"] = listed = ",".join(versions)
        # The only header that reaches a caller through SageMaker, and one of limited length.
        self.reply_headers[CUSTOM_ATTRIBUTES] = f"adapter-version={listed}"[:1024]

    async def reply(self, value: Any, status: int = 200, content_type: str = "application/json") -> None:
        data = await _encode_reply(value)
        await self._start(status, {"content-type": content_type, "content-length": str(len(data))})
        await self.writer.write(data, last=True)

    async def emit(self, framing: Framing, value: Any) -> None:
        """Writes one line of a stream. The reply begins only then, so that earlier failures get a status."""
        if self.status is None:
            self.framing = framing
            await self._start(200, {"content-type": _CONTENT_TYPES[framing], "cache-control": "no-cache"})
        line = (value if isinstance(value, bytes) else await _encode_reply(value)).rstrip(b"\n")
        if framing == "sse":
            line = b"data: " + line.removeprefix(b"data: ").replace(b"\n", b"\ndata: ") + b"\n"
        elif framing == "typed_sse":
            line = b"event: %b\ndata: %b\n" % (value["type"].encode(), line)
        await self.writer.write(line + b"\n", last=False)
        if time.monotonic() >= self._extend_at:
            self._extend_deadline()

    def sink(self, framing: Framing) -> Sink[bytes] | None:
        """As `emit`, for JSON on one line after the stream's first. None if the writer cannot do that."""
        if framing == "typed_sse" or not isinstance(writer := self.writer, ImmediateWriter):
            return None
        pattern = b"data: %b\n\n" if framing == "sse" else b"%b\n"

        def send(line: bytes) -> None:
            writer.write_now(pattern % line)
            if time.monotonic() >= self._extend_at:
                self._extend_deadline()

        return Sink(writer.is_ready, send)

    async def end_stream(self) -> None:
        await self.writer.write(b"", last=True)

    async def _start(self, status: int, headers: dict[str, str]) -> None:
        self.status = status
        headers = headers | self.reply_headers | {"x-request-id": self.id}
        await self.writer.start(status, headers, streamed=self.framing is not None)

    def _extend_deadline(self) -> None:
        """Sets it a little further ahead than is due, so that the next lines need no timer of their own."""
        if self.deadline and self.idle_timeout and not self.deadline.expired() and not self.ended_by:
            slack = self.idle_timeout * _DEADLINE_SLACK
            self.deadline.reschedule(asyncio.get_running_loop().time() + self.idle_timeout + slack)
            self._extend_at = time.monotonic() + slack
