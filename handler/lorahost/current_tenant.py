"""The tenant for whom the running task works."""

from contextvars import ContextVar

# A task inherits it from the one that started it, so background work is also known by who asked for it.
current_tenant: ContextVar[str] = ContextVar("current_tenant", default="")
