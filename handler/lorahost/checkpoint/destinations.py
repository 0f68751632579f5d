"""Where chunks land: straight in parameter memory, or on a GPU through a pool of pinned buffers."""

import queue
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Protocol

import torch

from lorahost.checkpoint.huge_pages import prefer_huge_pages_for_model
from lorahost.checkpoint.manifest import Chunk
from lorahost.checkpoint.safetensors_io import bytes_of


class InPlace:
    """A destination on the CPU, where chunks are read straight into the parameters."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._memory = {name: bytes_of(tensor) for name, tensor in tensors.items()}
        prefer_huge_pages_for_model(tensors.values())

    @contextmanager
    def receive(self, chunk: Chunk) -> Iterator[Sequence[memoryview]]:
        yield [self._memory[name][start : start + size] for name, start, size in chunk.segments]

    def finish(self) -> None:
        self._memory.clear()


class Device(Protocol):
    """The calls that copying to a GPU needs, so that tests can stand in for one."""

    def pinned_buffer(self, size: int) -> torch.Tensor: ...

    def start_copies(self, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> Callable[[], None]:
        """Starts copying each (target, source). The result blocks until they are done."""


class Cuda:
    """A GPU, with a stream of its own for the copies."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        # Constructors may still be filling these parameters on the default stream.
        self._stream.wait_stream(torch.cuda.current_stream(device))

    def pinned_buffer(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def start_copies(self, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> Callable[[], None]:
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
            wait: Callable[[], None] = self._stream.record_event().synchronize
        return wait


class ThroughPinnedPool:
    """A destination on a GPU, reached through pinned buffers. Each is reused once its copies are done."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], device: Device, buffers: int, size: int) -> None:
        self._memory = {name: tensor.detach().view(-1).view(torch.uint8) for name, tensor in tensors.items()}
        self._device = device
        self._pool: queue.SimpleQueue[tuple[torch.Tensor, Callable[[], None] | None]] = queue.SimpleQueue()
        for _ in range(buffers):
            self._pool.put((device.pinned_buffer(size), None))

    @contextmanager
    def receive(self, chunk: Chunk) -> Iterator[Sequence[memoryview]]:
        buffer, wait = self._pool.get()
        try:
            if wait:
                wait()
            yield [bytes_of(buffer)[: chunk.size]]
            sources = buffer[: chunk.size].split([segment.size for segment in chunk.segments])  # type: ignore[no-untyped-call]
            targets = [self._memory[name][start : start + size] for name, start, size in chunk.segments]
            wait = self._device.start_copies(list(zip(targets, sources, strict=True)))
        finally:
            self._pool.put((buffer, wait))

    def finish(self) -> None:
        while not self._pool.empty():
            _, wait = self._pool.get()
            if wait:
                wait()
