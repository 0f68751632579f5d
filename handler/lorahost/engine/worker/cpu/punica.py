"""A Punica wrapper for the CPU that works at each adapter's true rank.

The compiled kernel adds the low-rank terms while it multiplies by the base's weight. Without it, a long run
of one adapter's tokens gets matrix products, and all other tokens, whatever their adapters, share two
gathers: one of dot products with rows of A, one of weighted sums of rows of B. Either way a token meets only
its own adapter's rows, so nothing is padded or masked, and no value can reach another request.
"""

import ctypes
import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.lora.layers import LoRAMapping
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

from lorahost.engine.worker.cpu import kernels
from lorahost.engine.worker.cpu.packed_weight import PackedWeight

# From this length on, a run is cheaper as matrix products than as gathers.
LONG_RUN = 24

Ranks = tuple[int, ...]

# out[i] = x[token[i]] . a[row[i]]. torch has this sampled product only as embedding_bag's gradient.
_sampled_dots = torch.ops.aten._embedding_bag_per_sample_weights_backward.default


class Run(NamedTuple):
    """Consecutive rows of a batch that use one slot."""

    slot: int
    start: int
    stop: int


class PackedMatrices(NamedTuple):
    """One adapter's matrices for one layer, as a pool keeps them."""

    ranks: Ranks
    a: Tensor
    b: Tensor


class LoRAPool:
    """One layer's matrices for every slot. Memory beyond an adapter's rank is never touched.

    The rows of B are cut into blocks of one width, so that fused projections share one gather.
    """

    def __init__(self, slots: int, max_rank: int, inputs: int, outputs: Sequence[int], dtype: torch.dtype):
        self.outputs = tuple(outputs)
        self.width = math.gcd(*outputs)
        self.blocks = tuple(size // self.width for size in outputs)
        self.a_rows, self.b_rows = len(outputs) * max_rank, sum(self.blocks) * max_rank
        self.a = torch.empty(slots * self.a_rows, inputs, dtype=dtype)
        self.b = torch.empty(slots * self.b_rows, self.width, dtype=dtype)
        self.ranks: list[Ranks | None] = [None] * slots
        # For the kernel.
        self._rank_table = np.zeros((slots, len(outputs)), np.int32)
        self._sizes = np.array(outputs, np.int32)
        self._for_kernel = kernels.Pool(
            self.a.data_ptr(),
            self.b.data_ptr(),
            self.a.nbytes // slots,
            self.b.nbytes // slots,
            self._rank_table.ctypes.data,
            self._sizes.ctypes.data,
            len(outputs),
            max_rank,
        )
        self.address = ctypes.addressof(self._for_kernel)

    def kernel_takes(self, y: Tensor, x: Tensor, rows: int) -> bool:
        """Whether the kernel may be given that many rows of these."""
        (y_rows, outputs), (x_rows, inputs) = y.shape, x.shape
        return (
            y.dtype == x.dtype == self.a.dtype
            and kernels.takes(y)
            and kernels.takes(x)
            and min(y_rows, x_rows) >= rows
            and (outputs, inputs) == (sum(self.outputs), self.a.shape[1])
        )

    def pack(self, a: Sequence[Tensor | None], b: Sequence[Tensor | None]) -> PackedMatrices:
        """For each projection, a [r, inputs] and b [outputs, r], or None."""
        return PackedMatrices(
            tuple(0 if matrix is None else len(matrix) for matrix in a),
            torch.cat([matrix for matrix in a if matrix is not None]),
            torch.cat([_transposed(matrix).reshape(-1, self.width) for matrix in b if matrix is not None]),
        )

    def put(self, slot: int, packed: PackedMatrices | None) -> None:
        assert not packed or max(packed.ranks) <= self._for_kernel.max_rank, "the server refuses larger ranks"
        self.ranks[slot] = packed.ranks if packed else None
        self._rank_table[slot] = packed.ranks if packed else 0
        if packed:
            self.a.narrow(0, slot * self.a_rows, len(packed.a)).copy_(packed.a)
            self.b.narrow(0, slot * self.b_rows, len(packed.b)).copy_(packed.b)


class _Gather(NamedTuple):
    """The indices of the two gathers, for one shape of layer in one step."""

    rows: slice
    a_rows: Tensor
    a_offsets: Tensor
    tokens: Tensor
    b_rows: Tensor
    b_offsets: Tensor
    # Which dot product weighs each row of B; None where they line up already.
    weights: Tensor | None


class RowSlots:
    """Which slot each row of a batch uses, and the gathers that follow from it."""

    def __init__(self, max_rows: int) -> None:
        # For the kernel, with -1 for the base. A graph keeps its address.
        self.slots = torch.full([max_rows], -1, dtype=torch.int32)
        self.update((), ())

    def update(self, ids: Sequence[int], slot_ids: Sequence[int | None]) -> None:
        self.runs: list[Run] = []
        start, slots = 0, self.slots.numpy()
        slots.fill(-1)
        for adapter, group in groupby(ids):
            stop = start + len(list(group))
            if adapter:
                self.runs.append(Run(slot_ids.index(adapter), start, stop))
                slots[start:stop] = self.runs[-1].slot
            start = stop
        self._long = [run for run in self.runs if run.stop - run.start >= LONG_RUN]
        self._short = [run for run in self.runs if run.stop - run.start < LONG_RUN]
        self._short_slots = sorted({run.slot for run in self._short})
        # Layers of one shape whose adapters have the same ranks share a gather.
        self._gathers: dict[object, _Gather | None] = {}

    def add_low_rank(self, y: Tensor, x: Tensor, pool: LoRAPool) -> None:
        # A graph needs the call for later steps, even if this one has no adapter.
        recording = kernels.recorder.get()
        if not (self.runs or recording):
            return
        rows = self.runs[-1].stop if self.runs else 0
        if pool.kernel_takes(y, x, rows):
            shape = x.shape[1], y.shape[1]
            kernels.launch(kernels.Linear, rows, (y, x), None, None, pool.address, self.slots, *shape)
            return
        if recording:
            recording.add_unknown("low-rank terms in torch")
        for run in self._long:
            if ranks := pool.ranks[run.slot]:
                _multiply(y[run.start : run.stop], x[run.start : run.stop], pool, run.slot, ranks)
        if self._short:
            key = (pool.blocks, pool.a_rows, *[pool.ranks[slot] for slot in self._short_slots])
            if key not in self._gathers:
                self._gathers[key] = _plan_gather(self._short, pool)
            if gather := self._gathers[key]:
                _gather(y[gather.rows], x[gather.rows], pool, gather)


class CpuPunica(PunicaWrapperCPU):
    """The CPU's Punica wrapper. Layers pass their `LoRAPool` in place of vLLM's stacked A matrices."""

    def __init__(self, max_tokens: int, max_sequences: int) -> None:
        super().__init__(max_tokens, max_sequences, torch.device("cpu"))
        # The head gets a row for each token when it scores a prompt.
        self.tokens, self.sampled = RowSlots(max_tokens), RowSlots(max_tokens)

    def update_metadata(  # type: ignore[override]
        self, mapping: LoRAMapping, slot_ids: list[int | None], slots: int, vocab_size: int
    ) -> None:
        self._update_base_metadata(mapping, slot_ids, slots, vocab_size)
        self.tokens.update(mapping.index_mapping, slot_ids)
        self.sampled.update(mapping.prompt_mapping, slot_ids)

    def linear(self, weight: PackedWeight, pool: LoRAPool, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """The base's product and the low-rank terms, in one pass."""
        return weight.linear(x, bias, pool.address, self.tokens.slots)

    def add_lora_linear(self, y: Tensor, x: Tensor, pool: LoRAPool, *_stacked: object) -> Tensor:  # type: ignore[override]
        self.tokens.add_low_rank(y, x, pool)
        return y

    def add_lora_logits(self, y: Tensor, x: Tensor, pool: LoRAPool) -> None:  # type: ignore[override]
        self.sampled.add_low_rank(y, x, pool)

    def add_lora_rows(self, y: Tensor, ids: Tensor, pairs: Sequence[tuple[Tensor, Tensor] | None]) -> None:
        """Adds the embedding's low-rank term. For each slot, a [vocabulary, r] and b [r, hidden], or None."""
        for slot, start, stop in self.tokens.runs:
            if pair := pairs[slot]:
                y[start:stop] += pair[0][ids[start:stop]].float() @ pair[1].float()


def _transposed(matrix: Tensor) -> Tensor:
    """A view to copy from. torch copies a 2-D transpose in blocks, which is slower for a narrow one."""
    return matrix.T[None] if matrix.shape[1] <= 32 else matrix.T


def _multiply(y: Tensor, x: Tensor, pool: LoRAPool, slot: int, ranks: Ranks) -> None:
    # In float32, as most CPUs only emulate 16-bit products, and narrow ones badly.
    hidden = x.float() @ pool.a.narrow(0, slot * pool.a_rows, sum(ranks)).float().T
    row, column, done = slot * pool.b_rows, 0, 0
    for rank, blocks, size in zip(ranks, pool.blocks, pool.outputs, strict=True):
        if rank:
            b = pool.b.narrow(0, row, rank * blocks).view(rank, size).float()
            target, part = y.narrow(1, column, size), hidden.narrow(1, done, rank)
            if y.dtype == torch.float32:
                target.addmm_(part, b)
            else:
                target.add_((part @ b).to(y.dtype))
        row, column, done = row + rank * blocks, column + size, done + rank


def _gather(y: Tensor, x: Tensor, pool: LoRAPool, plan: _Gather) -> None:
    hidden = _sampled_dots(x.to(pool.a.dtype), pool.a, plan.a_rows, plan.a_offsets, plan.tokens, 0)
    if plan.weights is not None:
        hidden = hidden.index_select(0, plan.weights)
    sums = torch.embedding_bag(pool.b, plan.b_rows, plan.b_offsets, False, 0, False, hidden, True)[0]
    y.add_(sums.view(y.shape))


def _plan_gather(runs: Sequence[Run], pool: LoRAPool) -> _Gather | None:
    used = [(run, ranks) for run in runs if (ranks := pool.ranks[run.slot])]
    if not used:
        return None
    first, last = used[0][0].start, used[-1][0].stop
    dot_counts = np.zeros(last - first, np.int64)
    bag_sizes = np.zeros((last - first, sum(pool.blocks)), np.int64)
    a_rows, b_rows, weights, done = [], [], [], 0
    for run, ranks in used:
        own_rows, own_weights, own_sizes = _token_pattern(ranks, pool.blocks)
        dot_counts[run.start - first : run.stop - first] = total = sum(ranks)
        bag_sizes[run.start - first : run.stop - first] = own_sizes
        for _ in range(run.start, run.stop):
            a_rows.append(np.arange(total) + run.slot * pool.a_rows)
            b_rows.append(own_rows + run.slot * pool.b_rows)
            weights.append(own_weights + done)
            done += total
    return _Gather(
        slice(first, last),
        torch.from_numpy(np.concatenate(a_rows)),
        torch.from_numpy(dot_counts.cumsum() - dot_counts),
        torch.from_numpy(np.arange(last - first).repeat(dot_counts)),
        torch.from_numpy(np.concatenate(b_rows)),
        torch.from_numpy(np.concatenate([[0], bag_sizes.cumsum()])),
        None if max(pool.blocks) == 1 else torch.from_numpy(np.concatenate(weights)),
    )


@lru_cache(256)
def _token_pattern(
    ranks: Ranks, blocks: tuple[int, ...]
) -> tuple[NDArray[np.int_], NDArray[np.int_], list[int]]:
    """For each block of the output in turn: its rows of B, their dot products, and how many they are."""
    rows, weights, sizes, row, done = [], [], [], 0, 0
    for rank, count in zip(ranks, blocks, strict=True):
        for block in range(count):
            rows.append(row + block + count * np.arange(rank))
            weights.append(done + np.arange(rank))
            sizes.append(rank)
        row, done = row + rank * count, done + rank
    return np.concatenate(rows), np.concatenate(weights), sizes
