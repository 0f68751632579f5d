"""Runs a route's handler: access, the queue's bound, the deadline, and the reply to whatever fails."""

import asyncio
import hmac
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from pydantic import SecretStr

from lorahost.api.call import Call
from lorahost.api.error_responses import render
from lorahost.errors import (
    EngineError,
    HungUp,
    LorahostError,
    Overloaded,
    ShuttingDown,
    TimedOut,
    Unauthorized,
)
from lorahost.service.service import Service

log = logging.getLogger(__name__)

Handler = Callable[[Service, Call], Awaitable[None]]
# probe: open to all. info: needs the API key but no place in the queue. watch: likewise, with the admin key.
Access = Literal["probe", "info", "watch", "inference", "admin"]

_ADMIN_CALLS = 256
_BODY_BYTES = 2**30


def has_key(call: Call, key: SecretStr | None) -> bool:
    if key is None:
        return True
    scheme, _, token = call.headers.get("authorization", "").partition(" ")
    offered = [call.headers.get("x-api-key", ""), token.strip() if scheme.lower() == "bearer" else ""]
    expected = key.get_secret_value().encode()
    return sum(hmac.compare_digest(text.encode(errors="replace"), expected) for text in offered) > 0


class RequestRunner:
    def __init__(self, service: Service) -> None:
        self.service = service
        self._calls: dict[Access, dict[str, Call]] = {"inference": {}, "admin": {}}
        self._body_bytes = 0
        self._closed = False
        service.metrics.in_flight.set_function(lambda: len(self._calls["inference"]))

    async def handle(self, call: Call, handler: Handler, access: Access) -> None:
        started, failure = time.monotonic(), None
        try:
            await self._run(call, handler, access)
        except LorahostError as error:
            failure = error
        except Exception:
            log.exception("A request failed", extra={"fields": {"request_id": call.id}})
            failure = EngineError(f"lorahost failed on this request. Its log has the cause, under {call.id}.")
        if failure and not isinstance(failure, HungUp):
            with suppress(HungUp):
                await render(call, failure)
        if access != "probe":
            status = 499 if isinstance(failure, HungUp) else call.status
            self.service.metrics.replies.labels(status).inc()
            fields: dict[str, object] = {"request_id": call.id, "adapter": call.adapter, "status": status}
            fields |= {"seconds": round(time.monotonic() - started, 3)}
            # Only its kind: a message may quote the request.
            fields |= {"error": type(failure).__name__} if failure else {}
            log.info(call.route, extra={"fields": fields})

    async def drain(self, seconds: float) -> None:
        """Takes no more work, and ends with an error whatever is still running after `seconds`."""
        self._closed, deadline = True, time.monotonic() + seconds
        while any(self._calls.values()) and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        for calls in self._calls.values():
            for call in calls.values():
                call.end(ShuttingDown())

    async def _run(self, call: Call, handler: Handler, access: Access) -> None:
        settings = self.service.settings
        is_admin = access in ("admin", "watch")
        key = (settings.admin_key or settings.api_key) if is_admin else settings.api_key
        if access != "probe" and not has_key(call, key):
            raise Unauthorized("Send the key as `Authorization: Bearer KEY`, or as `X-Api-Key: KEY`.")
        if access != "watch" and (self._closed or self.service.engine.failure):
            raise ShuttingDown
        call.idle_timeout = settings.predict_timeout if access == "inference" else None
        try:
            with self._admitted(call, access):
                async with asyncio.timeout(call.idle_timeout) as call.deadline:
                    await handler(self.service, call)
        except TimeoutError:
            raise call.ended_by or TimedOut(
                f"No answer within option.predict_timeout={settings.predict_timeout:g} s. Ask for fewer "
                "tokens, stream them, or raise that option."
            ) from None
        finally:
            call.deadline = None

    @contextmanager
    def _admitted(self, call: Call, access: Access) -> Iterator[None]:
        settings, calls, held = self.service.settings, self._calls.get(access, {}), 0
        if access == "inference" and len(calls) >= settings.job_queue_size:
            raise Overloaded(
                f"The server has job_queue_size={settings.job_queue_size} requests. Try again shortly."
            )
        if access == "admin" and len(calls) >= _ADMIN_CALLS:
            raise Overloaded(f"The server is working on {_ADMIN_CALLS} adapter calls. Try again shortly.")

        def buffered(size: int) -> None:
            nonlocal held
            held, self._body_bytes = held + size, self._body_bytes + size
            if self._body_bytes > max(_BODY_BYTES, 2 * settings.max_request_size) and held > 2**20:
                raise Overloaded("The server holds too many large requests. Try again shortly.")

        calls[call.id], call.buffered = call, buffered
        try:
            yield
        finally:
            del calls[call.id]
            self._body_bytes -= held
