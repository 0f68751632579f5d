"""Where each of transformers' parameters lies in a rank's tensors, to read it back from chunks."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from lorahost.checkpoint.manifest import Piece
from lorahost.engine.worker.trace.loader import LoaderTrace, Placement

# A parameter whose rows are shuffled one by one would fill the manifest, so it gets no pieces.
_MOST_PIECES = 256


def pieces_of(trace: LoaderTrace, state: dict[str, Tensor]) -> dict[str, tuple[Piece, ...]]:
    found = {}
    for source, placements in trace.placements.items():
        if source not in trace.changed and source.endswith((".weight", ".bias")):
            pieces = tuple(piece for one in placements for piece in _pieces(source, one, state))
            if 0 < len(pieces) <= _MOST_PIECES:
                found[source] = pieces
    return found


def _pieces(source: str, placement: Placement, state: dict[str, Tensor]) -> Iterator[Piece]:
    """Nothing if the tensor is quantised or holds its columns in another order."""
    name, column = next((name for name in placement.names if name in state), None), int(placement.columns[0])
    if name is None or not state[name].is_floating_point() or state[name].shape != placement.shape:
        return
    in_order = torch.arange(column, column + len(placement.columns))
    if len(placement.shape) > 2 or column < 0 or not torch.equal(placement.columns, in_order):
        return
    offset = 0
    for own, rows in placement.blocks:
        if own == source:
            jumps = (rows.diff() != 1).nonzero().flatten() + 1
            for start, stop in pairwise([0, *jumps[:_MOST_PIECES].tolist(), len(rows)]):
                yield Piece(
                    tensor=name, start=offset + start, stop=offset + stop, row=int(rows[start]), column=column
                )
        offset += len(rows)
