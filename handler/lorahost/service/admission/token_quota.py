"""`tokens_per_minute`, as a token bucket for each tenant that has such a quota."""

import math
import time
from collections.abc import Callable

from lorahost.errors import QuotaExceeded
from lorahost.tenants.tenant import Tenant


class TokenQuotas:
    """Each bucket holds a minute's tokens and refills evenly. A call that has started may overdraw it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # By tenant: the tokens that are missing from a full bucket, and when that was so.
        self._spent: dict[str, tuple[float, float]] = {}

    def charge(self, tenant: Tenant, tokens: int) -> None:
        if quota := tenant.tokens_per_minute:
            self._spent[tenant.name] = self._missing(tenant.name, quota) + tokens, self._clock()

    def refusal(self, tenant: Tenant) -> QuotaExceeded | None:
        """The answer to a call that has not started, if less than a token is left."""
        quota = tenant.tokens_per_minute
        if not quota or (short := self._missing(tenant.name, quota) + 1 - quota) <= 0:
            return None
        seconds = math.ceil(60 * short / quota)
        return QuotaExceeded(
            f"This tenant has used its tokens_per_minute of {quota}. Try again in {seconds} s.", seconds
        )

    def _missing(self, name: str, quota: int) -> float:
        tokens, then = self._spent.get(name, (0, 0))
        return max(0, tokens - (self._clock() - then) * quota / 60)
