"""`cat`: the pairs side by side, whose product is the weighted sum of the parts' products."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from lorahost.adapters.prepared import AdapterTensors
from lorahost.adapters.reservation import engine_rank
from lorahost.errors import AdapterRefused
from lorahost.preparer.merge.part import Part
from lorahost.settings.schema import LARGEST_RANK

# The names of a pair's two tensors: a layer's, and those of experts.
_PAIRS = [(f"{prefix}a", f"{prefix}b") for prefix in ("", "gate_", "up_", "down_")]


def weighted_sum(parts: Sequence[Part], max_rank: int) -> AdapterTensors:
    parts = [part for part in parts if part.weight]
    _check_rank(parts, max_rank)
    modules = {module for part in parts for module in part.modules}
    return {module: _sum_of_module(parts, module) for module in sorted(modules)}


def _check_rank(parts: Sequence[Part], max_rank: int) -> None:
    """Refuses from the shapes alone, before any work."""
    ranks: Counter[tuple[str, str]] = Counter()
    for part in parts:
        for module, shapes in part.modules.items():
            ranks.update({(module, a): shapes[a][-2] for a, _ in _PAIRS if a in shapes})
    if (rank := max(ranks.values(), default=0)) > max_rank:
        larger = f", or set option.max_lora_rank={engine_rank(rank)} and restart" * (rank <= LARGEST_RANK)
        raise AdapterRefused(
            f"Under `cat` the ranks add up to {rank}, and this server allows {max_rank}. Merge fewer "
            f"adapters{larger}."
        )


def _sum_of_module(parts: Sequence[Part], module: str) -> dict[str, Tensor]:
    merged = {}
    for a, b in _PAIRS:
        if own := [part for part in parts if part.has(module, a)]:
            merged[a] = torch.cat([part.read(module, a) for part in own], dim=-2)
            merged[b] = torch.cat([part.read(module, b) * part.weight for part in own], dim=-1)
    if biases := [part.read(module, "bias") * part.weight for part in parts if part.has(module, "bias")]:
        merged["bias"] = sum(biases[1:], biases[0])
    return merged
