"""A recipe whose names have been resolved to prepared adapters: all that decides a merge's bytes."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from lorahost.adapters.prepared import PreparedAdapter
from lorahost.adapters.recipe import Recipe
from lorahost.adapters.scaling import Scaling


class MergeJob(NamedTuple):
    """A merge for the preparer to make. Its refusals number the parts, as other callers may share them."""

    recipe: Recipe
    parts: tuple[PreparedAdapter, ...]
    scalings: tuple[Scaling, ...]
    max_rank: int


def merge_key(recipe: Recipe, digests: Sequence[str], scalings: Sequence[Scaling]) -> str:
    """Equal for recipes that give the same merge. It leaves out the names, and what a strategy ignores."""
    strategy = recipe.merge_strategy
    inputs = (
        strategy,
        tuple(digests),
        recipe.weights,
        [scaling == "in_head" if strategy == "cat" else scaling for scaling in scalings],
        None if strategy in ("cat", "linear") else min(recipe.density, 1.0),
        recipe.majority_sign_method if strategy.endswith("ties") else None,
    )
    return hashlib.sha256(repr(inputs).encode()).hexdigest()
