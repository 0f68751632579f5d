"""Makes each merge once, in the preparer, and finds it again by its parts' digests and its weights."""

import asyncio
import sys
from collections import Counter, OrderedDict
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, ExitStack
from functools import partial
from typing import NamedTuple

from lorahost.adapters.merge_job import MergeJob, merge_key
from lorahost.adapters.prepared import PreparedAdapter
from lorahost.adapters.recipe import Recipe
from lorahost.adapters.scaling import Scaling
from lorahost.errors import AdapterRefused, StorageUnavailable, safe_repr
from lorahost.fair_semaphore import FairSemaphore
from lorahost.service.admission.admission import PREPARATIONS
from lorahost.service.admission.host_gate import HostGate
from lorahost.service.background_tasks import SingleFlight
from lorahost.service.cache.loader import CacheLoader
from lorahost.service.cache.merge_claims import MergeClaims
from lorahost.service.cache.tiers import Refetch, TieredCache
from lorahost.service.counting import counted
from lorahost.settings import Settings

_REMEMBERED = 16_384


class PartVersion(NamedTuple):
    """The version that one of a recipe's names stands for."""

    digest: str
    refetch: Refetch
    scaling: Scaling


class _Refusal(NamedTuple):
    """Why a merge cannot be made. It names no adapter, as tenants with equal adapters share it."""

    reason: str


class Merges:
    """The merges that this replica has made, and the limits that keep one tenant's out of others' way."""

    def __init__(self, settings: Settings, max_rank: int, tiers: TieredCache, loader: CacheLoader) -> None:
        self._max_rank, self._tiers, self._loader = max_rank, tiers, loader
        at_once = max(1, min(settings.max_loras, settings.host_slots // 2))
        self._claims = MergeClaims(tiers, settings.merge_cache_bytes, at_once)
        self._in_use = HostGate(sys.maxsize, at_once)
        # One of the preparer's places is always left for adapters.
        self._places = FairSemaphore(PREPARATIONS - 1)
        # By key: a digest or a refusal, the least recently used first; the work; and who waits for it.
        self._outcomes: OrderedDict[str, str | _Refusal] = OrderedDict()
        self._making: SingleFlight[str | _Refusal | None] = SingleFlight()
        self._waiting: Counter[str] = Counter()

    def turn(self, recipe: Recipe) -> AbstractAsyncContextManager[None]:
        """Holds one of the tenant's places for merges in use, as those cannot be evicted from the disk."""
        return self._in_use.hold(recipe.src)

    async def get(self, recipe: Recipe, parts: Sequence[PartVersion]) -> tuple[str, Refetch]:
        if recipe.is_one_adapter:
            return parts[0].digest, parts[0].refetch
        key = merge_key(recipe, [part.digest for part in parts], [part.scaling for part in parts])
        make = partial(self._made, key, recipe, parts)
        if (known := self._outcomes.get(key)) is None:
            digest = await make()
        else:
            self._outcomes.move_to_end(key)
            digest = _digest_or_raise(known, recipe)
            if self._tiers.has(digest):
                self._claims.keep(digest)

        async def refetch() -> None:
            if await make() != digest:
                raise StorageUnavailable(
                    "A merge came out differently the second time. Replace the instance."
                )

        return digest, refetch

    async def _made(self, key: str, recipe: Recipe, parts: Sequence[PartVersion]) -> str:
        outcome = None
        with counted(self._waiting, key):
            while outcome is None:
                outcome = await self._making.join(key, partial(self._make, key, recipe, parts))
        return _digest_or_raise(outcome, recipe)

    async def _make(self, key: str, recipe: Recipe, parts: Sequence[PartVersion]) -> str | _Refusal | None:
        """Returns None, with no work done, if every caller has left by the time that its turn comes."""
        outcome: str | _Refusal
        async with self._places.hold():
            if key not in self._waiting:
                return None
            with ExitStack() as holds:
                files = tuple([await self._intact_file(part, holds) for part in parts])
                job = MergeJob(recipe, files, tuple(part.scaling for part in parts), self._max_rank)
                try:
                    async with self._loader.from_source(job, "The merge") as preparation:
                        self._claims.keep(outcome := preparation.prepared.digest)
                except AdapterRefused as refusal:
                    if refusal.is_transient:
                        raise StorageUnavailable(
                            "The merge was not made: memory ran out, or option.model_loading_timeout passed."
                        ) from None
                    outcome = _Refusal(str(refusal))
        self._outcomes[key] = outcome
        if len(self._outcomes) > _REMEMBERED:
            self._outcomes.popitem(last=False)
        return outcome

    async def _intact_file(self, part: PartVersion, holds: ExitStack) -> PreparedAdapter:
        """Damage to a part would give a merge with a digest of its own, which no later check could fault."""
        holds.enter_context(self._tiers.using(part.digest))
        for _ in range(2):
            prepared = await self._tiers.on_disk(part.digest, part.refetch)
            if await asyncio.to_thread(prepared.is_intact):
                return prepared
            self._tiers.disk.remove(part.digest)
        raise StorageUnavailable(
            "The server's disk keeps damaging a part of the merge. Replace the instance."
        )


def _digest_or_raise(outcome: str | _Refusal, recipe: Recipe) -> str:
    if isinstance(outcome, _Refusal):
        names = ", ".join(f"{safe_repr(name, 60)} (part {n})" for n, name in enumerate(recipe.ids, 1))
        raise AdapterRefused(f"Cannot merge {names}. {outcome.reason}")
    return outcome
