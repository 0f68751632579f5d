"""Streams the tensors of unsharded safetensors files, reading ahead within a bounded amount of memory."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from lorahost.checkpoint.chunks import CONNECTIONS
from lorahost.checkpoint.destinations import prefer_huge_pages
from lorahost.checkpoint.safetensors_io import bytes_of, read_header
from lorahost.storage import Storage

_AHEAD_BYTES = 256 * 2**20
_RANGE_BYTES = 8 * 2**20

_Pending = tuple[str, torch.Tensor, list[Future[None]]]


def stream_tensors(storage: Storage, files: Iterable[str]) -> Iterator[tuple[str, torch.Tensor]]:
    pending: deque[_Pending] = deque()
    ahead = 0
    pool = ThreadPoolExecutor(CONNECTIONS, "tensor")
    try:
        for file in files:
            for name, span in read_header(storage, file).tensors.items():
                while pending and ahead + span.size > _AHEAD_BYTES:
                    ahead -= pending[0][1].nbytes
                    yield _arrived(pending.popleft())
                tensor = torch.empty(span.shape, dtype=getattr(torch, span.dtype), device="cpu")
                prefer_huge_pages(tensor)
                memory = bytes_of(tensor)
                reads = [
                    pool.submit(storage.read_into, file, memory[at : at + _RANGE_BYTES], span.offset + at)
                    for at in range(0, span.size, _RANGE_BYTES)
                ]
                pending.append((name, tensor, reads))
                ahead += span.size
        while pending:
            yield _arrived(pending.popleft())
    finally:
        pool.shutdown(cancel_futures=True)


def _arrived(item: _Pending) -> tuple[str, torch.Tensor]:
    name, tensor, reads = item
    for read in reads:
        read.result()
    return name, tensor
