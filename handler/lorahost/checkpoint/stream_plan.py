"""Where each tensor of unsharded safetensors files lies in a ring buffer, and which reads put it there.

A position counts bytes through all laps of the ring. One thread fills one block of positions at a time.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lorahost.checkpoint.safetensors_io import TensorSpan

BLOCK_BYTES = 8 * 2**20
# Each rank's share of the ring: 256 MiB.
BLOCKS_FOR_A_RANK = 32
_ALIGNMENT = 64


class WeightsFile(NamedTuple):
    """A safetensors file and its tensors, in the file's order. With a `version`, no other one is read."""

    name: str
    version: str | None
    tensors: dict[str, TensorSpan]


class PlacedTensor(NamedTuple):
    """A tensor, and the position of its first byte."""

    name: str
    span: TensorSpan
    position: int


class Part(NamedTuple):
    """The positions of as much of one tensor as lies in one block."""

    position: int
    size: int


@dataclass
class RangeRead:
    """Consecutive bytes of one file, and the parts that they fill."""

    file: WeightsFile
    offset: int
    parts: list[Part] = field(default_factory=list)


class StreamPlan:
    """The same for every rank that is given the same files and number of blocks in the ring."""

    def __init__(
        self, files: Sequence[WeightsFile], ring_blocks: int, block_bytes: int = BLOCK_BYTES
    ) -> None:
        self.ring_blocks, self.block_bytes = ring_blocks, block_bytes
        self.ring_bytes = ring_blocks * block_bytes
        self.tensors: list[PlacedTensor] = []
        self.reads: dict[int, list[RangeRead]] = defaultdict(list)
        position = 0
        for file in files:
            for name, span in file.tensors.items():
                position += -position % _ALIGNMENT
                if self.fits(span) and position % self.ring_bytes + span.size > self.ring_bytes:
                    position += -position % self.ring_bytes
                self.tensors.append(tensor := PlacedTensor(name, span, position))
                self._add_reads(file, tensor)
                position += span.size
        self.blocks = position // block_bytes + 1

    def fits(self, span: TensorSpan) -> bool:
        """Whether the ring holds the tensor in one piece. A larger one would leave no room to read ahead."""
        return span.size <= self.ring_bytes // 2

    def block_at(self, position: int) -> int:
        return position // self.block_bytes

    def parts(self, tensor: PlacedTensor) -> list[Part]:
        parts, position, end = [], tensor.position, tensor.position + tensor.span.size
        while position < end:
            size = min(end - position, self.block_bytes - position % self.block_bytes)
            parts.append(Part(position, size))
            position += size
        return parts

    def _add_reads(self, file: WeightsFile, tensor: PlacedTensor) -> None:
        for part in self.parts(tensor):
            reads = self.reads[self.block_at(part.position)]
            if not reads or reads[-1].file is not file:
                reads.append(RangeRead(file, tensor.span.offset + part.position - tensor.position))
            reads[-1].parts.append(part)
