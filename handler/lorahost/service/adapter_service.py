"""Joins the cache, the resolver and the admin calls."""

import asyncio
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from lorahost.adapters.limits import AdapterLimits
from lorahost.adapters.prepared import Preparation
from lorahost.adapters.records import Record
from lorahost.adapters.registry.reader import Registry
from lorahost.checkpoint.base_identity import BaseIdentity
from lorahost.engine.interface import Engine
from lorahost.errors import safe_repr
from lorahost.service.adapter_admin import AdapterAdmin
from lorahost.service.admission.admission import Admission
from lorahost.service.cache.loader import CacheLoader, Prepare
from lorahost.service.cache.merges import Merges
from lorahost.service.cache.slot_tracker import SlotTracker
from lorahost.service.cache.tiers import TieredCache
from lorahost.service.components import Components
from lorahost.service.metrics import Metrics
from lorahost.service.residency import Residency
from lorahost.service.resolvers.catalog import Catalog, LocalCatalog
from lorahost.service.resolvers.layered_catalog import LayeredCatalog
from lorahost.service.resolvers.on_demand import OnDemandAdapters
from lorahost.service.resolvers.pins import PinKeeper
from lorahost.service.resolvers.resolver import Resolver
from lorahost.service.resolvers.shared_catalog import SharedCatalog
from lorahost.settings import Settings


class StartupAdapter(NamedTuple):
    """An adapter that was prepared during start-up, and its source."""

    src: str
    preparation: Preparation


class AdapterService:
    """The parts that exist only when adapters are on."""

    def __init__(
        self,
        engine: Engine,
        admission: Admission,
        settings: Settings,
        limits: AdapterLimits,
        base: BaseIdentity,
        prepare: Prepare,
        work: Path,
        metrics: Metrics,
    ) -> None:
        self._settings, self.limits = settings, limits
        self.tiers = tiers = TieredCache(engine, admission, settings, work, metrics)
        self.loader = loader = CacheLoader(prepare, limits, base, admission, tiers, work, metrics)
        interval, location = settings.adapter_refresh_interval, settings.adapter_registry
        local = LocalCatalog(tiers, loader, metrics)
        self.catalog: Catalog = local
        if location:
            shared = SharedCatalog(Registry.open(location), interval, admission, tiers, loader, metrics)
            self.catalog = LayeredCatalog(local, shared, tiers, loader, metrics)
        self.on_demand = OnDemandAdapters(interval, admission, tiers, loader, metrics)
        self.merges = Merges(settings, limits.reserved.rank, tiers, loader)
        self.resolver = Resolver(settings, self.catalog, self.on_demand, tiers, loader, self.merges)
        self._pins = PinKeeper(settings, self.catalog, self.resolver, tiers)
        self.admin = AdapterAdmin(settings, self.catalog, local, self.resolver, self._pins, loader, tiers)
        self.components = Components(settings.components_dir, self.catalog, local, self.admin)
        self.slots = SlotTracker(engine, admission.scheduler, tiers, settings.max_loras)
        self.residency = Residency(self.catalog, self.on_demand, self.resolver, tiers)

    async def open(self, at_start: Mapping[str, StartupAdapter]) -> None:
        """Registers the start-up adapters, reads the registry, and preloads as many as host memory holds."""
        records = {}
        with ExitStack() as holds:
            for name, (src, preparation) in at_start.items():
                holds.enter_context(self.tiers.using(preparation.prepared.digest))
                await self.loader.admit(preparation.prepared, f"Adapter {safe_repr(name)}")
                records[name] = Record.of(self.loader.version_of(preparation, src))
            await self.catalog.open(records)
        found = await asyncio.gather(*map(self.catalog.find, records))
        names = [name for name, record in zip(records, found, strict=True) if record is records[name]]
        with_files = [name for name in names if at_start[name].preparation.prepared.files]
        wanted = names[: self._settings.host_slots] + with_files
        await asyncio.gather(*(self.resolver.preload(name, records[name].versions[0]) for name in wanted))
        self._pins.open()
