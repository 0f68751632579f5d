"""Streams the tensors of unsharded safetensors files through a ring buffer, mostly without copying them.

A tensor is a copy-on-write mapping of the ring, so a model's loader may write to it. If the loader keeps it,
it gets pages of its own before the ring moves on.
"""

import logging
import mmap
import os
import weakref
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy
import torch

from lorahost.checkpoint.huge_pages import prefer_huge_pages
from lorahost.checkpoint.ring_buffer import PeerLost, RingBuffer
from lorahost.checkpoint.safetensors_io import bytes_of
from lorahost.checkpoint.stream_plan import PlacedTensor, StreamPlan
from lorahost.storage import Storage

log = logging.getLogger(__name__)

# A smaller tensor is quicker to copy than to map.
SMALLEST_MAPPED_BYTES = 2**18
# A process may have only so many mappings, and some loaders keep every tensor.
_MOST_MAPPINGS = 64


class SharedRing(NamedTuple):
    """The shared memory of one machine's ranks, and which of them this is."""

    descriptor: int
    rank: int
    ranks: int


class _Lent(NamedTuple):
    """A mapping that may still show the ring, and the first block in it."""

    block: int
    mapping: weakref.ref[memoryview]


class TensorStream:
    """Every tensor of the plan, in order. Each stays valid for as long as it is kept, also after `close`."""

    def __init__(self, storage: Storage, plan: StreamPlan, shared: SharedRing | None = None) -> None:
        self._storage, self._plan = storage, plan
        self._lent: deque[_Lent] = deque()
        self._mappings: weakref.WeakSet[object] = weakref.WeakSet()
        self._ring = (
            RingBuffer(shared.descriptor, storage, plan, shared.rank, shared.ranks)
            if shared
            else self._own_ring(first=0)
        )

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        for placed in self._plan.tensors:
            yield placed.name, self._receive_or_go_alone(placed)

    def close(self) -> None:
        self._take_back(before=self._plan.blocks)
        self._ring.close()

    def _own_ring(self, first: int) -> RingBuffer:
        return RingBuffer(os.memfd_create("lorahost-tensors"), self._storage, self._plan, 0, 1, first)

    def _receive_or_go_alone(self, placed: PlacedTensor) -> torch.Tensor:
        try:
            return self._receive(placed)
        except PeerLost:
            log.warning("Another rank has failed or fallen behind, so this one reads the weights by itself.")
        self._take_back(before=self._plan.blocks)
        shared, self._ring = self._ring, self._own_ring(self._plan.block_at(placed.position))
        shared.close()
        return self._receive(placed)

    def _receive(self, placed: PlacedTensor) -> torch.Tensor:
        span = placed.span
        if (
            self._plan.fits(span)
            and span.size >= SMALLEST_MAPPED_BYTES
            and len(self._mappings) < _MOST_MAPPINGS
        ):
            return self._mapped(placed)
        return self._copied(placed)

    def _mapped(self, placed: PlacedTensor) -> torch.Tensor:
        parts, first = self._plan.parts(placed), self._plan.block_at(placed.position)
        self._advance(first, first + len(parts) - 1)
        for part in parts:
            self._ring.wait_for(part)
        mapping = self._ring.map_privately(placed.position, placed.span.size)
        self._lent.append(_Lent(first, weakref.ref(mapping)))
        self._mappings.add(mapping.obj)
        flat = torch.frombuffer(mapping, dtype=getattr(torch, placed.span.dtype))
        return flat.view(placed.span.shape)

    def _copied(self, placed: PlacedTensor) -> torch.Tensor:
        tensor = torch.empty(placed.span.shape, dtype=getattr(torch, placed.span.dtype), device="cpu")
        prefer_huge_pages(tensor)
        memory = bytes_of(tensor)
        for part in self._plan.parts(placed):
            block, start = self._plan.block_at(part.position), part.position - placed.position
            self._advance(block, block)
            # Unlike a memoryview, numpy lets the fetching threads run while it copies.
            numpy.copyto(numpy.asarray(memory[start : start + part.size]), self._ring.wait_for(part))
        return tensor

    def _advance(self, first: int, last: int) -> None:
        """Makes room for the blocks from `first` to `last`, and releases all that no tensor shows."""
        # A loader's loop still holds the latest tensor, and is about to drop it. Older ones it means to keep.
        latest = self._lent[-1].block if self._lent else 0
        self._take_back(before=max(latest, last + 1 - self._plan.ring_blocks))
        while self._lent and self._lent[0].mapping() is None:
            self._lent.popleft()
        self._ring.release_before(self._lent[0].block if self._lent else first)

    def _take_back(self, before: int) -> None:
        """Gives each tensor that begins in an earlier block its own pages, by writing to all of them."""
        while self._lent and self._lent[0].block < before:
            if (mapping := self._lent.popleft().mapping()) is not None:
                values = numpy.asarray(mapping)
                values[:: mmap.PAGESIZE] |= 0
                values[-1:] |= 0
