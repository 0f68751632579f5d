"""The manifest, and the ways from chunks to memory."""

import json
import os
import threading
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lorahost.checkpoint.chunks import read_chunks, write_chunks
from lorahost.checkpoint.destinations import InPlace, ThroughPinnedPool
from lorahost.checkpoint.manifest import (
    MANIFEST,
    Manifest,
    RankManifest,
    StoredTensor,
    chunk_name,
    cut_into_chunks,
    parse_manifest,
)
from lorahost.checkpoint.prefetch import PrefetchedChunks, create_shared_memory
from lorahost.errors import CheckpointError
from lorahost.storage import open_storage, s3
from tests.adapters.test_parsers import JSON
from tests.support.stand_ins import FaultyS3

CHUNK = 4096
STORED = json.loads((Path(__file__).parent / "stored/shards-1" / MANIFEST).read_text())
TENSORS = {
    "wide": torch.arange(30_000.0).view(100, 300),
    "scalar": torch.tensor(3.0, dtype=torch.bfloat16),
    "packed": torch.arange(2_001, dtype=torch.int32),
}


def write(store):
    stored = tuple(
        StoredTensor(name=name, dtype=str(tensor.dtype).removeprefix("torch."), shape=tensor.shape)
        for name, tensor in TENSORS.items()
    )
    data = b"".join(tensor.view(-1).view(torch.uint8).numpy().tobytes() for tensor in TENSORS.values())
    chunks = ((chunk_name(0, 0, at // CHUNK), data[at : at + CHUNK]) for at in range(0, len(data), CHUNK))
    rank = RankManifest(pp=0, tp=0, tensors=stored, checksums=write_chunks(store, chunks, lambda _: None))
    return Manifest(**STORED | {"tensor_parallel": 1, "chunk_size": CHUNK, "ranks": [rank]})


def assert_loads(store, manifest, destination=InPlace, ahead=None):
    targets = {name: torch.zeros_like(tensor) for name, tensor in TENSORS.items()}
    into = destination(targets)
    read_chunks(store, manifest, manifest.all_chunks(), into, ahead)
    into.finish()
    torch.testing.assert_close(targets, TENSORS, atol=0, rtol=0)


class LateDevice:
    """Copies only when waited for, which is the latest that a real one may."""

    def __init__(self):
        self.buffers = 0

    def pinned_buffer(self, size):
        self.buffers += 1
        return torch.empty(size, dtype=torch.uint8)

    def start_copies(self, pairs):
        def wait():
            while pairs:
                target, source = pairs.pop()
                target.copy_(source)

        return wait


def test_a_pinned_buffer_is_reused_only_after_its_copies(tmp_path):
    store, device = open_storage(str(tmp_path)), LateDevice()
    manifest = write(store)
    assert_loads(store, manifest, lambda targets: ThroughPinnedPool(targets, device, 2, CHUNK))
    assert device.buffers == 2 < len(manifest.all_chunks())

    (tmp_path / chunk_name(0, 0, 7)).write_bytes(bytes(CHUNK))
    with pytest.raises(CheckpointError, match=r"7\.chunk is damaged"):
        assert_loads(store, manifest, lambda targets: ThroughPinnedPool(targets, device, 1, CHUNK))


def test_a_stalled_chunk_holds_up_no_other_and_is_read_again(prefix, monkeypatch):
    manifest = write(open_storage(prefix))
    count, others_done = len(manifest.all_chunks()), threading.Event()
    with FaultyS3() as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        monkeypatch.setattr(s3, "_clients", {})
        monkeypatch.setattr(s3, "READ_TIMEOUT", 1)

        def fault(_, path):
            if len({path for _, path in proxy.seen}) == count:
                others_done.set()
            return "stall" if path.endswith("/0.chunk") and not others_done.is_set() else None

        proxy.fault = fault
        assert_loads(open_storage(prefix), manifest)
    assert sum(path.endswith("/0.chunk") for _, path in proxy.seen) > 1


def test_chunks_fetched_ahead_are_used_only_if_whole(tmp_path):
    store = open_storage(str(tmp_path))
    manifest, (descriptor, path) = write(store), create_shared_memory()
    first, second = (tmp_path / chunk_name(0, 0, index) for index in range(2))
    whole = second.read_bytes()
    second.write_bytes(bytes(CHUNK))
    PrefetchedChunks(descriptor, manifest).fill(store, budget=5 * CHUNK)
    first.unlink(), second.write_bytes(whole)
    assert_loads(store, manifest, ahead=PrefetchedChunks.take_over(path, manifest))
    # All but the page of flags has been given back.
    assert os.fstat(descriptor).st_blocks * 512 <= 4096


@given(st.lists(st.integers(0, 3 * CHUNK), max_size=6))
def test_chunks_cover_each_byte_once_in_order(sizes):
    tensors = tuple(StoredTensor(name=str(n), dtype="uint8", shape=(size,)) for n, size in enumerate(sizes))
    chunks = list(cut_into_chunks(tensors, CHUNK))
    covered = [
        (int(name), at)
        for chunk in chunks
        for name, start, size in chunk
        for at in range(start, start + size)
    ]
    assert covered == [(n, at) for n, size in enumerate(sizes) for at in range(size)]
    assert all(sum(segment.size for segment in chunk) == CHUNK for chunk in chunks[:-1])


@given(data=st.data(), value=JSON)
def test_any_field_of_a_manifest_is_consistent_or_refused(data, value):
    described = json.loads(json.dumps(STORED))
    owner = data.draw(
        st.sampled_from([described, described["ranks"][0], described["ranks"][0]["tensors"][0]])
    )
    owner[data.draw(st.sampled_from(sorted(owner)))] = value
    with suppress(CheckpointError):
        manifest = parse_manifest(json.dumps(described).encode())
        assert sum(chunk.size for chunk in manifest.all_chunks()) == manifest.size
