"""Turns a parsed adapter into the parts of the prepared form, leaving out all that changes nothing."""

from torch import Tensor

from lorahost.adapters.prepared import AdapterTensors, is_zero
from lorahost.errors import AdapterRefused, safe_repr
from lorahost.preparer.convert.base_checkpoint import BaseCheckpoint
from lorahost.preparer.convert.embedding_head import take_vocabulary
from lorahost.preparer.convert.experts import take_experts
from lorahost.preparer.convert.fused_projections import match_fusion
from lorahost.preparer.convert.parsed_adapter import ParsedAdapter, ParsedLayer, unused
from lorahost.preparer.convert.pissa_olora import subtract_initial_pairs
from lorahost.preparer.convert.saved_copies import base_parameter, is_same


def fit_to_base(parsed: ParsedAdapter, base: BaseCheckpoint, max_size: int) -> tuple[AdapterTensors, int]:
    """Returns the tensors of the prepared form and the size of the adapter's vocabulary. Empties `parsed`."""
    for layer in parsed.layers.values():
        _check_copies(layer)
    subtract_initial_pairs(parsed, base)
    match_fusion(parsed, base)
    parts, vocab_size = take_vocabulary(parsed, base)
    parts |= take_experts(parsed, base.layout, max_size)
    for name in list(parsed.layers):
        layer = parsed.layers.pop(name)
        parts[name] = _fit_copies(layer, base, parsed) | _fit_tuning(layer, parsed)
    return {name: own for name, own in parts.items() if own}, vocab_size


def _check_copies(layer: ParsedLayer) -> None:
    module = layer.ref.module
    rows = None if module.kind in ("embedding", "head") else next(iter(module.shape), None)
    if layer.weight is not None:
        if not module.shape:
            raise unused(f"{layer.path}.weight", "the base's layer has no such parameter", "Remove it")
        if module.is_transposed and layer.weight.ndim == 2:
            layer.weight = layer.weight.T
        layer.expect("saved weight", layer.weight, rows, *module.shape[1:])
    if layer.bias is not None:
        if not module.has_bias:
            raise unused(f"{layer.path}.bias", "the base's layer has no bias", "Check the base model")
        layer.expect("saved bias", layer.bias, rows)


def _fit_copies(layer: ParsedLayer, base: BaseCheckpoint, parsed: ParsedAdapter) -> dict[str, Tensor]:
    name, module = layer.ref
    parts = {}
    if layer.added_bias is not None and layer.added_bias.any():
        parts["bias"] = layer.added_bias
    for parameter, copy in (("weight", layer.weight), ("bias", layer.bias)):
        if copy is None:
            continue
        original = base_parameter(base, name, parameter, "Its saved copy has to be compared with")
        if copy.shape == original.shape and is_same(copy, original):
            parsed.note("Dropped", "saved layers and biases that equal the base's")
        elif (module.kind, copy.ndim) == ("norm", 1):
            parts["weight" if parameter == "weight" else "norm_bias"] = copy
            parsed.note("Saved", "norms")
        elif module.kind == "norm":
            raise AdapterRefused(
                f"It changes {name}, a norm with weights of its own for each head, which cannot be replaced. "
                "Train without it, or merge the adapter into the model."
            )
        elif (module.kind, parameter) == ("linear", "bias"):
            change = copy.float() - original.float()
            scale = 1 if layer.output_scale is None else layer.output_scale
            parts["bias"] = change * scale + parts.get("bias", 0)
            parsed.note("Saved", "biases")
        else:
            raise AdapterRefused(
                f"Its saved {safe_repr(f'{layer.path}.{parameter}')} differs from the base's. The embedding, "
                "the head, norms and the biases of linear layers can be replaced, and nothing else. Put "
                "that layer in target_modules instead, or merge the adapter into the model."
            )
    return parts


def _fit_tuning(layer: ParsedLayer, parsed: ParsedAdapter) -> dict[str, Tensor]:
    parts = {}
    if layer.magnitude is not None:
        parts["magnitude"] = layer.magnitude
    if layer.pair and (parts or not any(map(is_zero, layer.pair))):
        parts["a"], parts["b"] = layer.pair
    elif layer.pair:
        parsed.note_zero_pairs()
    for part, scale in (("input_scale", layer.input_scale), ("output_scale", layer.output_scale)):
        if scale is not None and (scale != 1).any():
            parts[part] = scale
    return parts
