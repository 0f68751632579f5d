"""All that exists only when adapters are on, and the search for the version that a request means."""

import asyncio
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from lorahost.adapters.finding import allowed_source, find_at, find_in_store
from lorahost.adapters.limits import Limits
from lorahost.adapters.prepared import Prepared
from lorahost.adapters.records import Record, Version, is_name
from lorahost.engine.client import Engine
from lorahost.errors import Forbidden, InvalidRequest, UnknownAdapter, shown
from lorahost.service.admin import Admin
from lorahost.service.catalog import Catalog
from lorahost.service.intake import Intake, Prepare
from lorahost.service.metrics import Metrics
from lorahost.service.on_demand import OnDemand
from lorahost.service.tiers import Refetch, Tiers
from lorahost.settings import Settings


@dataclass(frozen=True)
class Choice:
    name: str
    # LoRAX's `adapter_source`: the name may be a location of that kind.
    source: str | None = None
    # Whether the caller gave that source, rather than it being LoRAX's default.
    insisted: bool = False


class AtStart(NamedTuple):
    src: str
    prepared: Prepared


class Adapters:
    def __init__(
        self,
        engine: Engine,
        settings: Settings,
        limits: Limits,
        prepare: Prepare,
        work: Path,
        metrics: Metrics,
    ) -> None:
        self._settings = settings
        self.tiers = Tiers(engine, settings, work, metrics)
        self.intake = Intake(prepare, limits, self.tiers, work, metrics)
        self.catalog = Catalog(settings, self.tiers, self.intake, metrics)
        self.admin = Admin(settings, self.catalog, self.intake, self.tiers)
        self._on_demand = OnDemand(settings.adapter_refresh_interval, self.tiers, self.intake, metrics)

    async def open(self, at_start: Mapping[str, AtStart]) -> None:
        records = {}
        with ExitStack() as holds:
            for name, (src, prepared) in at_start.items():
                holds.enter_context(self.tiers.using(prepared.digest))
                await self.intake.admit(prepared, f"Adapter {shown(name)}")
                records[name] = Record(current=Version(digest=prepared.digest, src=src))
            await self.catalog.open(records)
        names = [name for name, record in records.items() if self.catalog.records.get(name) == record]
        wanted = names[: self._settings.host_slots] + [
            name for name in names if at_start[name].prepared.files
        ]
        await asyncio.gather(*(self.catalog.preload(name, records[name].current) for name in wanted))

    async def resolve(self, choice: Choice) -> tuple[Version, Refetch]:
        name, store = choice.name, self._settings.adapter_store
        if not is_name(name):
            raise UnknownAdapter(name)
        if record := await self.catalog.find(name):
            return record.current, partial(self.catalog.refetch, name, record.current)
        version = await self._on_demand.version(name, partial(find_in_store, store, name)) if store else None
        if version is None and (location := self._location(choice)):
            # No name starts with a space, so this never meets an entry of the store.
            version = await self._on_demand.version(f" {name}", partial(find_at, location))
        if version is None:
            raise UnknownAdapter(name)
        return version, partial(self._on_demand.refetch, name, version)

    def _location(self, choice: Choice) -> str | None:
        if not choice.source:
            return None
        try:
            location = allowed_source(choice.name, self._settings.adapter_sources or ())
        except Forbidden:
            if choice.insisted:
                raise
            return None
        kind = "s3" if location.startswith("s3://") else "local" if location.startswith("/") else "hub"
        if choice.insisted and kind != choice.source:
            raise InvalidRequest(
                f"{shown(choice.name)} needs adapter_source {kind!r}, not {choice.source!r}."
            )
        return location
