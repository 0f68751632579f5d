"""Adapters and their versions as the adapter routes show them."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from lorahost.adapters.base_change import judge_base
from lorahost.adapters.records import UPLOAD, Record, Version
from lorahost.api.call import Call
from lorahost.service.adapter_service import AdapterService
from lorahost.service.background_tasks import spawn_background
from lorahost.service.resolvers.merge_resolver import may_use_parts
from lorahost.service.resolvers.resolver import Adapter
from lorahost.service.service import Service
from lorahost.tenants.tenant import Tenant
from lorahost.text import Json

_NO_VERSION = {"version": None, "src": "", "time": None, "loaded": None}
# The engine answers between steps. During a longer one, an adapter in a slot is shown as in host memory.
_MAX_WAIT_SECONDS = 1.0


@dataclass(frozen=True)
class Describer:
    """Describes adapters to one caller."""

    adapters: AdapterService
    # The server's paths and buckets are not for a tenant to know, nor the names of others' adapters.
    tenant: Tenant | None
    in_slots: Collection[int]

    @classmethod
    async def create(cls, service: Service, call: Call) -> Self:
        in_slots: Collection[int] = ()
        with suppress(TimeoutError):
            counting = asyncio.shield(spawn_background(service.engine.count()))
            in_slots = (await asyncio.wait_for(counting, _MAX_WAIT_SECONDS)).in_slots
        return cls(service.adapters, call.tenant, in_slots)

    def adapter(self, adapter: Adapter) -> Json:
        record = adapter.record
        shown = record and (adapter.asked or record.version(record.current))
        candidate = (
            record
            and record.candidate
            and self._version(adapter.name, record, record.version(record.candidate))
        )
        own = self._version(adapter.name, record, shown) if record and shown else _NO_VERSION
        return {
            "name": adapter.name,
            "origin": adapter.origin,
            "preload": record.preload if record else False,
            "pin": adapter.name in self.adapters.catalog.pins,
            **own,
            "previous_version": record and record.previous,
            "candidate": candidate,
        } | self._failure(adapter)

    def versions(self, adapter: Adapter) -> Json:
        record = adapter.record
        versions = (
            [self._version(adapter.name, record, version) for version in record.versions] if record else []
        )
        return {"name": adapter.name, "versions": versions} | self._failure(adapter)

    def _version(self, name: str, record: Record, version: Version) -> Json:
        role, adapters = record.role(version.digest), self.adapters
        recipe, src = version.recipe, version.src
        # A merge is made from its parts as this base serves them.
        change = None if recipe else judge_base(version, adapters.loader.base)
        if self.tenant and src != UPLOAD and not (recipe and may_use_parts(recipe, self.tenant.owns)):
            recipe, src = None, ""
        described = {
            "version": version.digest,
            "role": role,
            "traffic": {"current": 100 - record.traffic, "candidate": record.traffic}.get(role, 0.0),
            "src": src,
            "time": version.time and version.time.isoformat(),
            "loaded": adapters.tiers.tier_of(adapters.resolver.served_digest(name, version), self.in_slots),
        }
        merged = {"merged_adapters": recipe.model_dump(mode="json")} if recipe else {}
        return described | merged | ({"base_warning": change.warning} if change else {})

    def _failure(self, adapter: Adapter) -> Json:
        failure = adapter.loaded and adapter.loaded.failure
        return {"source_error": str(failure)} if failure else {}
