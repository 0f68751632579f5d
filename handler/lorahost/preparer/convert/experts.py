"""Stacks the pairs of single experts into the prepared form's tensors."""

from collections import defaultdict

import torch
from torch import Tensor

from lorahost.adapters.prepared import AdapterTensors
from lorahost.checkpoint.layout import Layout
from lorahost.errors import AdapterRefused
from lorahost.preparer.convert.module_names import EXPERT
from lorahost.preparer.convert.parsed_adapter import ParsedAdapter, unused

# (expert, projection) -> (a, b)
_Pairs = dict[tuple[int, str], tuple[Tensor, Tensor]]


def take_experts(parsed: ParsedAdapter, layout: Layout, max_size: int) -> AdapterTensors:
    """Removes the experts from `parsed`. One rank serves a whole module: smaller pairs are padded."""
    stacks: dict[str, _Pairs] = defaultdict(dict)
    for name in [name for name in parsed.layers if name not in layout.modules]:
        layer, match = parsed.layers.pop(name), EXPERT.fullmatch(name)
        extras = (layer.magnitude, layer.added_bias, layer.weight, layer.bias)
        if not match or not layer.pair or any(extra is not None for extra in extras):
            raise unused(layer.path, "experts take plain LoRA only", "Merge the adapter into the model")
        if all(half.any() for half in layer.pair):
            stacks[match["experts"]][int(match["index"]), match["projection"]] = layer.pair

    ranks = {name: max(len(a) for a, _ in pairs.values()) for name, pairs in stacks.items()}
    shapes = {name: layout.modules[name].shape for name in stacks}
    # Three projections of at least two bytes a value. Padding can make far more of it than was sent.
    size = sum(6 * ranks[name] * count * (inner + hidden) for name, (count, inner, hidden) in shapes.items())
    if size > max_size:
        raise AdapterRefused(
            f"With every expert at the same rank it takes {size:,} bytes, more than "
            f"option.max_adapter_size={max_size} allows. Raise that option."
        )
    return {name: _stack(stacks.pop(name), shapes[name], rank) for name, rank in ranks.items()}


def _stack(pairs: _Pairs, shape: tuple[int, ...], rank: int) -> dict[str, Tensor]:
    count, inner, hidden = shape
    parts = {}
    for projection, rows, columns in (
        ("gate", inner, hidden),
        ("up", inner, hidden),
        ("down", hidden, inner),
    ):
        parts[f"{projection}_a"] = torch.zeros(count, rank, columns)
        parts[f"{projection}_b"] = torch.zeros(count, rows, rank)
    for (index, projection), (a, b) in pairs.items():
        parts[f"{projection}_a"][index, : len(a)] = a
        parts[f"{projection}_b"][index, :, : len(a)] = b
    return parts
