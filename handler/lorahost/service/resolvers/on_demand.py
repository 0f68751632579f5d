"""Adapters that are loaded because a request named them: from the store, or from an allowed source."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from lorahost.adapters.records import Version
from lorahost.adapters.sources.discovery import AdapterListing
from lorahost.errors import AdapterRefused, StorageError, StorageUnavailable, safe_repr
from lorahost.service.admission.admission import STORE_LOOKUPS, Admission
from lorahost.service.background_tasks import SingleFlight
from lorahost.service.cache.disk import EvictionCost
from lorahost.service.cache.loader import CacheLoader
from lorahost.service.cache.tiers import Claim, TieredCache
from lorahost.service.metrics import Metrics

# Lists an adapter's files, or returns None if there are none. It blocks.
Find = Callable[[], AdapterListing | None]

# Starts the key of an adapter that a request names by its source. No adapter's name can hold a NUL, so
# such a key never equals a name in the store.
SOURCE_KEY_PREFIX = "\0"
_REMEMBERED_MISSES = 10_000
# How long a request waits to hear whether a loaded adapter has changed.
_MAX_WAIT_SECONDS = 1.0


@dataclass
class _Seen:
    """What the last look at a name found: a version, a refusal, or nothing."""

    checked_at: float
    found: AdapterListing | None = None
    version: Version | None = None
    refusal: str | None = None


class OnDemandAdapters:
    """A resolver of unregistered names, which loads each on first use and looks again after `interval`."""

    def __init__(
        self, interval: float, admission: Admission, tiers: TieredCache, loader: CacheLoader, metrics: Metrics
    ) -> None:
        self._interval, self._tiers, self._loader, self._metrics = interval, tiers, loader, metrics
        self._loaded: dict[str, _Seen] = {}
        self._failed: OrderedDict[str, _Seen] = OrderedDict()
        self._looking: SingleFlight[AdapterListing | None] = SingleFlight()
        self._loading: SingleFlight[None] = SingleFlight()
        # Their own threads, so that a stalled store holds up nothing else.
        self._threads, self._turns = ThreadPoolExecutor(STORE_LOOKUPS, "store"), admission.lookups

    async def version(self, name: str, find: Find) -> Version | None:
        seen = self._seen(name)
        usable = bool(seen and (not seen.version or self._tiers.has(seen.version.digest)))
        if not (seen and usable and time.monotonic() - seen.checked_at < self._interval):
            await self._revalidate(name, find, seen if usable else None)
            seen = self._seen(name)
        if seen and seen.refusal:
            raise AdapterRefused(seen.refusal)
        return seen.version if seen else None

    async def refetch(self, name: str, version: Version) -> None:
        await self._loader.again_from_source(version.src, _label(name), version.digest)

    def _seen(self, name: str) -> _Seen | None:
        return self._loaded.get(name) or self._failed.get(name)

    async def _revalidate(self, name: str, find: Find, seen: _Seen | None) -> None:
        async def look() -> AdapterListing | None:
            async with self._turns.hold():
                return await asyncio.get_running_loop().run_in_executor(self._threads, find)

        async def look_and_load() -> None:
            started = time.monotonic()
            found = await self._looking.join(name, look)
            if seen and found == seen.found:
                seen.checked_at = started
            else:
                await self._load(name, found, started)

        if not (seen and seen.version):
            await self._loading.join(name, look_and_load)
            return
        # Through an outage the version that is here goes on answering.
        looking, loading = self._looking.join(name, look), self._loading.join(name, look_and_load)
        try:
            await asyncio.wait_for(looking, _MAX_WAIT_SECONDS)
        except (TimeoutError, StorageError):
            seen.checked_at = time.monotonic()
            loading.cancel()
            return
        try:
            await loading
        except StorageUnavailable:
            seen.checked_at = time.monotonic()

    async def _load(self, name: str, found: AdapterListing | None, started: float) -> None:
        if found is None:
            self._remember(name, _Seen(started))
            return
        try:
            async with self._loader.from_source(found.src, _label(name)) as preparation:
                version = Version(digest=preparation.prepared.digest, src=found.src)
                self._remember(name, _Seen(started, found, version))
        except AdapterRefused as refusal:
            self._remember(name, _Seen(started, found, refusal=str(refusal)))

    def _remember(self, name: str, seen: _Seen) -> None:
        before = self._loaded.pop(name, None)
        self._failed.pop(name, None)
        if seen.version:
            self._loaded[name] = seen
            self._tiers.claim(Claim(seen.version.digest, EvictionCost.STORED))
        else:
            self._failed[name] = seen
            self._metrics.forget(name)
            if len(self._failed) > _REMEMBERED_MISSES:
                self._failed.popitem(last=False)
        if before and before.version:
            self._tiers.release(Claim(before.version.digest, EvictionCost.STORED))


def _label(name: str) -> str:
    return f"Adapter {safe_repr(name.removeprefix(SOURCE_KEY_PREFIX))}"
