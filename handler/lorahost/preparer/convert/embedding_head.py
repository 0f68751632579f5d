"""Fits the embedding and the head: their pairs, replaced rows, whole matrices and the vocabulary's size."""

from functools import cache

import torch
from torch import Tensor

from lorahost.adapters.prepared import AdapterTensors
from lorahost.errors import AdapterRefused, safe_repr
from lorahost.preparer.convert.base_checkpoint import BaseCheckpoint
from lorahost.preparer.convert.module_names import ModuleRef
from lorahost.preparer.convert.parsed_adapter import ParsedAdapter, ParsedLayer
from lorahost.preparer.convert.saved_copies import base_parameter, differing_rows, is_same

# Beyond this many changed rows, the adapter carries the whole matrix.
MAX_ROWS = 256
# Trainers often cut the unused rows off a vocabulary. One far smaller, with no copy of the matrix to
# show what its rows are, is another model's.
_SMALLEST_UNPROVEN_SHARE = 0.9


def take_vocabulary(parsed: ParsedAdapter, base: BaseCheckpoint) -> tuple[AdapterTensors, int]:
    """Removes the embedding and head from `parsed`. Returns their parts and the vocabulary's size."""
    layout = base.layout
    layers = [
        parsed.layers.pop(name, ParsedLayer(ModuleRef(name, layout.modules[name]), name))
        for name in (layout.embedding, layout.head)
        if name
    ]
    size = _vocabulary_size(layers, layout.vocab_size)
    if size != layout.vocab_size:
        parsed.note("Vocabulary", f"{size:,} tokens; the base has {layout.vocab_size:,}")
    # A tied base stores the matrix once, under the embedding's name, and it is large.
    read_once = cache(base.read_weight)
    head_weight = f"{layout.embedding if layout.tied else layout.head}.weight"
    shared = BaseCheckpoint(
        layout, base.folder, lambda key: read_once(head_weight if key == f"{layout.head}.weight" else key)
    )
    parts = {}
    for layer in layers:
        _check_rows_exist(layer, size, layout.vocab_size)
        _check_bias(layer, size, base)
        parts[layer.ref.name] = _fit(layer, size, shared, parsed)
    return parts, size


def _factors(layer: ParsedLayer) -> tuple[Tensor, Tensor] | None:
    """The pair as [vocabulary, r] and [r, hidden], for embedding and head alike."""
    if not layer.pair:
        return None
    a, b = (half.float() for half in layer.pair)
    return (a.T, b.T) if layer.ref.module.kind == "embedding" else (b, a)


def _vocabulary_size(layers: list[ParsedLayer], base_size: int) -> int:
    sizes: dict[int, str] = {}
    for layer in layers:
        is_head = layer.ref.module.kind == "head"
        by_token = [layer.weight, layer.output_scale, layer.magnitude if is_head else None]
        if layer.pair:
            by_token.append(layer.pair[1] if is_head else layer.pair[0].T)
        sizes |= {len(tensor): layer.path for tensor in by_token if tensor is not None}
    if len(sizes) > 1:
        found = " and ".join(f"{size:,} in {safe_repr(path)}" for size, path in sizes.items())
        raise AdapterRefused(f"Its tensors disagree on the vocabulary's size: {found}. Save it again.")
    if sizes and min(sizes) < _SMALLEST_UNPROVEN_SHARE * base_size and all(x.weight is None for x in layers):
        raise AdapterRefused(
            f"Its pairs are for a vocabulary of {min(sizes):,} tokens and the base has {base_size:,}. "
            "If this is the right base, save the adapter with save_embedding_layers=True."
        )
    last_token = max((token for layer in layers for token in layer.tokens), default=0)
    size = next(iter(sizes), max(base_size, last_token + 1))
    if last_token >= size:
        raise AdapterRefused(
            f"trainable_token_indices names token {safe_repr(last_token)}, beyond the vocabulary of "
            f"{size:,}. Use the config and weights of one training run."
        )
    return size


def _check_rows_exist(layer: ParsedLayer, size: int, base_size: int) -> None:
    if layer.weight is None and size - base_size > sum(token >= base_size for token in layer.tokens):
        raise AdapterRefused(
            f"It has a vocabulary of {safe_repr(size)} tokens and the base has {base_size}, but not every "
            f"added token has a row in {layer.ref.name}. If this is the right base, save the adapter with "
            "save_embedding_layers=True."
        )


def _check_bias(layer: ParsedLayer, size: int, base: BaseCheckpoint) -> None:
    name, module = layer.ref
    changes = layer.added_bias is not None and bool(layer.added_bias.any())
    if module.has_bias and (layer.bias is not None or size > module.shape[0]):
        original = base_parameter(base, name, "bias", "Its head needs")[:size]
        changes |= (
            layer.bias is None or layer.bias.shape != original.shape or not is_same(layer.bias, original)
        )
    if changes or (module.has_bias and layer.output_scale is not None):
        raise AdapterRefused(
            f"It changes the bias of {name}, and only biases inside the model's layers are served. "
            "Train without it, or merge the adapter into the model."
        )


def _fit(layer: ParsedLayer, size: int, base: BaseCheckpoint, parsed: ParsedAdapter) -> dict[str, Tensor]:
    name, base_size = layer.ref.name, base.layout.vocab_size
    is_rescaled = any(scale is not None for scale in (layer.magnitude, layer.input_scale, layer.output_scale))
    ids = [] if is_rescaled else sorted(_changed_rows(layer, base) | layer.tokens.keys())
    if is_rescaled or len(ids) > MAX_ROWS:
        parsed.note("Saved", f"the whole of {name}")
        return {"weight": _whole(layer, size, base)}

    parts, factors = {}, _factors(layer)
    if ids:
        saved = layer.tokens if layer.weight is None else {i: layer.weight[i] for i in ids} | layer.tokens
        rows = torch.stack([saved[token].float() for token in ids])
        parts["rows"] = rows + factors[0][ids] @ factors[1] if factors else rows
        parts["row_ids"] = torch.tensor(ids)
        parsed.note("Saved", f"{len(ids)} rows of {name}")
    elif layer.weight is not None:
        parsed.note("Dropped", f"the copy of {name}, which equals the base's")
    if factors and all(factor.any() for factor in factors):
        # Negative padding cuts.
        by_token, by_unit = torch.nn.functional.pad(factors[0], (0, 0, 0, base_size - size)), factors[1]
        is_embedding = layer.ref.module.kind == "embedding"
        parts["a"], parts["b"] = (by_token.T, by_unit.T) if is_embedding else (by_unit, by_token)
    return parts


def _changed_rows(layer: ParsedLayer, base: BaseCheckpoint) -> set[int]:
    if layer.weight is None:
        return set()
    original = base.read_weight(f"{layer.ref.name}.weight")
    if original is None:
        return set(range(len(layer.weight)))
    common = min(len(layer.weight), base.layout.vocab_size)
    differing = differing_rows(layer.weight[:common], original[:common]).nonzero()[:, 0]
    return {*differing.tolist(), *range(common, len(layer.weight))}


def _whole(layer: ParsedLayer, size: int, base: BaseCheckpoint) -> Tensor:
    start = layer.weight
    if start is None:
        start = base_parameter(base, layer.ref.name, "weight", "Its vocabulary needs")
    weight = torch.zeros(size, start.shape[1])
    weight[: len(start)] = start[:size]
    for token, row in layer.tokens.items():
        weight[token] = row
    if factors := _factors(layer):
        weight.addmm_(*factors)
    if layer.magnitude is not None and layer.ref.module.kind == "embedding":
        # PEFT normalises each output unit, which in an embedding is a column.
        weight *= layer.magnitude / weight.norm(dim=0)
    elif layer.magnitude is not None:
        weight *= (layer.magnitude / weight.norm(dim=1))[:, None]
    if layer.input_scale is not None:
        weight *= layer.input_scale
    if layer.output_scale is not None:
        weight *= layer.output_scale[:, None]
    return weight
