"""The one way from a name to the version that answers, whether it is registered, in the store or a source."""

import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Literal

from lorahost.adapters.base_change import check_same_source, judge_base
from lorahost.adapters.recipe import Recipe
from lorahost.adapters.records import UPLOAD, Record, Role, Version, is_name, split_version
from lorahost.adapters.sources.discovery import (
    allowed_source,
    find_at,
    find_in_store,
    names_in_store,
)
from lorahost.errors import (
    AdapterRefused,
    Forbidden,
    InvalidRequest,
    StorageError,
    StorageUnavailable,
    UnknownAdapter,
    own_storage,
    safe_repr,
)
from lorahost.service.background_tasks import SingleFlight
from lorahost.service.cache.loader import CacheLoader
from lorahost.service.cache.merges import Merges, PartVersion
from lorahost.service.cache.tiers import Refetch, TieredCache
from lorahost.service.resolvers.catalog import Catalog
from lorahost.service.resolvers.merge_resolver import MergeResolver
from lorahost.service.resolvers.on_demand import Loaded, OnDemandAdapters, Watched
from lorahost.settings import Settings
from lorahost.storage.locations import normalise

log = logging.getLogger(__name__)

MayUse = Callable[[str], bool]


@dataclass(frozen=True)
class AdapterRef:
    """An adapter as a request names it."""

    name: str
    # LoRAX's `adapter_source`: the name may be a location of that kind.
    source: str | None = None
    # Whether the caller gave that source, rather than it being LoRAX's default.
    source_is_explicit: bool = False
    # Whether it is named as SageMaker names an adapter component.
    as_component: bool = field(default=False, compare=False)
    # A merge without a name. `name` then only describes it, and `source` is that of its parts.
    recipe: Recipe | None = None
    # What the request names beside a merge, which can only be the base.
    beside: str = ""


@dataclass(frozen=True)
class Adapter:
    """What a name stands for. Only a store's or a source's adapter can lack a record, or have a failure."""

    name: str
    origin: Literal["registered", "store", "source"]
    record: Record | None
    loaded: Loaded | None = None
    # The version that the name asked for, as NAME@VERSION.
    asked: Version | None = None


@dataclass(frozen=True)
class Resolved:
    """The version that answers one request."""

    # Without any @VERSION.
    name: str
    digest: str
    refetch: Refetch
    role: Role
    is_in_rollout: bool
    # If the name is a merge's.
    named_recipe: Recipe | None = None


class Resolver:
    """Tries a name in the catalog, then in the store, then as a source."""

    def __init__(
        self,
        settings: Settings,
        catalog: Catalog,
        on_demand: OnDemandAdapters,
        tiers: TieredCache,
        loader: CacheLoader,
        merges: Merges,
    ) -> None:
        self._settings, self._catalog, self._on_demand = settings, catalog, on_demand
        self._tiers, self._base, self.merges = tiers, loader.base, MergeResolver(settings, merges)
        self._listing: SingleFlight[list[str]] = SingleFlight()
        self._store_names: tuple[float, list[str]] | None = None
        self._warn_once = lru_cache(10_000)(partial(log.warning, "Adapter %s, version %s: %s"))

    async def resolve(self, ref: AdapterRef, sticky_key: str, may_use: MayUse = lambda _: True) -> Resolved:
        if ref.recipe:
            digest, refetch = await self.merge(ref.recipe, sticky_key, may_use, ref)
            return Resolved(ref.name, digest, refetch, "current", is_in_rollout=False)
        return await self._resolved(*await self._choose(ref, sticky_key, may_use), sticky_key, may_use)

    async def merge(
        self, recipe: Recipe, sticky_key: str | None, may_use: MayUse, like: AdapterRef | None = None
    ) -> tuple[str, Refetch]:
        """What a recipe gives now. Without a key, the parts are at their current versions.

        The parts may be locations of the source that `like` has.
        """
        return await self.merges.resolve(recipe, may_use, partial(self._part, sticky_key, may_use, like))

    async def current(self, name: str) -> Resolved | None:
        adapter = await self._registered(name) or await self.in_store(name)
        record = adapter and adapter.record
        return (
            await self._resolved(adapter, record, record.version(record.current))
            if adapter and record
            else None
        )

    async def find(self, name: str, may_use: MayUse = lambda _: True) -> Adapter | None:
        """The registered or the store's adapter. A name that holds `@` wins over NAME@VERSION."""
        try:
            if adapter := await _first_reading(name, may_use, self._registered):
                return adapter
            await self._catalog.look_again()
            if adapter := await _first_reading(name, may_use, self._registered):
                return adapter
        except StorageUnavailable:
            # The registry cannot say. A name that was last answered from the store stays with the store.
            if may_use(name) and self.as_last_seen(name).record:
                return await self.in_store(name)
            raise

        async def unless_registered(own: str) -> Adapter | None:
            return None if await self._catalog.find(own) else await self.in_store(own)

        return await _first_reading(name, may_use, unless_registered)

    async def in_store(self, name: str) -> Adapter | None:
        if not (store := self._settings.adapter_store) or not is_name(name):
            return None
        with own_storage():
            loaded = await self._on_demand.load(Watched(name, name, partial(find_in_store, store, name)))
        return self._adapter("store", loaded)

    def as_last_seen(self, name: str) -> Adapter:
        """One of `store_names`, without loading it."""
        loaded = self._on_demand.peek(name)
        return (loaded and self._adapter("store", loaded)) or Adapter(name, "store", None)

    async def store_names(self) -> list[str]:
        """In order. One listing serves all the pages that are asked for within the refresh interval."""

        async def list_store(store: str) -> list[str]:
            try:
                names = await self._on_demand.look(partial(names_in_store, store))
            except StorageError as error:
                # The message may name any tenant's folder.
                log.error("%s", error)
                raise StorageUnavailable("The adapter store could not be listed. The log says why.") from None
            self._store_names = time.monotonic() + self._settings.adapter_refresh_interval, names
            return names

        if self._store_names and time.monotonic() < self._store_names[0]:
            return self._store_names[1]
        store = self._settings.adapter_store
        return await self._listing.join("", partial(list_store, store)) if store else []

    async def preload(self, name: str, version: Version, may_use: MayUse = lambda _: True) -> None:
        """Reads a version of a registered name into host memory, or raises why it cannot be served."""
        digest, refetch = await self._served(name, version, None, may_use)
        async with self._tiers.in_host(digest, refetch) as loaded:
            # So that routers hear of it before its first call.
            loaded.note_name(name)

    def canonical_name(self, ref: AdapterRef) -> str:
        """One name for all the spellings of an adapter's versions and location, found without a look-up."""
        name = (is_name(ref.name) and self._allowed_location(ref)) or ref.name
        versioned = split_version(name)
        is_whole_name = not versioned or self._catalog.knows(name) or self.as_last_seen(name).record
        return versioned[0] if versioned and not is_whole_name else name

    def served_digest(self, name: str, version: Version) -> str:
        """The digest that stands in for a version which was prepared or merged again, or else its own."""
        if recipe := version.recipe:
            return self.merges.last_digest(recipe) or version.digest
        again = self._on_demand.peek(_key_for_this_base(name, version))
        return again.version.digest if again and again.version else version.digest

    async def _choose(
        self, ref: AdapterRef, sticky_key: str | None, may_use: MayUse
    ) -> tuple[Adapter, Record, Version]:
        adapter = await self.find(ref.name, may_use)
        if adapter is None and is_name(ref.name) and (location := self._location(ref)):
            # No name holds a NUL, so this key is never that of a name in the store.
            watched = Watched(f"\0{location}", location, partial(find_at, location))
            adapter = self._adapter("source", await self._on_demand.load(watched))
        if adapter and adapter.loaded:
            adapter.loaded.version_or_raise()
        if adapter is None or (record := adapter.record) is None:
            raise UnknownAdapter(ref.name)
        if sticky_key is None:
            return adapter, record, adapter.asked or record.version(record.current)
        return adapter, record, adapter.asked or record.choose(adapter.name, sticky_key)

    async def _registered(self, name: str) -> Adapter | None:
        record = await self._catalog.find(name) if is_name(name) else None
        return Adapter(name, "registered", record) if record else None

    def _adapter(self, origin: Literal["store", "source"], loaded: Loaded) -> Adapter | None:
        if loaded.listing is None:
            return None
        record = Record.of(loaded.version) if loaded.version else None
        return Adapter(loaded.name, origin, record, loaded)

    async def _resolved(
        self,
        adapter: Adapter,
        record: Record,
        version: Version,
        sticky_key: str | None = None,
        may_use: MayUse = lambda _: True,
    ) -> Resolved:
        refetch: Refetch
        if adapter.loaded:
            digest, refetch = version.digest, partial(self._on_demand.refetch, adapter.name, version)
        else:
            digest, refetch = await self._served(adapter.name, version, sticky_key, may_use)
        role = record.role(version.digest)
        return Resolved(adapter.name, digest, refetch, role, bool(record.candidate), version.recipe)

    async def _served(
        self, name: str, version: Version, sticky_key: str | None = None, may_use: MayUse = lambda _: True
    ) -> tuple[str, Refetch]:
        """What answers for a registered version. A named merge follows its parts."""
        if (recipe := version.recipe) is None:
            return await self._for_this_base(name, version)
        find_part = partial(self._part, sticky_key, may_use, None)
        return await self.merges.resolve_named(name, recipe, may_use, find_part)

    async def _part(
        self, sticky_key: str | None, may_use: MayUse, like: AdapterRef | None, name: str
    ) -> PartVersion:
        ref = AdapterRef(name, like.source, like.source_is_explicit) if like else AdapterRef(name)
        adapter, record, version = await self._choose(ref, sticky_key, may_use)
        # So there are no cycles, and option.max_merge_parts bounds the work.
        if version.recipe:
            raise AdapterRefused(f"{safe_repr(name)} is a merge itself. Name its parts in its place.")
        resolved = await self._resolved(adapter, record, version)
        return PartVersion(resolved.digest, resolved.refetch, version.scaling)

    async def _for_this_base(self, name: str, version: Version) -> tuple[str, Refetch]:
        """A registered version as this replica serves it. The registry keeps it as it is, for the others."""
        change = judge_base(version, self._base)
        if change:
            self._warn_once(safe_repr(name), version.digest[:12], change.warning)
        if not (change and change.must_prepare_again):
            return version.digest, partial(self._catalog.refetch, name, version)
        again = None
        if version.src != UPLOAD:
            find, check = (
                partial(find_at, normalise(version.src), "its source"),
                partial(check_same_source, name, version),
            )
            loaded = await self._on_demand.load(Watched(_key_for_this_base(name, version), name, find, check))
            again = loaded.version_or_raise()
        if again is None:
            raise change.refusal(name, version)
        return again.digest, partial(self._on_demand.refetch, name, again)

    def _allowed_location(self, ref: AdapterRef) -> str | None:
        try:
            return allowed_source(ref.name, self._settings.adapter_sources or ()) if ref.source else None
        except Forbidden:
            return None

    def _location(self, ref: AdapterRef) -> str | None:
        """The name as a location, if the request may load an adapter from there."""
        if not ref.source_is_explicit:
            return self._allowed_location(ref)
        location = allowed_source(ref.name, self._settings.adapter_sources or ())
        kind = "s3" if location.startswith("s3://") else "local" if location.startswith("/") else "hub"
        if kind != ref.source:
            raise InvalidRequest(f"{safe_repr(ref.name)} needs adapter_source {kind!r}, not {ref.source!r}.")
        return location


async def _first_reading(
    name: str, may_use: MayUse, find: Callable[[str], Awaitable[Adapter | None]]
) -> Adapter | None:
    """Finds the name as it stands, or else as NAME@VERSION."""
    if may_use(name) and (adapter := await find(name)):
        return adapter
    own, prefix = split_version(name) or ("", "")
    adapter = await find(own) if own and may_use(own) else None
    version = adapter and adapter.record and adapter.record.find(prefix)
    return replace(adapter, asked=version) if adapter and version else None


def _key_for_this_base(name: str, version: Version) -> str:
    return f"\0{name}\0{version.digest}\0{version.source_hash}\0{version.src}"
