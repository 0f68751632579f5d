"""Turns a draft into the parts of the prepared form, leaving out all that changes nothing."""

import math

from torch import Tensor

from lorahost.adapters.base import Base
from lorahost.adapters.copies import base_parameter, is_same
from lorahost.adapters.draft import Draft, Layer, unused
from lorahost.adapters.experts import take_experts
from lorahost.adapters.fusion import match_fusion
from lorahost.adapters.prepared import Parts, peak_of
from lorahost.adapters.residual import subtract_initial_pairs
from lorahost.adapters.vocabulary import take_vocabulary
from lorahost.errors import AdapterRefused, shown


def fit(draft: Draft, base: Base, max_size: int) -> tuple[Parts, int]:
    """Empties the draft. Returns the parts and the size of the adapter's vocabulary."""
    for layer in draft.layers.values():
        _check_copies(layer)
    subtract_initial_pairs(draft, base)
    match_fusion(draft, base)
    parts, vocab_size = take_vocabulary(draft, base)
    parts |= take_experts(draft, base.layout, max_size)
    for name in list(draft.layers):
        layer = draft.layers.pop(name)
        parts[name] = _fit_copies(layer, base, draft) | _fit_tuning(layer, draft)
    for name, own in parts.items():
        if not all(math.isfinite(peak_of(tensor)) for tensor in own.values()):
            raise AdapterRefused(
                f"Once scaled, its values for {name} are not finite in float32. Check the scaling in its "
                "config, or use an earlier checkpoint."
            )
    return {name: own for name, own in parts.items() if own}, vocab_size


def _check_copies(layer: Layer) -> None:
    module = layer.place.module
    rows = None if module.kind in ("embedding", "head") else next(iter(module.shape), None)
    if layer.weight is not None:
        if not module.shape:
            raise unused(f"{layer.path}.weight", "the base's layer has no such parameter", "Remove it")
        layer.expect("saved weight", layer.weight, rows, *module.shape[1:])
    if layer.bias is not None:
        if not module.has_bias:
            raise unused(f"{layer.path}.bias", "the base's layer has no bias", "Check the base model")
        layer.expect("saved bias", layer.bias, rows)


def _fit_copies(layer: Layer, base: Base, draft: Draft) -> dict[str, Tensor]:
    name, module = layer.place
    parts = {}
    if layer.added_bias is not None and layer.added_bias.any():
        parts["bias"] = layer.added_bias
    for parameter, copy in (("weight", layer.weight), ("bias", layer.bias)):
        if copy is None:
            continue
        original = base_parameter(base, name, parameter, "Its saved copy has to be compared with")
        if copy.shape == original.shape and is_same(copy, original):
            draft.note("Dropped", "saved layers and biases that equal the base's")
        elif (module.kind, parameter, copy.ndim) == ("norm", "weight", 1):
            parts["weight"] = copy
            draft.note("Saved", "norms")
        elif (module.kind, parameter) == ("linear", "bias"):
            change = copy.float() - original.float()
            scale = 1 if layer.output_scale is None else layer.output_scale
            parts["bias"] = change * scale + parts.get("bias", 0)
            draft.note("Saved", "biases")
        else:
            raise AdapterRefused(
                f"Its saved {shown(f'{layer.path}.{parameter}')} differs from the base's. The embedding, the "
                "head, the weights of norms and the biases of linear layers can be replaced, and nothing "
                "else. Put that layer in target_modules instead, or merge the adapter into the model."
            )
    return parts


def _fit_tuning(layer: Layer, draft: Draft) -> dict[str, Tensor]:
    parts = {}
    if layer.magnitude is not None:
        parts["magnitude"] = layer.magnitude
    if layer.pair and (parts or all(map(peak_of, layer.pair))):
        parts["a"], parts["b"] = layer.pair
    elif layer.pair:
        draft.note("Dropped", "pairs that are all zero")
    for part, scale in (("input_scale", layer.input_scale), ("output_scale", layer.output_scale)):
        if scale is not None and (scale != 1).any():
            parts[part] = scale
    return parts
