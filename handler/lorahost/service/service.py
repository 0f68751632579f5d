"""The service that the HTTP server and the DJL entry point both call."""

import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass

from lorahost.adapters.sources.discovery import base_names
from lorahost.engine.interface import Engine, EngineSession
from lorahost.errors import BadRequest, InvalidRequest, Overloaded, safe_repr
from lorahost.service.adapter_service import AdapterRef, AdapterService
from lorahost.service.cache.tiers import LoadedAdapter, TieredCache
from lorahost.service.formatters import Formatters
from lorahost.service.metrics import Metrics
from lorahost.settings import Settings

_TURN_ON = "Set option.enable_lora=true and restart."


@dataclass
class Lease:
    """One version of one adapter, or the base, held for one call."""

    session: EngineSession
    formatters: Formatters
    _holds: AsyncExitStack
    _adapter: tuple[TieredCache, LoadedAdapter] | None = None

    @property
    def version(self) -> str | None:
        return self._adapter[1].handle.prepared.digest if self._adapter else None

    @property
    def has_own_formatters(self) -> bool:
        return self._adapter is not None and self._adapter[1].formatters != Formatters()

    async def take_slot(self) -> None:
        """Waits for a device slot. Call it once, before generating and after checking the request."""
        if self._adapter:
            tiers, loaded = self._adapter
            await self._holds.enter_async_context(tiers.on_device(loaded))
        self._holds.push_async_callback(self.session.close)


class Service:
    """The model and its adapters, as every route uses them."""

    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        adapters: AdapterService | None,
        formatters: Formatters,
        metrics: Metrics,
    ) -> None:
        self.settings, self.engine, self.metrics = settings, engine, metrics
        self.base_names = base_names(settings)
        self._adapters, self._formatters = adapters, formatters
        self._requests: Counter[str] = Counter()

    @property
    def has_adapters(self) -> bool:
        return self._adapters is not None

    @property
    def adapters(self) -> AdapterService:
        if self._adapters is None:
            raise BadRequest(f"Adapters are off on this server. {_TURN_ON}")
        return self._adapters

    @asynccontextmanager
    async def lease(self, ref: AdapterRef | None, *, counted: bool = True) -> AsyncIterator[Lease]:
        """Holds the adapter's version in host memory during the block, which metrics count if `counted`."""
        started, ok = time.monotonic(), False
        name = ref.name if ref and ref.name not in self.base_names else None
        session = self.engine.session(self.settings.served_model_name, None)
        async with AsyncExitStack() as holds:
            if ref and name:
                if not self._adapters:
                    raise InvalidRequest(
                        f"{safe_repr(name)} is not this server's model, and adapters are off. {_TURN_ON}"
                    )
                holds.enter_context(self._adapter_queue_limit(name))
                version, refetch = await self._adapters.resolve(ref)
            try:
                lease = Lease(session, self._formatters, holds)
                if name:
                    tiers = self.adapters.tiers
                    loaded = await holds.enter_async_context(tiers.in_host(version.digest, refetch))
                    session = self.engine.session(name, loaded.handle)
                    lease = Lease(session, loaded.formatters.over(self._formatters), holds, (tiers, loaded))
                yield lease
                ok = True
            finally:
                if counted:
                    seconds = time.monotonic() - started
                    self.metrics.finished(
                        name, seconds, session.prompt_tokens, session.generated_tokens, ok=ok
                    )

    async def measure_tiers(self) -> None:
        if self._adapters and not self.engine.failure:
            disk, counts = self._adapters.tiers.disk, await self.engine.count()
            for tier, count in (("device", counts.device), ("host", counts.host), ("disk", len(disk))):
                self.metrics.held.labels(tier).set(count)
            self.metrics.disk_bytes.set(disk.size)

    @contextmanager
    def _adapter_queue_limit(self, name: str) -> Iterator[None]:
        limit = self.settings.max_requests_per_adapter
        if limit and self._requests[name] >= limit:
            raise Overloaded(
                f"{safe_repr(name)} has {limit} requests running or waiting, which is "
                "option.max_requests_per_adapter. Try again shortly."
            )
        self._requests[name] += 1
        try:
            yield
        finally:
            self._requests[name] -= 1
            if not self._requests[name]:
                del self._requests[name]
