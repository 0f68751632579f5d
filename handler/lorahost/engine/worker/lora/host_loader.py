"""Reads a prepared adapter into host memory, in a thread beside the engine's."""

import ctypes
import errno
import json
import mmap
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from io import BufferedReader
from pathlib import Path

import numpy as np
import torch
import xxhash

from lorahost.adapter_features import Feature
from lorahost.adapters.checksums import Checksums
from lorahost.adapters.prepared import Summary, open_prepared
from lorahost.checkpoint.huge_pages import prefer_huge_pages
from lorahost.checkpoint.safetensors_io import DTYPES, MAX_HEADER_BYTES, TensorSpan, runs_of
from lorahost.engine.interface import DamagedFile
from lorahost.engine.worker.lora.adapted_model import AdaptedModel
from lorahost.engine.worker.lora.context import AnyAdaptedLayer, ModuleTensors
from lorahost.errors import StorageError

# No lower, as the engine waits whenever this thread is pre-empted while it holds the GIL.
_NICENESS = 5
# Small enough to stay in the processor's cache from being read to being packed.
_RUN_BYTES = 2**21

# Gives a file's next bytes, or fewer at its end.
_Read = Callable[[int], memoryview]


@dataclass
class HostAdapter:
    """An adapter in a worker's host memory, packed for each layer that it changes."""

    vocab_size: int
    features: frozenset[Feature] = frozenset()
    packed: dict[AnyAdaptedLayer, object] = field(default_factory=dict)


def lower_thread_priority(device: torch.device) -> None:
    """Gives the calling thread a low priority, and no OpenMP team to rival the engine's."""
    # The engine may be bound to fewer cores than the process that started it.
    os.sched_setaffinity(0, os.sched_getaffinity(0) | os.sched_getaffinity(os.getppid()))
    os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), max(_NICENESS, os.nice(0)))
    # The first call makes torch size this thread's team, so it must come before ours.
    torch.get_num_threads()
    ctypes.CDLL(torch._C.__file__).omp_set_num_threads(1)
    if device.type == "cuda":
        torch.cuda.set_device(device)


class ReceivedFile:
    """A prepared adapter as node 0 sends it to this worker. It touches no disk."""

    def __init__(self, size: int) -> None:
        self._data: mmap.mmap | None = None
        self._position = 0
        # Raised by `read`, as an exception in answer to a piece would be taken for a bug.
        with suppress(OSError):
            self._data = _allocate(size)

    def write(self, offset: int, piece: bytes) -> None:
        if self._data is not None:
            self._data[offset : offset + len(piece)] = piece

    def read(self, size: int) -> memoryview:
        """The next bytes, or fewer at its end."""
        if self._data is None:
            raise MemoryError
        start, self._position = self._position, self._position + size
        return memoryview(self._data)[start : self._position]


def read_into_host(
    source: str | ReceivedFile, checksums: Checksums | None, model: AdaptedModel
) -> HostAdapter:
    """Reads from a path, or from what has been received. Without `checksums`, the path names the digest.

    Each layer is packed as soon as its tensors are in, so memory never holds the whole file beside them.
    """
    with _opened(source) as read:
        checksums = checksums or _checksums_by_digest(source)
        summary, spans = _read_header(read, checksums)
        # Other pipeline stages hold the modules that are not found; registration checked that one does.
        layers = {key: model.layers.get(key.partition(":")[0], ()) for key in spans}
        missing = Counter(layer for own in layers.values() for layer in own)
        members: dict[AnyAdaptedLayer, dict[str, ModuleTensors]] = defaultdict(lambda: defaultdict(dict))
        packed, hasher = {}, xxhash.xxh3_128()
        for run in runs_of(spans, _RUN_BYTES):
            if len(data := read(run.size)) < run.size:
                raise DamagedFile
            hasher.update(data)
            for key, tensor in run.views(data).items():
                module, _, part = key.partition(":")
                for layer in layers[key]:
                    members[layer][module][part] = tensor
                    missing[layer] -= 1
                    if not missing[layer]:
                        packed[layer] = layer.pack(members.pop(layer))
        if read(1) or hasher.hexdigest() != checksums.tensors:
            raise DamagedFile
    return HostAdapter(summary.vocab_size, frozenset(summary.features), packed)


def _read_header(read: _Read, checksums: Checksums) -> tuple[Summary, dict[str, TensorSpan]]:
    length = bytes(read(8))
    text = bytes(read(min(int.from_bytes(length, "little"), MAX_HEADER_BYTES)))
    if xxhash.xxh3_128_hexdigest(length + text) != checksums.header:
        raise DamagedFile
    header = json.loads(text)
    summary = Summary.model_validate_json(header.pop("__metadata__")["lorahost"])
    spans = {}
    for key, item in sorted(header.items(), key=lambda pair: pair[1]["data_offsets"]):
        begin, end = item["data_offsets"]
        spans[key] = TensorSpan(DTYPES[item["dtype"]][0], item["shape"], begin, end - begin)
    return summary, spans


def _checksums_by_digest(source: str | ReceivedFile) -> Checksums:
    """For a step that needs an adapter which the server has not asked to be read."""
    if isinstance(source, str):
        with suppress(StorageError):
            if (prepared := open_prepared(Path(source))).digest == Path(source).stem:
                return prepared.checksums
    raise DamagedFile


@contextmanager
def _opened(source: str | ReceivedFile) -> Iterator[_Read]:
    if isinstance(source, ReceivedFile):
        yield source.read
        return
    try:
        with open(source, "rb") as file:
            yield partial(_read, file)
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise
        raise DamagedFile from None


def _read(file: BufferedReader, size: int) -> memoryview:
    """Copies the next bytes into memory, so that nothing done to the file later can reach the engine."""
    data = np.empty(size, np.uint8).data
    return data[: file.readinto(data)]


def _allocate(size: int) -> mmap.mmap:
    data = mmap.mmap(-1, size or 1, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    prefer_huge_pages(torch.frombuffer(data, dtype=torch.uint8))
    return data
