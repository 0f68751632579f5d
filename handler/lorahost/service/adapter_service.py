"""Joins the cache, the resolvers and the admin calls, and finds the version that a request means."""

import asyncio
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from lorahost.adapters.limits import AdapterLimits
from lorahost.adapters.prepared import PreparedAdapter
from lorahost.adapters.records import Record, Version, is_name
from lorahost.adapters.sources.discovery import allowed_source, find_at, find_in_store
from lorahost.engine.interface import Engine
from lorahost.errors import Forbidden, InvalidRequest, UnknownAdapter, safe_repr
from lorahost.service.adapter_admin import AdapterAdmin
from lorahost.service.admission.admission import Admission
from lorahost.service.cache.loader import CacheLoader, Prepare
from lorahost.service.cache.tiers import Refetch, TieredCache
from lorahost.service.metrics import Metrics
from lorahost.service.resolvers.catalog import Catalog
from lorahost.service.resolvers.on_demand import SOURCE_KEY_PREFIX, OnDemandAdapters
from lorahost.settings import Settings


@dataclass(frozen=True)
class AdapterRef:
    """An adapter as a request names it."""

    name: str
    # LoRAX's `adapter_source`: the name may be a location of that kind.
    source: str | None = None
    # Whether the caller gave that source, rather than it being LoRAX's default.
    source_is_explicit: bool = False


class StartupAdapter(NamedTuple):
    """An adapter that was prepared during start-up, and its source."""

    src: str
    prepared: PreparedAdapter


class AdapterService:
    """The parts that exist only when adapters are on: the cache, both resolvers and the admin calls."""

    def __init__(
        self,
        engine: Engine,
        admission: Admission,
        settings: Settings,
        limits: AdapterLimits,
        prepare: Prepare,
        work: Path,
        metrics: Metrics,
    ) -> None:
        self._settings, self.limits = settings, limits
        self.tiers = TieredCache(engine, admission, settings, work, metrics)
        self.loader = CacheLoader(prepare, limits, admission, self.tiers, work, metrics)
        self.catalog = Catalog(settings, self.tiers, self.loader, metrics)
        self.admin = AdapterAdmin(settings, self.catalog, self.loader, self.tiers)
        self._on_demand = OnDemandAdapters(
            settings.adapter_refresh_interval, admission, self.tiers, self.loader, metrics
        )

    async def open(self, at_start: Mapping[str, StartupAdapter]) -> None:
        """Registers the start-up adapters, reads the registry, and preloads as many as host memory holds."""
        records = {}
        with ExitStack() as holds:
            for name, (src, prepared) in at_start.items():
                holds.enter_context(self.tiers.using(prepared.digest))
                await self.loader.admit(prepared, f"Adapter {safe_repr(name)}")
                records[name] = Record(current=Version(digest=prepared.digest, src=src))
            await self.catalog.open(records)
        names = [name for name, record in records.items() if self.catalog.records.get(name) == record]
        wanted = names[: self._settings.host_slots] + [
            name for name in names if at_start[name].prepared.files
        ]
        await asyncio.gather(*(self.catalog.preload(name, records[name].current) for name in wanted))

    async def resolve(self, ref: AdapterRef) -> tuple[Version, Refetch]:
        """The version that a request means: a registered one, else the store's, else its own source's."""
        name, store = ref.name, self._settings.adapter_store
        if not is_name(name):
            raise UnknownAdapter(name)
        if record := await self.catalog.find(name):
            return record.current, partial(self.catalog.refetch, name, record.current)
        version = await self._on_demand.version(name, partial(find_in_store, store, name)) if store else None
        if version is None and (location := self._location(ref)):
            version = await self._on_demand.version(SOURCE_KEY_PREFIX + name, partial(find_at, location))
        if version is None:
            raise UnknownAdapter(name)
        return version, partial(self._on_demand.refetch, name, version)

    def _location(self, ref: AdapterRef) -> str | None:
        """The name as a location, if the request may load an adapter from there."""
        if not ref.source:
            return None
        try:
            location = allowed_source(ref.name, self._settings.adapter_sources or ())
        except Forbidden:
            if ref.source_is_explicit:
                raise
            return None
        kind = "s3" if location.startswith("s3://") else "local" if location.startswith("/") else "hub"
        if ref.source_is_explicit and kind != ref.source:
            raise InvalidRequest(f"{safe_repr(ref.name)} needs adapter_source {kind!r}, not {ref.source!r}.")
        return location
