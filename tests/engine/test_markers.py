"""Markers against real tensors: whatever a loader does, the recorded origins are true or marked changed."""

import torch
from hypothesis import given, strategies

from lorahost.engine.worker.trace.markers import ROW_BITS, Marker
from lorahost.engine.worker.trace.recorder import Recorder

SIZE = 12
ORDER = torch.randperm(SIZE, generator=torch.Generator().manual_seed(0))
# Each takes a square matrix and another source, and gives a square matrix.
MOVES = {
    "rotary": lambda x, _: x.view(2, 3, 2, SIZE).transpose(1, 2).reshape(SIZE, SIZE),
    "rows": lambda x, _: x[ORDER],
    "columns": lambda x, _: x.index_select(1, ORDER),
    "halves": lambda x, _: torch.cat(x.chunk(2)[::-1]),
    "fused": lambda x, other: torch.cat([x.narrow(0, 3, 8), other[:4]]),
    "copied": lambda x, _: torch.stack([x[:6], x[:6]], 1).flatten(0, 1),
    "flipped": lambda x, _: x.flip(0).roll(5, 1),
    "cast": lambda x, _: x.double().contiguous().clone().float(),
}
# After these, a row may no longer be one row of one source.
OTHERS = {
    "transposed": lambda x, _: x.t(),
    "folded": lambda x, _: x.reshape(8, 18).flip(0).reshape(SIZE, SIZE),
    "side by side": lambda x, other: torch.cat([x[:, :6], other[:, 6:]], 1),
    "scaled": lambda x, _: x * 2,
    "scaled in place": lambda x, _: x.clone().mul_(2),
    "summed": lambda x, other: x + other,
}


def load(steps, sources, parameter):
    x = sources[0]
    for step in steps:
        x = (MOVES | OTHERS)[step](x, sources[1])
    parameter.data[2:].copy_(x)


@given(strategies.lists(strategies.sampled_from([*MOVES, *MOVES, *OTHERS]), max_size=5))
def test_origins_are_true_or_the_source_is_marked_changed(steps):
    sources, real = torch.rand(2, SIZE, SIZE), torch.zeros(SIZE + 2, SIZE)
    load(steps, sources, real)
    empty = real.to("meta")
    markers = [Marker.of(number, source, is_transposed=False) for number, source in enumerate(sources)]
    with Recorder([empty]) as recorder:
        load(steps, markers, empty)
    origins = recorder.origins(empty)
    numbers, rows = origins.rows >> ROW_BITS, origins.rows % 2**ROW_BITS
    for number, row, values in zip(numbers.tolist(), rows.tolist(), real, strict=True):
        if number >= 0 and number not in recorder.changed:
            assert torch.equal(values, sources[number, row, origins.columns])
        else:
            assert recorder.changed or not values.any()
    # A reordering of columns that only one of two fused sources had cannot be recorded.
    if set(steps) <= MOVES.keys() and "fused" not in steps[1:]:
        assert not recorder.changed
