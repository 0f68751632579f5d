"""From what a caller registers, a source, an upload or a recipe, to a version in the disk cache."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from datetime import UTC, datetime
from pathlib import Path

from lorahost.adapters.recipe import Recipe
from lorahost.adapters.records import UPLOAD, Version, readings
from lorahost.adapters.sources.discovery import allowed_source
from lorahost.errors import BadRequest, safe_repr
from lorahost.service.cache.loader import CacheLoader
from lorahost.service.cache.tiers import TieredCache
from lorahost.service.resolvers.resolver import Resolver
from lorahost.service.tenant_uploads import check_no_code
from lorahost.settings import Settings
from lorahost.tenants.tenant import Tenant

# A location, an archive that was uploaded, or other adapters to merge.
AdapterSource = str | Path | Recipe
# A version, and warnings about it.
NewVersion = tuple[Version, list[str]]


class VersionReader:
    """Reads the new version of a name. After the block it stays in the cache only if something claims it."""

    def __init__(
        self, settings: Settings, resolver: Resolver, loader: CacheLoader, tiers: TieredCache
    ) -> None:
        self._settings, self._resolver, self._loader, self._tiers = settings, resolver, loader, tiers

    def read(
        self, name: str, src: AdapterSource, tenant: Tenant | None, *, preload: bool, trusted: bool = False
    ) -> AbstractAsyncContextManager[NewVersion]:
        """A `trusted` source need not be within option.adapter_sources."""
        if isinstance(src, Recipe):
            return self._from_recipe(name, src, tenant, preload=preload)
        return self._from_files(name, src, tenant, preload=preload, trusted=trusted)

    def check_source(self, src: str) -> str:
        return allowed_source(src, self._settings.adapter_sources)

    @asynccontextmanager
    async def _from_files(
        self, name: str, src: str | Path, tenant: Tenant | None, *, preload: bool, trusted: bool
    ) -> AsyncIterator[NewVersion]:
        if src == UPLOAD:
            raise BadRequest(
                "This adapter was uploaded, so it has no source to read. Send its archive as the body."
            )
        location = self.check_source(src) if isinstance(src, str) and not trusted else str(src)
        label = src if isinstance(src, str) else "The upload"
        async with self._loader.from_source(location, label) as preparation:
            version = self._loader.version_of(preparation, src if isinstance(src, str) else UPLOAD)
            if tenant:
                check_no_code(preparation.prepared)
            # A tokenizer or a model.py shows its faults only as it is loaded.
            if preload or preparation.prepared.files:
                await self._resolver.preload(name, version)
            yield version, preparation.warnings

    @asynccontextmanager
    async def _from_recipe(
        self, name: str, recipe: Recipe, tenant: Tenant | None, *, preload: bool
    ) -> AsyncIterator[NewVersion]:
        if any(name in readings(part) for part in recipe.ids):
            raise BadRequest(f"{safe_repr(name)} cannot be a part of itself. Give the merge another name.")
        digest, refetch = await self._resolver.merge(recipe, None, tenant.owns if tenant else lambda _: True)
        with self._tiers.using(digest):
            await self._tiers.on_disk(digest, refetch)
            now = datetime.now(UTC).replace(microsecond=0)
            version = Version(digest=digest, src=recipe.src, time=now, base=self._loader.base)
            if preload:
                await self._resolver.preload(name, version)
            yield version, []
