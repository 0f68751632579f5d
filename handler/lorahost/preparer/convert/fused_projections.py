"""Splits or fuses an adapter's projections, to match how the base keeps them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lorahost.checkpoint.layout import FUSED
from lorahost.errors import AdapterRefused, safe_repr
from lorahost.preparer.convert.base_checkpoint import BaseCheckpoint
from lorahost.preparer.convert.module_names import ModuleRef, members
from lorahost.preparer.convert.parsed_adapter import ParsedAdapter, ParsedLayer
from lorahost.preparer.convert.saved_copies import base_parameter

# The fields of a ParsedLayer that have an entry for each output.
_BY_ROW = ("magnitude", "output_scale", "added_bias", "weight", "bias")


def match_fusion(parsed: ParsedAdapter, base: BaseCheckpoint) -> None:
    for parent in sorted({name.rpartition(".")[0] for name in parsed.layers}):
        for leaf, parts in FUSED.items():
            fused = f"{parent}.{leaf}"
            rows = members(base.layout, fused) or {}
            if fused in base.layout.modules and rows.keys() & parsed.layers.keys():
                parsed.add(_fuse([parsed.layers.pop(name, None) for name in rows], fused, rows, base))
                parsed.note_conversion(f"{', '.join(parts)} to this base's fused {leaf}")
            elif fused not in base.layout.modules and fused in parsed.layers:
                _split(parsed.layers.pop(fused), rows, parsed, base)
                parsed.note_conversion(f"the fused {leaf} to this base's {', '.join(parts)}")


def _split(layer: ParsedLayer, rows: dict[str, int], parsed: ParsedAdapter, base: BaseCheckpoint) -> None:
    start = 0
    for name, size in rows.items():
        own = slice(start, start + size)
        piece = parsed.add(replace(layer, ref=ModuleRef(name, base.layout.modules[name])))
        if layer.pair:
            piece.pair = (layer.pair[0], layer.pair[1][own])
        for field in _BY_ROW:
            if (tensor := getattr(layer, field)) is not None:
                setattr(piece, field, tensor[own])
        start += size


def _fuse(
    pieces: list[ParsedLayer | None], name: str, rows: dict[str, int], base: BaseCheckpoint
) -> ParsedLayer:
    present = [piece for piece in pieces if piece]
    module, sizes = base.layout.modules[name], list(rows.values())
    layer = ParsedLayer(
        ModuleRef(name, module), present[0].path, input_scale=_common_input_scale(pieces, name)
    )
    if any(piece.pair for piece in present):
        pairs = [
            piece.pair if piece and piece.pair else (torch.zeros(0, module.shape[1]), torch.zeros(size, 0))
            for piece, size in zip(pieces, sizes, strict=True)
        ]
        a = torch.cat([a.float() for a, _ in pairs])
        layer.pair = (a, torch.block_diag(*(b.float() for _, b in pairs)))  # type: ignore[no-untyped-call]

    def original(parameter: str) -> Tensor:
        return base_parameter(base, name, parameter, "Fusing its separate projections needs")

    # What leaves a row as it is, for the projections that the adapter does not touch.
    neutral: dict[str, Callable[[], Tensor]] = {
        "magnitude": lambda: original("weight").float().norm(dim=1),
        "output_scale": lambda: torch.ones(module.shape[0]),
        "added_bias": lambda: torch.zeros(module.shape[0]),
        "weight": lambda: original("weight"),
        "bias": lambda: original("bias"),
    }
    for field in _BY_ROW:
        tensors: list[Any] = [getattr(piece, field, None) for piece in pieces]
        if all(tensor is None for tensor in tensors):
            continue
        if any(tensor is None for tensor in tensors):
            rest = neutral[field]().split_with_sizes(sizes)
            tensors = [filler if own is None else own for own, filler in zip(tensors, rest, strict=True)]
        setattr(layer, field, torch.cat(tensors))
    return layer


def _common_input_scale(pieces: list[ParsedLayer | None], name: str) -> Tensor | None:
    scaled = [(piece.path, piece.input_scale) for piece in pieces if piece and piece.input_scale is not None]
    if not scaled:
        return None
    path, scale = scaled[0]
    if len(scaled) < len(pieces) or not all(torch.equal(scale.float(), other.float()) for _, other in scaled):
        raise AdapterRefused(
            f"IA3 scales the input of {safe_repr(path)} alone, but in this base it shares {name} with other "
            "projections. Serve the adapter on the base model that it was trained on."
        )
    return scale
