"""Who a call is from, and which key each kind of route needs."""

import hmac
from collections.abc import AsyncIterator
from typing import Literal

from pydantic import SecretStr

from lorahost.api.call import Call
from lorahost.errors import Forbidden, Unauthorized
from lorahost.service.service import Service

#              The API key   The admin key   A tenant's key
# probe        not needed    not needed      not needed
# info         yes           yes             yes
# inference    yes                           yes
# admin                      yes             with `manage`
# metrics                    yes
RouteKind = Literal["probe", "info", "inference", "metrics", "admin"]


def authenticate(call: Call, kind: RouteKind, service: Service) -> None:
    """Sets the call's `is_admin` and `tenant`, or refuses it."""
    settings, tenants = service.settings, service.tenants
    if kind == "probe" or call.is_admin or (kind == "metrics" and not settings.metrics_need_key):
        return
    scheme, _, token = call.headers.get("authorization", "").partition(" ")
    offered = [call.headers.get("x-api-key", ""), token.strip() if scheme.lower() == "bearer" else ""]

    def has(key: SecretStr | None) -> bool:
        if key is None:
            # A key that is not set guards nothing, unless there are tenants to keep apart.
            return tenants is None
        keys = (key, *settings.other_api_keys) if key is settings.api_key else (key,)
        pairs = ((text, one.get_secret_value().encode()) for text in offered for one in keys)
        return sum(hmac.compare_digest(text.encode(errors="replace"), one) for text, one in pairs) > 0

    calling_key = settings.api_key or (settings.admin_key if tenants else None)
    admin_key = settings.admin_key or settings.api_key
    may_call = has(calling_key)
    call.is_admin = may_call if admin_key is calling_key else has(admin_key)
    if {"info": may_call or call.is_admin, "inference": may_call}.get(kind, call.is_admin):
        return
    found = (tenants.find(key) for key in offered if key and tenants)
    call.tenant = next(filter(None, found), None)
    if call.tenant is None:
        if kind == "admin" and _is_about_a_component(call, service):
            # All that counts is in the URL, and a caller without a key must not hold a call open or upload.
            call.body = _no_body()
            return
        raise key_needed()
    if kind == "metrics":
        raise Forbidden("Metrics cover all tenants, so they need option.admin_key.")
    if kind == "admin" and not call.tenant.manage:
        raise Forbidden("This key may not manage adapters: its tenant needs `manage: true`.")


def key_needed() -> Unauthorized:
    return Unauthorized("Send the key as `Authorization: Bearer KEY`, or as `X-Api-Key: KEY`.")


async def _no_body() -> AsyncIterator[bytes]:
    yield b""


def _is_about_a_component(call: Call, service: Service) -> bool:
    """Whether it is one of the two calls that SageMaker makes, which has no key to send."""
    if not service.has_adapters:
        return False
    components, name = service.adapters.components, call.arguments.get("name", "")
    if call.route == "POST /adapters":
        return components.is_source(name, call.arguments.get("src")) and components.is_unpacked(name)
    return call.route == "DELETE /adapters/{name}" and components.knows(call.arguments["path_name"])
