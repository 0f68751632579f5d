"""Register, update, promote, roll back and unregister. A call that fails changes nothing."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakValueDictionary

from lorahost.adapters.records import Record, Version, checked_name, split_version
from lorahost.adapters.sources.discovery import base_names
from lorahost.errors import (
    AdapterRefused,
    Conflict,
    NotFound,
    StorageUnavailable,
    safe_repr,
)
from lorahost.service.cache.loader import CacheLoader
from lorahost.service.cache.tiers import TieredCache
from lorahost.service.pin_limits import check_slot_left, pin_warnings
from lorahost.service.resolvers.catalog import Catalog, Edited, LocalCatalog, Pins
from lorahost.service.resolvers.pins import PinKeeper
from lorahost.service.resolvers.resolver import Resolver
from lorahost.service.tenant_uploads import check_disk_share, check_name_count
from lorahost.service.version_reader import AdapterSource, VersionReader
from lorahost.settings import Settings
from lorahost.tenants.tenant import Tenant


class Outcome(NamedTuple):
    """What a change did: the version that it was about, and what its caller should be told."""

    digest: str | None
    warnings: list[str]


class AdapterAdmin:
    """The calls that change registrations.

    A `tenant` is the one who uploads. The caller has checked that the name is the tenant's.
    """

    def __init__(
        self,
        settings: Settings,
        catalog: Catalog,
        local: LocalCatalog,
        resolver: Resolver,
        pins: PinKeeper,
        loader: CacheLoader,
        tiers: TieredCache,
    ) -> None:
        self._settings, self._catalog, self._local, self._resolver = settings, catalog, local, resolver
        self._pins, self._tiers, self._reader = pins, tiers, VersionReader(settings, resolver, loader, tiers)
        # By name, so that loads and unloads take effect in the order in which they came.
        self._local_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def register(
        self,
        name: str,
        src: AdapterSource,
        *,
        preload: bool,
        pin: bool,
        tenant: Tenant | None = None,
        local: bool = False,
    ) -> Outcome:
        """With `local` the name is this replica's alone, and the caller vouches for the source."""

        def check_free(existing: Record | None) -> None:
            if existing:
                raise name_taken(name)
            self._check_not_base(name)

        check_free(await (self._local if local else self._catalog).latest(checked_name(name)))
        _check_flags(preload=preload, pin=pin)
        async with self._reader.read(name, src, tenant, preload=preload, trusted=local) as (
            version,
            warnings,
        ):
            if tenant:
                await check_name_count(tenant, self._catalog)

            def edit(existing: Record | None) -> Record:
                check_free(existing)
                return Record.of(version, preload=preload, pin=pin)

            record = await self._change(name, edit, version, tenant, local=local)
        return Outcome(version.digest, warnings + self._pin_warnings(record))

    async def load_local(self, name: str, src: str, *, in_place: bool) -> Outcome:
        """Gives the name these weights on this replica alone. `in_place` allows a name that is in use."""
        self._check_not_base(checked_name(name))

        def check_free(existing: Record | None) -> None:
            if existing and not in_place:
                raise Conflict(
                    f"The adapter {safe_repr(name)} has already been loaded. `load_inplace` replaces it."
                )

        async with self._local_locks.setdefault(name, asyncio.Lock()):
            # A replica's own adapters need no registry, so they go on working through its outages.
            with suppress(StorageUnavailable):
                check_free(await self._catalog.find(name))
            async with self._reader.read(name, src, None, preload=True) as (version, warnings):

                def edit(existing: Record | None) -> Record:
                    check_free(existing)
                    return _updated(name, existing, version, None)[0] if existing else Record.of(version)

                await self._change(name, edit, version, local=True)
        return Outcome(version.digest, warnings)

    async def unload_local(self, name: str) -> None:
        """Takes the name from this replica. The registry's adapter of that name, if any, is served again."""
        async with self._local_locks.setdefault(name, asyncio.Lock()):
            if self._local.knows(name):
                return await self.unregister(name)
        shared = " It is shared through the registry: DELETE /adapters/NAME removes it from all replicas."
        raise NotFound(
            f"The adapter {safe_repr(name)} cannot be found among this replica's own."
            + (shared if self._catalog.knows(name) else "")
        )

    async def update(
        self,
        name: str,
        src: AdapterSource | None,
        *,
        preload: bool | None,
        pin: bool | None,
        traffic: float | None = None,
        tenant: Tenant | None = None,
        trusted: bool = False,
    ) -> Outcome:
        """With `traffic`, new weights become the candidate. Without them it sets the candidate's share.

        A `trusted` source need not be within option.adapter_sources.
        """
        seen = await self._catalog.latest(name)
        if seen is None and src is None and traffic is None and pin is not None:
            return await self._pin_in_store(name, pin=pin)
        flags = {key: value for key, value in (("preload", preload), ("pin", pin)) if value is not None}
        planned = _existing(name, seen).model_copy(update=flags)
        _check_flags(preload=planned.preload, pin=planned.pin)
        notes: list[str] = []

        def edit(existing: Record | None, version: Version | None = None) -> Record:
            before = _existing(name, existing).model_copy(update=flags)
            _check_flags(preload=before.preload, pin=before.pin)
            record, notes[:] = _updated(name, before, version, traffic)
            return record

        if src is None:
            if preload:
                await self._preload(name, planned.version(planned.current), tenant)
            # No request is sent to a candidate that this server cannot serve.
            if traffic and planned.candidate and traffic > planned.traffic:
                await self._preload(name, planned.version(planned.candidate), tenant)
            record = await self._change(name, edit)
            about = record.current if traffic is None else record.candidate
            return Outcome(about, self._pin_warnings(record))
        async with self._reader.read(name, src, tenant, preload=planned.preload, trusted=trusted) as (
            version,
            warnings,
        ):
            record = await self._change(name, lambda old: edit(old, version), version, tenant)
        return Outcome(version.digest, warnings + notes + self._pin_warnings(record))

    async def promote(self, name: str, tenant: Tenant | None = None) -> Outcome:
        seen = _existing(name, await self._catalog.latest(name))
        if seen.candidate is None:
            raise _no_candidate(name)
        return await self._switch(name, seen, seen.candidate, "promotion", tenant)

    async def rollback(self, name: str, version: str | None = None, tenant: Tenant | None = None) -> Outcome:
        """Goes to `version`; else drops the candidate; else swaps the current and the previous version."""
        seen = _existing(name, await self._catalog.latest(name))
        if version is None:
            target = seen.current if seen.candidate else seen.previous
        elif found := seen.find(version.removeprefix(f"{name}@")):
            target = found.digest
        else:
            raise NotFound(
                f"{safe_repr(name)} has no version {safe_repr(version)}. Give 8 or more characters of a "
                "digest from GET /adapters/NAME/versions."
            )
        if target is None:
            raise Conflict(f"{safe_repr(name)} has no earlier version to roll back to.")
        return await self._switch(name, seen, target, "rollback", tenant)

    async def unregister(self, name: str) -> None:
        def edit(existing: Record | None, _pins: Pins) -> None:
            _existing(name, existing)

        await self._catalog.change(name, edit)
        await self._pins.follow_change(name)

    def is_unshared(self, name: str) -> bool:
        """Whether the name is this replica's own, although there is a registry."""
        return self._catalog is not self._local and self._local.knows(name)

    def check_source(self, src: str) -> str:
        return self._reader.check_source(src)

    async def _switch(
        self, name: str, seen: Record, digest: str, action: str, tenant: Tenant | None = None
    ) -> Outcome:
        def edit(existing: Record | None) -> Record:
            record = _existing(name, existing)
            if (
                record.in_use != seen.in_use
                or record.candidate != seen.candidate
                or digest not in record.digests
            ):
                raise Conflict(f"{safe_repr(name)} changed during the {action}. Look at it, and try again.")
            return record.switched_to(digest)

        with self._tiers.using(digest):
            # Dropping a candidate must work, whatever state the current version is in.
            if digest != seen.current:
                await self._preload(name, seen.version(digest), tenant)
            await self._change(name, edit, tenant=tenant)
        return Outcome(digest, [])

    async def _preload(self, name: str, version: Version, tenant: Tenant | None) -> None:
        """With the caller's rights, as a merge that fails names its parts."""
        await self._resolver.preload(name, version, tenant.owns if tenant else lambda _: True)

    async def _change(
        self,
        name: str,
        edit: Callable[[Record | None], Record],
        fresh: Version | None = None,
        tenant: Tenant | None = None,
        *,
        local: bool = False,
    ) -> Record:
        catalog = self._local if local else self._catalog

        def checked(existing: Record | None, pins: Pins) -> Record:
            record = edit(existing)
            if fresh:
                record = record.trimmed(self._settings.max_adapter_versions)
            if tenant and (catalog is self._local or self._local.knows(name)):
                records, size_of = self._local.records, self._tiers.disk.size_of
                check_disk_share(tenant, name, record, records, size_of, self._settings.adapter_cache_size)
            if record.pin:
                check_slot_left(self._settings, name, record.current, self._catalog.pins if local else pins)
            return record

        record = await catalog.change(name, checked, fresh=fresh)
        await self._pins.follow_change(name)
        assert isinstance(record, Record), "`checked` returns nothing else"
        return record

    async def _pin_in_store(self, name: str, *, pin: bool) -> Outcome:
        # A pin can be taken off an adapter that has broken or gone since.
        adapter = await self._resolver.in_store(name) if pin or name not in self._catalog.pins else None
        if adapter is None and (pin or name not in self._catalog.pins):
            raise not_registered(name)
        version = adapter.loaded.version_or_raise() if pin and adapter and adapter.loaded else None

        def edit(existing: Record | None, pins: Pins) -> Edited:
            if existing:
                raise Conflict(f"{safe_repr(name)} was registered meanwhile. Look at it, and try again.")
            if pin:
                check_slot_left(self._settings, name, None, pins)
            return "pinned" if pin else None

        await self._catalog.change(name, edit)
        await self._pins.follow_change(name)
        return (
            Outcome(version.digest, self._pin_warnings(Record.of(version))) if version else Outcome(None, [])
        )

    def _check_not_base(self, name: str) -> None:
        if name in base_names(self._settings):
            raise Conflict(f"{safe_repr(name)} is already the name of the base model.")

    def _pin_warnings(self, record: Record) -> list[str]:
        return pin_warnings(self._settings, self._tiers, record.current)


def _updated(
    name: str, record: Record, version: Version | None, traffic: float | None
) -> tuple[Record, list[str]]:
    """The record after an update, and warnings."""
    if version is None:
        if traffic is not None and not record.candidate:
            raise _no_candidate(name)
        return record if traffic is None else record.with_candidate(record.candidate, traffic), []
    added = record.adding(version)
    # A name has one version for each digest, but two recipes that once gave it need not go on doing so.
    replaces = version.digest in record.digests and record.version(version.digest).recipe != version.recipe
    if traffic is not None and version.digest == record.current:
        if replaces:
            raise Conflict(
                f"This gives the digest of the current version of {safe_repr(name)}, whose recipe differs, "
                "so the two cannot share the traffic. Update it without `traffic`."
            )
        return added, ["These weights are the current version already, so no rollout has begun."]
    dropped = [digest for digest in [record.candidate] if digest and digest != version.digest]
    warnings = [f"The rollout of candidate {digest[:12]} has ended." for digest in dropped]
    if replaces:
        warnings.append(
            f"Version {version.digest[:12]} had this digest and another recipe. It is replaced, so no "
            "rollback reaches it."
        )
    if traffic is None:
        return added.switched_to(version.digest), warnings
    return added.with_candidate(version.digest, traffic), warnings


def _check_flags(*, preload: bool, pin: bool) -> None:
    if pin and not preload:
        raise AdapterRefused("A pinned adapter stays loaded, so pin=true needs preload=true.")


def _existing(name: str, record: Record | None) -> Record:
    if record is None:
        raise not_registered(name)
    return record


def _no_candidate(name: str) -> Conflict:
    return Conflict(f"{safe_repr(name)} has no candidate. Update it with a source and `traffic` first.")


def name_taken(name: str) -> Conflict:
    return Conflict(
        f"{safe_repr(name)} is already the name of an adapter. Update it, or choose another name."
    )


def not_registered(name: str) -> NotFound:
    hint = (
        "Changes take a name without @VERSION." if split_version(name) else "GET /adapters lists the names."
    )
    return NotFound(f"No adapter is registered as {safe_repr(name)}. {hint}")
