"""Brings an adapter into the disk cache, from its source or from the registry, if this server can run it."""

import asyncio
import copy
import logging
import shutil
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from pathlib import Path

from lorahost.adapters.limits import AdapterLimits
from lorahost.adapters.merge_job import MergeJob
from lorahost.adapters.prepared import Preparation, PreparedAdapter
from lorahost.adapters.records import Version
from lorahost.adapters.sources.discovery import AdapterListing, find_at
from lorahost.checkpoint.base_identity import BaseIdentity
from lorahost.errors import (
    AdapterRefused,
    LorahostError,
    StorageError,
    StorageUnavailable,
    about_adapter,
    own_storage,
)
from lorahost.service.admission.admission import Admission
from lorahost.service.cache.tiers import TieredCache
from lorahost.service.metrics import Metrics
from lorahost.storage.interfaces import disk_errors
from lorahost.storage.locations import normalise

log = logging.getLogger(__name__)

# Prepares an adapter in another process, given its source or parts, its label and a scratch folder.
Prepare = Callable[[str | MergeJob, str, Path], Awaitable[Preparation]]
_REMEMBERED_FAILURES = 10_000


class CacheLoader:
    """The one way into the disk cache, from an adapter's source or from the registry."""

    def __init__(
        self,
        prepare: Prepare,
        limits: AdapterLimits,
        base: BaseIdentity,
        admission: Admission,
        tiers: TieredCache,
        work: Path,
        metrics: Metrics,
    ) -> None:
        self._prepare, self._limits, self.base, self._tiers = prepare, limits, base, tiers
        self._admission, self._work, self._metrics = admission, work, metrics
        # By source and digest. The files are listed only from the second attempt on, as most succeed.
        self._failed_again: dict[tuple[str, str], tuple[AdapterListing | None, LorahostError]] = {}

    @asynccontextmanager
    async def scratch(self) -> AsyncIterator[Path]:
        with disk_errors("The scratch folder"):
            folder = Path(tempfile.mkdtemp(prefix="scratch-", dir=self._work))
        try:
            yield folder
        finally:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)

    @asynccontextmanager
    async def from_source(self, src: str | MergeJob, label: str) -> AsyncIterator[Preparation]:
        """Prepares an adapter into the disk cache. After the block it stays only if a name claims it."""
        async with self.scratch() as folder:
            with self._metrics.load_seconds.labels("disk").time():
                async with self._admission.preparations.hold():
                    preparation = await self._prepare(src, label, folder)
            for warning in preparation.warnings:
                log.warning("%s: %s", label, warning)
            with self._tiers.using(preparation.prepared.digest):
                await self.admit(preparation.prepared, label)
                yield preparation

    def version_of(self, preparation: Preparation, src: str) -> Version:
        return Version(
            digest=preparation.prepared.digest,
            src=src,
            time=datetime.now(UTC).replace(microsecond=0),
            base=self.base,
            depends_on=preparation.depends_on,
            source_hash=preparation.source_hash,
            scaling=preparation.scaling,
        )

    async def again_from_source(self, src: str, label: str, digest: str) -> None:
        """Prepares an evicted version again. Files that failed to give it are read again once they change."""
        earlier = self._failed_again.pop((src, digest), None)
        with own_storage():
            listing = await asyncio.to_thread(find_at, normalise(src), "its source") if earlier else None
        try:
            if earlier and listing and listing == earlier[0]:
                raise copy.copy(earlier[1])
            await self._prepare_again(src, label, digest)
        except (AdapterRefused, StorageError) as error:
            if error.is_transient:
                raise StorageUnavailable(str(error)) from None
            self._failed_again[src, digest] = listing, copy.copy(error)
            if len(self._failed_again) > _REMEMBERED_FAILURES:
                del self._failed_again[next(iter(self._failed_again))]
            raise

    async def _prepare_again(self, src: str, label: str, digest: str) -> None:
        lost = f"{label} is no longer in this server's cache, and"
        try:
            async with self.from_source(src, label) as preparation:
                unchanged = preparation.prepared.digest == digest
        except AdapterRefused as refusal:
            if refusal.is_transient:
                raise
            raise AdapterRefused(f"{lost} its source is refused now. {refusal}") from None
        if not unchanged:
            raise StorageError(f"{lost} its source has changed since it was read. Update the adapter.")

    async def from_copy(self, download: Callable[[Path], PreparedAdapter | None], label: str) -> bool:
        """Downloads a prepared adapter into the disk cache, if there is one. Call it inside `using` it."""
        async with self.scratch() as folder:
            with self._metrics.load_seconds.labels("disk").time():
                async with self._admission.downloads.hold():
                    prepared = await asyncio.to_thread(download, folder / "prepared.safetensors")
            if prepared:
                await self.admit(prepared, label)
        return prepared is not None

    async def admit(self, prepared: PreparedAdapter, label: str) -> None:
        """Judges a prepared adapter against the server's limits, and moves it into the disk cache."""
        with about_adapter(label):
            await asyncio.to_thread(self._limits.check, prepared)
        self._tiers.add(prepared)
