"""From a recipe to the merge that it gives now: the caller's rights, the parts' versions, and the cache."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable

from lorahost.adapters.recipe import Recipe
from lorahost.adapters.records import readings
from lorahost.adapters.sources.discovery import base_names
from lorahost.errors import AdapterRefused, Forbidden, InvalidRequest, UnknownAdapter, safe_repr
from lorahost.service.cache.merges import Merges, PartVersion
from lorahost.service.cache.tiers import Refetch
from lorahost.service.resolvers.name_cache import MOST_ADAPTERS
from lorahost.settings import Settings

# Gives the version that one of a recipe's names stands for, for one caller.
FindPart = Callable[[str], Awaitable[PartVersion]]


class MergeResolver:
    """Looks the parts up for every call, which is how a merge follows their updates and rollouts."""

    def __init__(self, settings: Settings, merges: Merges) -> None:
        self._most_parts, self._base_names = settings.max_merge_parts, base_names(settings)
        self._merges = merges
        # What the recipe of each named merge last gave, the earliest first.
        self._last_digests: OrderedDict[Recipe, str] = OrderedDict()

    def check(self, recipe: Recipe, may_use: Callable[[str], bool]) -> None:
        """Looks nothing up, so that neither the answer nor its time says whether another's adapter exists."""
        if len(recipe.ids) > self._most_parts:
            raise InvalidRequest(f"A merge may have option.max_merge_parts={self._most_parts} parts at most.")
        for name in recipe.ids:
            if name in self._base_names:
                raise InvalidRequest(f"{safe_repr(name)} is the base, which is under every merge. Remove it.")
            if not any(map(may_use, readings(name))):
                raise UnknownAdapter(name)

    async def resolve(
        self, recipe: Recipe, may_use: Callable[[str], bool], find_part: FindPart
    ) -> tuple[str, Refetch]:
        self.check(recipe, may_use)
        return await self._merges.get(recipe, [await find_part(name) for name in recipe.ids])

    async def resolve_named(
        self, name: str, recipe: Recipe, may_use: Callable[[str], bool], find_part: FindPart
    ) -> tuple[str, Refetch]:
        if not may_use_parts(recipe, may_use):
            raise Forbidden(f"{safe_repr(name)} is a merge of adapters that this key may not call.")
        try:
            digest, refetch = await self.resolve(recipe, may_use, find_part)
        except UnknownAdapter as missing:
            raise AdapterRefused(
                f"{safe_repr(name)} is a merge, and a part is gone. Bring that back, or update the merge. "
                f"{missing}"
            ) from None
        self._last_digests[recipe] = digest
        self._last_digests.move_to_end(recipe)
        if len(self._last_digests) > MOST_ADAPTERS:
            self._last_digests.popitem(last=False)
        return digest, refetch

    def last_digest(self, recipe: Recipe) -> str | None:
        return self._last_digests.get(recipe)


def may_use_parts(recipe: Recipe, may_use: Callable[[str], bool]) -> bool:
    return all(any(map(may_use, readings(name))) for name in recipe.ids)
