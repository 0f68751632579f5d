"""Which key each kind of route needs, and whether a call has it."""

import hmac
from typing import Literal

from pydantic import SecretStr

from lorahost.api.call import Call
from lorahost.errors import Unauthorized
from lorahost.settings import Settings

# A probe needs no key. "info" and "inference" need the API key, "metrics" and "admin" the admin key.
RouteKind = Literal["probe", "info", "inference", "metrics", "admin"]


def authenticate(call: Call, kind: RouteKind, settings: Settings) -> None:
    key = (settings.admin_key or settings.api_key) if kind in ("admin", "metrics") else settings.api_key
    if kind != "probe" and not has_key(call, key):
        raise Unauthorized("Send the key as `Authorization: Bearer KEY`, or as `X-Api-Key: KEY`.")


def has_key(call: Call, key: SecretStr | None) -> bool:
    """Whether the call carries this key in either header. True if no key is set."""
    if key is None:
        return True
    scheme, _, token = call.headers.get("authorization", "").partition(" ")
    offered = [call.headers.get("x-api-key", ""), token.strip() if scheme.lower() == "bearer" else ""]
    expected = key.get_secret_value().encode()
    return sum(hmac.compare_digest(text.encode(errors="replace"), expected) for text in offered) > 0
