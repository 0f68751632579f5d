"""One line of the usage log."""

from typing import NamedTuple


class UsageRecord(NamedTuple):
    """What one request used of one adapter. It never holds the request's text."""

    # The request's end, in UTC, as ISO 8601 with milliseconds.
    time: str
    request_id: str
    tenant: str
    # None is the base model.
    adapter: str | None
    version: str | None
    prompt_tokens: int
    # The part of `prompt_tokens` that came from the prefix cache.
    cached_tokens: int
    generated_tokens: int
    # The HTTP status, or 499 if the caller left.
    status: int
