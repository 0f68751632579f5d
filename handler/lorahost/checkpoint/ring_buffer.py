"""A ring buffer in shared memory that one machine's ranks fill together, and all read.

The memory is an anonymous file: the ring, then for each rank the first block that it still needs, then a flag
that a rank has left early, then a flag for each block that has arrived. The ranks fetch blocks in turn. No
value is ever written by two ranks but the same one, so there is no lock that a stalled rank could hold.
"""

import mmap
import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

from lorahost.checkpoint.chunks import CONNECTIONS
from lorahost.checkpoint.huge_pages import free_pages, make_huge, map_aligned
from lorahost.checkpoint.stream_plan import Part, StreamPlan
from lorahost.storage import Storage

# How long a rank waits for one block before it leaves the others and reads by itself.
PATIENCE_SECONDS = 60.0
_POLL_SECONDS = 0.004
_CURSOR_BYTES = 8
_LEFT = 2**62


class PeerLost(Exception):
    """Another rank has failed, stalled or never come, so a block may never arrive."""


class RingBuffer:
    """One rank's use of the ring. It owns `descriptor`, and fetches its share of blocks from `first` on."""

    def __init__(
        self, descriptor: int, storage: Storage, plan: StreamPlan, rank: int, ranks: int, first: int = 0
    ) -> None:
        self._descriptor, self._storage, self._plan = descriptor, storage, plan
        self._rank, self._ranks = rank, ranks
        flags = plan.ring_bytes + _CURSOR_BYTES * ranks
        os.ftruncate(descriptor, size := flags + 1 + plan.blocks)
        self._memory = map_aligned(descriptor, 0, size, mmap.MAP_SHARED)
        self._cursors = self._memory[plan.ring_bytes : flags].cast("q")
        self._abandoned, self._arrived = self._memory[flags : flags + 1], self._memory[flags + 1 :]
        self.release_before(first)
        self._is_closed = threading.Event()
        self._own_blocks = (block for block in sorted(plan.reads)[rank::ranks] if block >= first)
        self._choosing = threading.Lock()
        self._failed: list[Future[None]] = []
        self._pool = ThreadPoolExecutor(CONNECTIONS, "tensor")
        for _ in range(min(CONNECTIONS, len(plan.reads))):
            self._pool.submit(self._fetch_blocks).add_done_callback(self._note_failure)

    def release_before(self, block: int) -> None:
        """Lets earlier blocks be overwritten, once the other ranks have released them too."""
        self._cursors[self._rank] = block

    def wait_for(self, part: Part) -> memoryview:
        """The part's memory, which stays as it is until its block is released."""
        block, deadline = self._plan.block_at(part.position), time.monotonic() + PATIENCE_SECONDS
        while not self._arrived[block]:
            if self._failed:
                self._failed[0].result()
            if self._abandoned[0] or (self._ranks > 1 and time.monotonic() > deadline):
                raise PeerLost
            time.sleep(_POLL_SECONDS)
        return self._view(part)

    def map_privately(self, position: int, size: int) -> memoryview:
        """A copy-on-write mapping of those bytes."""
        return map_aligned(self._descriptor, position % self._plan.ring_bytes, size, mmap.MAP_PRIVATE)

    def close(self) -> None:
        """Releases every block. The last rank to leave frees the memory, which other processes keep open."""
        self._is_closed.set()
        if not all(self._arrived[block] for block in self._plan.reads):
            self._abandoned[0] = 1
        self._pool.shutdown()
        self.release_before(_LEFT)
        if min(self._cursors) == _LEFT:
            free_pages(self._memory[: self._plan.ring_bytes])
        os.close(self._descriptor)

    def _fetch_blocks(self) -> None:
        while (block := self._next_block()) is not None:
            # Unless an earlier lap has used this part of the ring.
            if not any(self._arrived[block % self._plan.ring_blocks : block : self._plan.ring_blocks]):
                make_huge(self._view(Part(block * self._plan.block_bytes, self._plan.block_bytes)))
            for read in self._plan.reads[block]:
                targets = [self._view(part) for part in read.parts]
                self._storage.read_scattered(read.file.name, targets, read.offset, read.file.version)
            self._arrived[block] = 1

    def _next_block(self) -> int | None:
        """Waits until the ring has room for this rank's next block. None if there is no more to fetch."""
        with self._choosing:
            block = next(self._own_blocks, None)
            while block is not None and not (self._is_closed.is_set() or self._failed or self._abandoned[0]):
                if block < min(self._cursors) + self._plan.ring_blocks:
                    return block
                time.sleep(_POLL_SECONDS)
            return None

    def _note_failure(self, fetching: Future[None]) -> None:
        if fetching.exception():
            self._failed.append(fetching)

    def _view(self, part: Part) -> memoryview:
        start = part.position % self._plan.ring_bytes
        return self._memory[start : start + part.size]
