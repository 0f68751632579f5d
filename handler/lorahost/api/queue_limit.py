"""The limit on calls that are running or waiting, and on the memory that their bodies take.

A call that passes goes on to its adapter's own limit in `service.service`, and then waits for a slot at
`service.adapter_gate`.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from lorahost.api.authentication import RouteKind
from lorahost.api.call import Call
from lorahost.errors import Overloaded
from lorahost.settings import Settings

_MAX_ADMIN_CALLS = 256
_MAX_BODY_BYTES = 2**30


class QueueLimit:
    """A count of the inference and admin calls in progress, which refuses one too many."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # By the call's id. Other kinds of route are not limited.
        self._calls: dict[RouteKind, dict[str, Call]] = {"inference": {}, "admin": {}}
        self._body_bytes = 0

    @property
    def inference_count(self) -> int:
        return len(self._calls["inference"])

    def calls(self) -> list[Call]:
        return [call for calls in self._calls.values() for call in calls.values()]

    @contextmanager
    def admit(self, call: Call, kind: RouteKind) -> Iterator[None]:
        """Counts the call during the block, or raises Overloaded."""
        settings, calls, held = self._settings, self._calls.get(kind, {}), 0
        if kind == "inference" and len(calls) >= settings.job_queue_size:
            raise Overloaded(
                f"The server has job_queue_size={settings.job_queue_size} requests. Try again shortly."
            )
        if kind == "admin" and len(calls) >= _MAX_ADMIN_CALLS:
            raise Overloaded(f"The server is working on {_MAX_ADMIN_CALLS} adapter calls. Try again shortly.")

        def count_body_bytes(size: int) -> None:
            nonlocal held
            held, self._body_bytes = held + size, self._body_bytes + size
            if self._body_bytes > max(_MAX_BODY_BYTES, 2 * settings.max_request_size) and held > 2**20:
                raise Overloaded("The server holds too many large requests. Try again shortly.")

        calls[call.id], call.count_body_bytes = call, count_body_bytes
        try:
            yield
        finally:
            del calls[call.id]
            self._body_bytes -= held
