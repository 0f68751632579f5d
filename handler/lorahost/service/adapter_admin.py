"""Register, update, roll back and unregister. A call that fails changes nothing."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from lorahost.adapters.records import UPLOAD, Record, Version, checked_name
from lorahost.adapters.sources.discovery import allowed_source, base_names
from lorahost.errors import AdapterRefused, BadRequest, Conflict, NoRoom, NotFound, safe_repr
from lorahost.service.cache.loader import CacheLoader
from lorahost.service.cache.tiers import TieredCache
from lorahost.service.resolvers.catalog import Catalog
from lorahost.service.tenant_uploads import check_no_code, check_share
from lorahost.settings import Settings
from lorahost.tenants.tenant import Tenant

# A location, or an archive that was uploaded.
AdapterSource = str | Path


class AdapterAdmin:
    """The calls that change registrations. Those that read or pin an adapter also return warnings.

    A `tenant` is the one who uploads. The caller has checked that the name is the tenant's.
    """

    def __init__(self, settings: Settings, catalog: Catalog, loader: CacheLoader, tiers: TieredCache) -> None:
        self._settings, self._catalog, self._loader, self._tiers = settings, catalog, loader, tiers

    async def register(
        self, name: str, src: AdapterSource, *, preload: bool, pin: bool, tenant: Tenant | None = None
    ) -> tuple[Record, list[str]]:
        def check(existing: Record | None, digest: str = "") -> None:
            if existing or name in base_names(self._settings):
                owner = "an adapter. Update it, or choose another name" if existing else "the base model"
                raise Conflict(f"{safe_repr(name)} is already the name of {owner}.")
            self._check_pin(name, digest, preload=preload, pin=pin)

        check(await self._catalog.latest(checked_name(name)))
        async with self._read(name, src, tenant, preload=preload) as (version, warnings):
            record = Record(current=version, preload=preload, pin=pin)

            def edit(existing: Record | None) -> Record:
                check(existing, version.digest)
                self._check_share(tenant, name, record)
                return record

            await self._catalog.change(name, edit)
        return record, warnings + self._pin_warnings(record)

    async def update(
        self,
        name: str,
        src: AdapterSource | None,
        *,
        preload: bool | None,
        pin: bool | None,
        tenant: Tenant | None = None,
    ) -> tuple[Record, list[str]]:
        flags = {key: value for key, value in (("preload", preload), ("pin", pin)) if value is not None}

        def edited(existing: Record | None, version: Version | None = None) -> Record:
            record = _existing(name, existing).model_copy(update=flags)
            if version:
                previous = record.previous if version.digest == record.current.digest else record.current
                record = record.model_copy(update={"current": version, "previous": previous})
                self._check_share(tenant, name, record)
            self._check_pin(name, record.current.digest, preload=record.preload, pin=record.pin)
            return record

        planned = edited(await self._catalog.latest(name))
        if src is None:
            if preload:
                await self._catalog.preload(name, planned.current)
            record = _existing(name, await self._catalog.change(name, edited))
            return record, self._pin_warnings(record)
        async with self._read(name, src, tenant, preload=planned.preload) as (version, warnings):
            record = _existing(name, await self._catalog.change(name, lambda old: edited(old, version)))
        return record, warnings + self._pin_warnings(record)

    async def rollback(self, name: str) -> Record:
        """Swaps the current and the previous version, so a second rollback undoes the first."""
        seen = _existing(name, await self._catalog.latest(name))
        if seen.previous is None:
            raise Conflict(f"{safe_repr(name)} has no earlier version to roll back to.")

        def edit(existing: Record | None) -> Record:
            record = _existing(name, existing)
            if record.versions != seen.versions:
                raise Conflict(f"{safe_repr(name)} changed during the rollback. Look at it, and try again.")
            return record.model_copy(update={"current": seen.previous, "previous": seen.current})

        with self._tiers.using(seen.previous.digest):
            await self._catalog.preload(name, seen.previous)
            return _existing(name, await self._catalog.change(name, edit))

    async def unregister(self, name: str) -> None:
        def edit(existing: Record | None) -> None:
            _existing(name, existing)

        await self._catalog.change(name, edit)

    async def describe(self, name: str) -> Record:
        return _existing(name, await self._catalog.find(name))

    def check_source(self, src: str) -> str:
        return allowed_source(src, self._settings.adapter_sources)

    @asynccontextmanager
    async def _read(
        self, name: str, src: AdapterSource, tenant: Tenant | None, *, preload: bool
    ) -> AsyncIterator[tuple[Version, list[str]]]:
        if src == UPLOAD:
            raise BadRequest(
                "This adapter was uploaded, so it has no source to read. Send its archive as the body."
            )
        location, label = (self.check_source(src), src) if isinstance(src, str) else (str(src), "The upload")
        async with self._loader.from_source(location, label) as preparation:
            version = Version(digest=preparation.prepared.digest, src=src if isinstance(src, str) else UPLOAD)
            if tenant:
                check_no_code(preparation.prepared)
            # A tokenizer or a model.py shows its faults only as it is loaded.
            if preload or preparation.prepared.files:
                await self._catalog.preload(name, version)
            yield version, preparation.warnings

    def _check_share(self, tenant: Tenant | None, name: str, record: Record) -> None:
        if tenant:
            check_share(tenant, name, record, self._catalog.records, self._tiers.disk.size_of, self._settings)

    def _pin_warnings(self, record: Record) -> list[str]:
        pinned, slots = self._tiers.pinned_with_vocabulary(), self._settings.max_vocabulary_adapters
        if record.current.digest not in pinned or len(pinned) < slots:
            return []
        return [
            "Other adapters with a whole embedding or head can still evict a pinned one, as one vocabulary "
            f"slot stays free for them. Set option.max_vocabulary_adapters={len(pinned) + 1}."
        ]

    def _check_pin(self, name: str, digest: str, *, preload: bool, pin: bool) -> None:
        if pin and not preload:
            raise AdapterRefused("A pinned adapter stays loaded, so pin=true needs preload=true.")
        records = self._catalog.records.items() if pin else ()
        pins = {other: record.current.digest for other, record in records if record.pin}
        before, after = (len(set(each.values())) for each in (pins, pins | {name: digest}))
        # A replica with more slots may have taken more pins. A change that adds none is not to blame.
        if pin and digest and after > before and after >= self._settings.max_loras:
            raise NoRoom(
                f"No slot is left to pin {safe_repr(name)}: one of "
                f"option.max_loras={self._settings.max_loras} stays free for other adapters. Unpin one, or "
                "raise that option."
            )


def _existing(name: str, record: Record | None) -> Record:
    if record is None:
        raise not_registered(name)
    return record


def not_registered(name: str) -> NotFound:
    return NotFound(f"No adapter is registered as {safe_repr(name)}. GET /adapters lists the names.")
