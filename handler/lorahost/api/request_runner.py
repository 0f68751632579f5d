"""Runs a route's handler: authentication, the queue limit, the deadline, and the reply to whatever fails."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from lorahost.api.authentication import RouteKind, authenticate
from lorahost.api.call import Call
from lorahost.api.error_responses import render
from lorahost.api.queue_limit import QueueLimit
from lorahost.errors import (
    EngineError,
    HungUp,
    LorahostError,
    ShuttingDown,
    TimedOut,
)
from lorahost.service.service import Service

log = logging.getLogger(__name__)

Handler = Callable[[Service, Call], Awaitable[None]]


class RequestRunner:
    """The runner of every call, from either entry point, and the one place that makes a failure a reply."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self._queue = QueueLimit(service.settings)
        self._closed = False
        service.metrics.in_flight.set_function(lambda: self._queue.inference_count)

    async def handle(self, call: Call, handler: Handler, kind: RouteKind) -> None:
        started, failure = time.monotonic(), None
        try:
            await self._run(call, handler, kind)
        except LorahostError as error:
            failure = error
        except Exception:
            log.exception("A request failed", extra={"fields": {"request_id": call.id}})
            failure = EngineError(f"lorahost failed on this request. Its log has the cause, under {call.id}.")
        if failure and not isinstance(failure, HungUp):
            with suppress(HungUp):
                await render(call, failure)
        if kind != "probe":
            status = 499 if isinstance(failure, HungUp) else call.status
            self.service.metrics.replies.labels(status).inc()
            fields: dict[str, object] = {"request_id": call.id, "adapter": call.adapter, "status": status}
            fields |= {"seconds": round(time.monotonic() - started, 3)}
            # Only the error's class, as its message may quote the request.
            fields |= {"error": type(failure).__name__} if failure else {}
            log.info(call.route, extra={"fields": fields})

    async def drain(self, seconds: float) -> None:
        """Takes no more work, and ends with an error whatever is still running after `seconds`."""
        self._closed, deadline = True, time.monotonic() + seconds
        while self._queue.calls() and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        for call in self._queue.calls():
            call.end(ShuttingDown())

    async def _run(self, call: Call, handler: Handler, kind: RouteKind) -> None:
        settings = self.service.settings
        authenticate(call, kind, settings)
        if kind != "metrics" and (self._closed or self.service.engine.failure):
            raise ShuttingDown
        call.idle_timeout = settings.predict_timeout if kind == "inference" else None
        try:
            with self._queue.admit(call, kind):
                async with asyncio.timeout(call.idle_timeout) as call.deadline:
                    await handler(self.service, call)
        except TimeoutError:
            raise call.ended_by or TimedOut(
                f"No answer within option.predict_timeout={settings.predict_timeout:g} s. Ask for fewer "
                "tokens, stream them, or raise that option."
            ) from None
        finally:
            call.deadline = None
