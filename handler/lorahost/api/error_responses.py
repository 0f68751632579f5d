"""Each failure's status and body, as DJL, TGI, TEI, OpenAI and Anthropic give them."""

from typing import Any, NamedTuple

from lorahost import errors
from lorahost.api.call import Call


class Codes(NamedTuple):
    """The status of one kind of failure in each dialect."""

    djl: int
    tgi: int
    openai: int
    # TGI's `error_type`.
    kind: str
    # TEI's status, where it is not TGI's.
    own_tei: int | None = None

    @property
    def tei(self) -> int:
        return self.own_tei or self.tgi

    @property
    def anthropic(self) -> int:
        return self.openai


def _everywhere(status: int, kind: str) -> Codes:
    return Codes(status, status, status, kind)


_CODES: dict[type, Codes] = {
    errors.LorahostError: _everywhere(500, "incomplete_generation"),
    errors.MalformedRequest: Codes(424, 422, 400, "validation"),
    errors.InvalidRequest: Codes(424, 422, 400, "validation"),
    errors.EmptyInput: Codes(424, 422, 400, "validation", own_tei=400),
    errors.WrongTask: Codes(424, 422, 400, "validation", own_tei=424),
    errors.AdapterRefused: Codes(424, 422, 400, "validation"),
    errors.StorageError: Codes(424, 422, 400, "validation"),
    errors.UnknownAdapter: Codes(424, 422, 404, "validation"),
    errors.GenerationFailed: _everywhere(424, "generation"),
    errors.Overloaded: Codes(503, 429, 429, "overloaded"),
    errors.StorageUnavailable: _everywhere(503, "storage"),
    errors.ShuttingDown: _everywhere(503, "healthcheck"),
    errors.BadRequest: _everywhere(400, "validation"),
    errors.Unauthorized: _everywhere(401, "unauthorized"),
    errors.Forbidden: _everywhere(403, "forbidden"),
    errors.NotFound: _everywhere(404, "not_found"),
    errors.WrongMethod: _everywhere(405, "validation"),
    errors.Conflict: _everywhere(409, "conflict"),
    errors.TooLarge: _everywhere(413, "validation"),
    errors.HungUp: _everywhere(499, "incomplete_generation"),
    errors.TimedOut: _everywhere(504, "timeout"),
    errors.NoRoom: _everywhere(507, "no_room"),
}


# Anthropic's type of error for a status. Any other 4xx is an invalid request, and 5xx an API error.
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}
# TEI's type of error for a status. Any other 4xx is one of validation, and 5xx the backend's.
_TEI_TYPES = {424: "Backend", 429: "Overloaded", 503: "Unhealthy"}


def _codes_of(error: errors.LorahostError) -> Codes:
    return next(_CODES[kind] for kind in type(error).__mro__ if kind in _CODES)


def status_of(call: Call, error: errors.LorahostError) -> int:
    status: int = getattr(_codes_of(error), call.dialect)
    return status


async def render(call: Call, error: errors.LorahostError) -> None:
    codes, status, message, name = _codes_of(error), status_of(call, error), str(error), type(error).__name__
    anthropic_type = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    tei_type = _TEI_TYPES.get(status, "Validation" if status < 500 else "Backend")
    bodies: dict[str, dict[str, Any]] = {
        # DJL's handler says `error` and its front end says `message`.
        "djl": {"code": status, "error": message, "type": name, "message": message},
        "tgi": {"error": message, "error_type": codes.kind},
        "tei": {
            "error": message,
            "error_type": "Empty" if isinstance(error, errors.EmptyInput) else tei_type,
        },
        "openai": {"error": {"message": message, "type": name, "param": None, "code": status}},
        "anthropic": {"type": "error", "error": {"type": anthropic_type, "message": message}},
    }
    if call.status is None:
        if status in (429, 503):
            call.reply_headers["retry-after"] = str(getattr(error, "retry_after", 1))
        if status == 401:
            call.reply_headers["www-authenticate"] = "Bearer"
        await call.reply(bodies[call.dialect], status)
    elif call.framing:
        last = call.failed_stream | bodies[call.dialect]
        if (call.framing, call.dialect) == ("typed_sse", "openai"):
            # The Responses API's own event. OpenAI's client raises for the `error` beside it.
            last |= {"type": "error", "code": name, "message": message, "param": None}
        await call.emit(call.framing, last)
        await call.end_stream()
