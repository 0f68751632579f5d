"""Adapters that are loaded because a request named them: from the store, or from a source."""

import asyncio
import copy
import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from lorahost.adapters.prepared import Preparation
from lorahost.adapters.records import Version
from lorahost.adapters.sources.discovery import AdapterListing
from lorahost.errors import (
    AdapterRefused,
    ChildFailed,
    EngineError,
    LorahostError,
    StorageError,
    StorageUnavailable,
    safe_repr,
)
from lorahost.service.admission.admission import STORE_LOOKUPS, Admission
from lorahost.service.background_tasks import SingleFlight
from lorahost.service.cache.disk import EvictionCost
from lorahost.service.cache.loader import CacheLoader
from lorahost.service.cache.tiers import Claim, TieredCache
from lorahost.service.metrics import Metrics
from lorahost.service.resolvers.name_cache import NameCache

log = logging.getLogger(__name__)
T = TypeVar("T")

# How long a request waits to hear whether a loaded adapter has changed.
_MAX_WAIT_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 60.0


@dataclass(frozen=True)
class Watched:
    """A place that may hold an adapter."""

    # Equal for every way of naming that place.
    key: str
    # What messages and metrics call the adapter.
    name: str
    # Lists its files, or returns None if there are none. It blocks.
    find: Callable[[], AdapterListing | None]
    # May refuse what was prepared from them.
    check: Callable[[Preparation], None] = lambda _preparation: None


@dataclass
class Loaded:
    """What is known of such a place. With both a version and a failure, the version is the last good one."""

    name: str
    checked_at: float
    listing: AdapterListing | None = None
    version: Version | None = None
    # Why the listed files could not be loaded.
    failure: LorahostError | None = None
    # For a failure that may pass: how often it has happened, and when to try again.
    attempts: int = 0
    retry_at: float = math.inf

    def version_or_raise(self) -> Version | None:
        if self.failure and not self.version:
            raise copy.copy(self.failure)
        return self.version


class OnDemandAdapters:
    """Loads each adapter on first use, and looks at its files again after `interval`."""

    def __init__(
        self, interval: float, admission: Admission, tiers: TieredCache, loader: CacheLoader, metrics: Metrics
    ) -> None:
        self._interval, self._tiers, self._loader = interval, tiers, loader
        self._loaded: NameCache[Loaded] = NameCache(tiers, lambda loaded: metrics.forget(loaded.name))
        self._looking: SingleFlight[AdapterListing | None] = SingleFlight()
        self._loading: SingleFlight[Loaded] = SingleFlight()
        # Their own threads, so that a stalled store holds up nothing else.
        self._threads, self._turns = ThreadPoolExecutor(STORE_LOOKUPS, "store"), admission.lookups

    async def load(self, watched: Watched) -> Loaded:
        known, now = self._loaded.get(watched.key), time.monotonic()
        if known and known.version and not self._tiers.has(known.version.digest):
            # Evicted. Its files can give it again, unless they have broken since.
            known = self._remember(watched, replace(known, version=None)) if known.failure else None
        if known and now - known.checked_at < self._interval and (known.version or now < known.retry_at):
            return known
        found = await self._revalidate(watched, known)
        # Another load may have ended meanwhile, and freed the version that was found.
        return self._loaded.get(watched.key) or found

    def peek(self, key: str) -> Loaded | None:
        return self._loaded.peek(key)

    def failures(self) -> Counter[bool]:
        """The number of adapters whose files failed to load, by whether a last good version answers."""
        return Counter(bool(loaded.version) for loaded in self._loaded.entries() if loaded.failure)

    async def refetch(self, name: str, version: Version) -> None:
        await self._loader.again_from_source(version.src, f"Adapter {safe_repr(name)}", version.digest)

    async def look(self, listing: Callable[[], T]) -> T:
        """Runs a listing in a thread, in its tenant's turn."""
        async with self._turns.hold():
            try:
                return await asyncio.get_running_loop().run_in_executor(self._threads, listing)
            except StorageError as error:
                raise _blamed(error) from None

    async def _revalidate(self, watched: Watched, known: Loaded | None) -> Loaded:
        look = partial(self.look, watched.find)

        async def look_and_load() -> Loaded:
            started = time.monotonic()
            listing = await self._looking.join(watched.key, look)
            if known and listing == known.listing:
                known.checked_at = started
                if started < known.retry_at:
                    return known
            return self._remember(watched, await self._load(watched, listing, known, started))

        if not (known and known.version):
            return await self._loading.join(watched.key, look_and_load)
        # Through an outage, and while a failure is tried again, the version that is here goes on answering.
        looking = self._looking.join(watched.key, look)
        loading = self._loading.join(watched.key, look_and_load)
        try:
            if await asyncio.wait_for(looking, _MAX_WAIT_SECONDS) != known.listing:
                return await loading
        except (TimeoutError, StorageError) as error:
            log.warning("Serving %s as it was last seen. %s", safe_repr(watched.name), error)
        known.checked_at = time.monotonic()
        loading.cancel()
        return known

    async def _load(
        self, watched: Watched, listing: AdapterListing | None, known: Loaded | None, started: float
    ) -> Loaded:
        loaded, label = Loaded(watched.name, started, listing), f"Adapter {safe_repr(watched.name)}"
        if listing is None:
            return loaded
        try:
            async with self._loader.from_source(listing.src, label) as preparation:
                watched.check(preparation)
                version = self._loader.version_of(preparation, listing.src)
                # A tokenizer or a model.py shows its faults only as it is loaded.
                if preparation.prepared.files:
                    await self._tiers.preload(version.digest, partial(self.refetch, watched.name, version))
                return self._remember(watched, replace(loaded, version=version))
        except ChildFailed:
            log.exception("Preparing %s failed", label)
            failure: LorahostError = EngineError(f"lorahost failed to read {label}. Its log has the cause.")
        except LorahostError as error:
            failure = _blamed(error)
        loaded = replace(loaded, version=known.version if known else None, failure=failure)
        if failure.is_transient or not isinstance(failure, AdapterRefused | StorageError):
            # At once the first time, then ever later: an adapter may be what runs the machine out of memory.
            loaded.attempts = known.attempts + 1 if known and known.listing == listing else 1
            pause = min(self._interval, 1) * (2 ** min(loaded.attempts - 1, 30) - 1)
            loaded.retry_at = time.monotonic() + min(pause, _LONGEST_RETRY_SECONDS)
        outcome = f"keeps version {loaded.version.digest[:12]}" if loaded.version else "is not served"
        log.warning("%s %s, as its files failed to load. %s", label, outcome, failure)
        return loaded

    def _remember(self, watched: Watched, loaded: Loaded) -> Loaded:
        # A last good version cannot be fetched again, so it is evicted after all that can.
        cost = EvictionCost.REFETCHABLE if loaded.failure else EvictionCost.STORED
        claims = [Claim(loaded.version.digest, cost)] if loaded.version else None
        self._loaded.put(watched.key, loaded, claims)
        return loaded


def _blamed(error: LorahostError) -> LorahostError:
    """The error as the caller gets it: one that the files did not cause is the server's."""
    return StorageUnavailable(str(error)) if error.is_transient else copy.copy(error)
