"""LoRAX's four strategies: the saved A matrices and the saved B matrices are each merged by themselves.

The result has the first part's scaling. Every sum is taken in the parts' order, an element at a time, so that
the bytes do not depend on the processor.
"""

import hashlib
from collections.abc import Sequence

import numpy
import torch
from torch import Tensor

from lorahost.adapter_features import Feature
from lorahost.adapters.prepared import AdapterTensors
from lorahost.adapters.recipe import Recipe
from lorahost.checkpoint.layout import Layout
from lorahost.errors import AdapterRefused
from lorahost.preparer.merge.part import Part

_USE_CAT = 'Use "merge_strategy": "cat", the exact weighted sum'
_NO_SAVED_MATRICES = {
    None: "was registered by a release that did not record its scaling",
    "several": "has a rank_pattern or an alpha_pattern, and so more than one scaling",
    "converted": "is not a plain PEFT LoRA on this base's own layers, so its matrices were converted",
    "zero_pairs": "has pairs with a half of zeros, which were dropped",
}


def merge_saved_matrices(parts: Sequence[Part], recipe: Recipe, layout: Layout) -> AdapterTensors:
    for part in parts:
        _check_modules(part, recipe, layout)
    scalings = {part: _scaling_of(part, recipe) for part in parts}
    if len(ranks := {part.prepared.summary.rank for part in parts}) > 1:
        raise AdapterRefused(
            f"`{recipe.merge_strategy}` needs equal ranks, and these are {sorted(ranks)}. {_USE_CAT}."
        )
    merged = {}
    for module in sorted({module for part in parts for module in part.modules if part.has(module, "a")}):
        own = [part for part in parts if part.has(module, "a")]
        a = _combine(recipe, f"{module}:a", {part: part.read(module, "a") for part in own})
        saved = {part: _unscaled(part.read(module, "b"), scalings[part]) for part in own}
        merged[module] = {"a": a, "b": _combine(recipe, f"{module}:b", saved) * scalings[parts[0]]}
    return merged


def _check_modules(part: Part, recipe: Recipe, layout: Layout) -> None:
    summary = part.prepared.summary
    kinds = {
        layout.modules[module].kind for module, own in part.modules.items() if own.keys() & {"a", "up_a"}
    }
    faults = {
        "biases": Feature.BIAS in summary.features,
        "experts": "experts" in kinds,
        "a resized embedding or head": summary.vocab_size != layout.vocab_size and kinds - {"linear"},
    }
    for what, is_changed in faults.items():
        if is_changed:
            raise AdapterRefused(
                f"{part} changes {what}, for which `{recipe.merge_strategy}` has no rule. {_USE_CAT}."
            )


def _scaling_of(part: Part, recipe: Recipe) -> float:
    if isinstance(part.scaling, str | None):
        update = ", or update that adapter with the same weights" if part.scaling is None else ""
        raise AdapterRefused(
            f"`{recipe.merge_strategy}` works on the matrices as they were saved. {part} "
            f"{_NO_SAVED_MATRICES[part.scaling]}. {_USE_CAT}{update}."
        )
    return part.scaling


def _unscaled(b: Tensor, scaling: float) -> Tensor:
    """The saved B: exactly if it had 16 bits, and otherwise to the last bit but one.

    Values of 16 bits are often equal, and that bit would then decide an election of signs.
    """
    divided = b / scaling
    for dtype in (torch.bfloat16, torch.float16):
        if torch.equal((rounded := divided.to(dtype).float()) * scaling, b):
            return rounded
    return divided


def _combine(recipe: Recipe, key: str, tensors: dict[Part, Tensor]) -> Tensor:
    """`key` names the tensor, of which each part brings its own."""
    strategy = recipe.merge_strategy
    # LoRAX's router sends it as a float32, so that 0.7 of 1,000 entries are 699.
    density = float(numpy.float32(min(recipe.density, 1)))
    if strategy == "ties" and density < 1:
        tensors = {part: _largest(tensor, density) for part, tensor in tensors.items()}
    elif strategy != "linear" and density < 1:
        # LoRAX discards DARE's division by the density.
        tensors = {part: _drawn(tensor, density, part, key) for part, tensor in tensors.items()}
    if not strategy.endswith("ties"):
        return _total([tensor * part.weight for part, tensor in tensors.items()])
    votes = [one if recipe.majority_sign_method == "total" else one.sign() for one in tensors.values()]
    is_positive = _total(votes) >= 0
    agrees = {part: torch.where(is_positive, tensor > 0, tensor < 0) for part, tensor in tensors.items()}
    agreeing = _total([tensor * part.weight * agrees[part] for part, tensor in tensors.items()])
    return agreeing / _total([mask.float() for mask in agrees.values()]).clamp(min=1)


def _total(tensors: list[Tensor]) -> Tensor:
    return sum(tensors[1:], tensors[0])


def _largest(tensor: Tensor, density: float) -> Tensor:
    entries = tensor.flatten()
    kept = entries.abs().topk(int(density * len(entries))).indices
    return torch.zeros_like(entries).index_copy_(0, kept, entries[kept]).view_as(tensor)


def _drawn(tensor: Tensor, density: float, part: Part, key: str) -> Tensor:
    """Keeps each entry by chance. The draws are a hash's output, which no library's release can change."""
    seed = f"{part.number} {part.prepared.digest} {key}".encode()
    draws = numpy.frombuffer(hashlib.shake_128(seed).digest(4 * tensor.numel()), "<u4")
    return tensor * torch.from_numpy(draws < int(density * 2**32)).view_as(tensor)
