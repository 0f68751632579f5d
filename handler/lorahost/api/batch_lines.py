"""JSON lines of requests, each answered as a call of its own. Batch Transform and `lorahost batch` use this.

A line is a body for /invocations, or one of OpenAI's batch lines, which wraps a body.
"""

import asyncio
import io
import json
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from pydantic_core import from_json

from lorahost.api.adapter_selection import select_adapter
from lorahost.api.call import Call, Dialect, encode
from lorahost.api.inference_routes import Schema, answer
from lorahost.api.json_body import SMALL_BODY, parse_json, read_json
from lorahost.api.pooling import operations
from lorahost.api.pooling.handlers import answer_with
from lorahost.api.request_runner import RequestRunner
from lorahost.errors import InvalidRequest, LorahostError, MalformedRequest, Overloaded, safe_repr
from lorahost.service.service import Service
from lorahost.text import Json

_PAUSE_SECONDS = 1.0
_SCHEMAS: dict[str, Schema] = {"/v1/chat/completions": "messages", "/v1/completions": "prompt"}
_OPERATIONS = {
    "/v1/embeddings": operations.OPENAI_EMBEDDINGS,
    "/classify": operations.VLLM_CLASSIFY,
    **dict.fromkeys(("/score", "/v1/score"), operations.VLLM_SCORE),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), operations.VLLM_RERANK),
}


class Line(NamedTuple):
    """A line of the input, without its ending."""

    number: int
    data: bytes


class Answer(NamedTuple):
    """A line of the output, without its ending, and the status that the request would have had alone."""

    number: int
    data: bytes
    status: int
    # Whether it is a failure that a later attempt may not meet.
    may_pass: bool = False


def read_lines(file: io.BufferedReader, limit: int) -> Iterator[Line]:
    """Each line as UTF-8. One over `limit` bytes is cut off just past it, and bad bytes stay bad."""
    # A line fails alone, so neither kind may stop the reading.
    text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "surrogateescape")
    try:
        for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
            rest = line
            while rest and not rest.endswith("\n"):
                rest = text.readline(2**20)
            yield Line(number, line.removesuffix("\n").encode(errors="surrogateescape"))
    except UnicodeError as error:
        raise MalformedRequest(f"The lines cannot be read as text ({error}). Save them as UTF-8.") from None


def adapter_of(line: Line) -> str:
    """A text that is equal for lines that name the same adapter."""
    try:
        body = parse_json(line.data)
        # This only orders the lines, so a longer list is not worth the time to read it.
        chosen = select_adapter(None, body["body"] if _is_wrapped(body) else body, max_choices=1024)
    except LorahostError:
        return ""
    first = chosen[0] if isinstance(chosen, list) else chosen
    return first.name[:256] if first else ""


class _Window:
    """How many lines may run at once: enough to fill the batch and to load the next adapters.

    It shrinks when a line finds no room, and grows again once none has for a second.
    """

    def __init__(self, service: Service) -> None:
        sequences, settings = service.engine.batch_limits.sequences, service.settings
        self._most = self.size = max(1, min(2 * sequences, settings.job_queue_size // 2))
        self._patience, self.running = settings.predict_timeout, 0
        self._refused_at, self._ran_at = -math.inf, time.monotonic()

    def finish(self, *, is_refused: bool) -> bool:
        """Counts a line out. Returns whether its answer stands, as a refusal does after long retrying."""
        self.running, now = self.running - 1, time.monotonic()
        if not is_refused:
            self._ran_at = now
            self.size = min(self._most, self.size + (now - self._refused_at >= _PAUSE_SECONDS))
        elif self.running or now - self._ran_at < self._patience:
            self._refused_at, self.size = now, self.running
            return False
        return True

    async def pause(self) -> None:
        await asyncio.sleep(_PAUSE_SECONDS)
        self.size = 1


@dataclass
class LineRunner:
    """Answers lines with the headers, and so the key, of the call `parent`, or else as the operator."""

    service: Service
    parent: Call | None = None

    async def run(self, lines: Iterator[Line], answered: Callable[[Answer], None]) -> None:
        """Starts the lines in their order. One that finds a queue or a quota full is started again."""
        window, again, changed = _Window(self.service), deque[Line](), asyncio.Event()

        async def run_one(line: Line) -> None:
            result, failure = await self._answer(line)
            if window.finish(is_refused=isinstance(failure, Overloaded)):
                answered(result)
            else:
                again.append(line)
            changed.set()

        try:
            async with asyncio.TaskGroup() as group:
                while True:
                    changed.clear()
                    if window.running < window.size and (
                        line := again.popleft() if again else next(lines, None)
                    ):
                        window.running += 1
                        group.create_task(run_one(line))
                        # One line in each turn of the event loop, as a bad one never waits.
                        await asyncio.sleep(0)
                    elif window.running:
                        await changed.wait()
                    elif window.size:
                        return
                    else:
                        await window.pause()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _answer(self, line: Line) -> tuple[Answer, LorahostError | None]:
        if not line.data.strip():
            return Answer(line.number, b"", 200), None
        writer = _LineWriter()
        call = self._call(line, writer)
        wrapper: Json = {}

        async def handler(service: Service, call: Call) -> None:
            body, url = await read_json(await call.read(service.settings.max_request_size)), ""
            if _is_wrapped(body):
                call.dialect = "openai"
                wrapper.update(id=f"batch_req_{call.id}", custom_id=body.get("custom_id"))
                body, url = body["body"], _url_of(body)
            body.pop("stream_options", None)
            body["stream"] = False
            if url in _OPERATIONS:
                await answer_with(service, call, body, _OPERATIONS[url])
            else:
                await answer(service, call, body, _SCHEMAS.get(url))

        failure = await RequestRunner(self.service).handle(call, handler, "inference")
        data = _on_one_line(writer.data)
        if wrapper:
            data = _wrapped(wrapper, call.id, writer.status, data, failure)
        may_pass = writer.status >= 500 or writer.status == 429 or bool(failure and failure.is_transient)
        return Answer(line.number, data, writer.status, may_pass), failure

    def _call(self, line: Line, writer: "_LineWriter") -> Call:
        async def body() -> AsyncIterator[bytes]:
            yield line.data

        if not (parent := self.parent):
            dialect: Dialect = "tgi" if self.service.settings.tgi_compat else "djl"
            return Call("batch", dialect, {}, {}, body(), writer, is_admin=True)
        headers = {name: value for name, value in parent.headers.items() if name != "content-length"}
        own_id = f"{parent.id}-{line.number}"
        return Call(parent.route, parent.dialect, headers, parent.arguments, body(), writer, own_id)


@dataclass
class _LineWriter:
    """A writer that keeps the reply."""

    status: int = 500
    data: bytes = b""

    async def start(self, status: int, headers: dict[str, str], *, streamed: bool) -> None:
        self.status = status

    async def write(self, data: bytes, *, last: bool) -> None:
        self.data += data


def _is_wrapped(body: Json) -> bool:
    return isinstance(body.get("body"), dict) and ("custom_id" in body or "url" in body)


def _url_of(wrapped: Json) -> str:
    url, known = wrapped.get("url"), [*_SCHEMAS, *_OPERATIONS]
    if url is not None and url not in known:
        raise InvalidRequest(f"`url` must be one of {', '.join(known)}, not {safe_repr(url)}.")
    return url or ""


def _on_one_line(reply: bytes) -> bytes:
    """The reply as one line of JSON. An output formatter may have made any text of it."""
    if len(reply) > SMALL_BODY and reply[:1] in b"{[" and b"\n" not in reply:
        return reply
    try:
        value = from_json(reply)
    except ValueError:
        value = reply.decode(errors="replace")
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def _wrapped(
    wrapper: Json, request_id: str, status: int, body: bytes, failure: LorahostError | None
) -> bytes:
    """A line of OpenAI's batch output. The body goes in as it is, as it may be long."""
    error = failure and {"code": type(failure).__name__, "message": str(failure)}
    fields = wrapper | {"error": error, "response": {"status_code": status, "request_id": request_id}}
    return b'%b,"body":%b}}' % (encode(fields).removesuffix(b"}}"), body)
