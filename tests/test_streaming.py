"""Unsharded files through the ring buffer. Threads stand in for one machine's ranks."""

import mmap
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from lorahost.checkpoint import ring_buffer, streaming
from lorahost.checkpoint.model_files import open_model
from lorahost.checkpoint.safetensors_io import read_header
from lorahost.checkpoint.stream_plan import BLOCK_BYTES, StreamPlan, WeightsFile
from lorahost.checkpoint.streaming import SharedRing, TensorStream
from lorahost.engine.worker_env import WeightsLocation, WorkerEnv
from lorahost.errors import StorageError
from lorahost.settings import Settings
from lorahost.startup import weights_location
from lorahost.storage.folder import FolderStorage
from tests.support.server import together, upload

BLOCK = mmap.PAGESIZE
TYPES = [torch.uint8, torch.int16, torch.int64]


@pytest.fixture(scope="module", autouse=True)
def small_and_quick():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streaming, "SMALLEST_MAPPED_BYTES", 100)
        patch.setattr(ring_buffer, "_POLL_SECONDS", 0.0005)
        patch.setattr(ring_buffer, "CONNECTIONS", 3)
        yield


class Checkpoint(FolderStorage):
    """Files of random tensors, given as (elements, type), and the ranks that share a ring to read them."""

    def __init__(self, folder, files, ranks, ring_blocks=4):
        super().__init__(folder)
        self.expected, self.fetched, self.ranks, listed = {}, [], ranks, []
        for file, tensors in enumerate(files):
            made = {f"{file}.{n}": torch.randint(99, (size,), dtype=t) for n, (size, t) in enumerate(tensors)}
            save_file(made, folder / str(file))
            self.expected |= load_file(folder / str(file))
            listed.append(WeightsFile(str(file), None, read_header(FolderStorage(folder), str(file)).tensors))
        self.plan, self.memory = StreamPlan(listed, ring_blocks, BLOCK), os.memfd_create("test")

    def read_scattered(self, name, targets, offset=0, version=None):
        self.fetched.append(sum(map(len, targets)))
        super().read_scattered(name, targets, offset, version)

    def stream(self, rank, storage=None):
        shared = SharedRing(os.dup(self.memory), rank, self.ranks)
        return closing(TensorStream(storage or self, self.plan, shared))

    def load(self, rank):
        """Rank 0 copies each tensor as it comes. Rank 1 keeps them all. Rank 2 also writes to them."""
        with self.stream(rank) as stream:
            use = [torch.clone, lambda tensor: tensor[:], lambda tensor: tensor.add_(1)][rank]
            found = {name: use(tensor) for name, tensor in stream}
        return {name: tensor - (rank == 2) * 1 for name, tensor in found.items()}

    def assert_whole(self, found):
        torch.testing.assert_close(found, self.expected, atol=0, rtol=0)

    def close(self):
        os.close(self.memory)


@pytest.fixture
def pair(tmp_path):
    with closing(Checkpoint(tmp_path, [[(BLOCK + 5, torch.uint8)] * 20], ranks=2)) as checkpoint:
        yield checkpoint


@settings(max_examples=40)
@given(
    files=st.lists(
        st.lists(st.tuples(st.integers(0, 3 * BLOCK), st.sampled_from(TYPES)), min_size=1, max_size=8),
        min_size=1,
        max_size=3,
    ),
    ranks=st.integers(1, 3),
    ring_blocks=st.integers(2, 9),
)
def test_every_rank_gets_every_tensor_and_each_byte_is_fetched_once(
    files, ranks, ring_blocks, tmp_path_factory
):
    with closing(Checkpoint(tmp_path_factory.mktemp("files"), files, ranks, ring_blocks)) as checkpoint:
        for found in together(checkpoint.load, range(ranks)):
            checkpoint.assert_whole(found)
        assert sum(checkpoint.fetched) == sum(tensor.nbytes for tensor in checkpoint.expected.values())
        # The ring and a page of flags, of which only the flags are left.
        status = os.fstat(checkpoint.memory)
        assert status.st_size <= (ring_blocks + 1) * BLOCK and status.st_blocks * 512 <= BLOCK


def test_a_loader_that_keeps_every_tensor_does_not_run_out_of_mappings(tmp_path):
    with closing(Checkpoint(tmp_path, [[(200, torch.uint8)] * 500], ranks=1)) as checkpoint:
        with checkpoint.stream(0) as stream:
            kept = dict(stream)
        assert 0 < Path("/proc/self/maps").read_text().count(f" {os.fstat(checkpoint.memory).st_ino} ") < 100
        checkpoint.assert_whole(kept)


def test_a_rank_that_never_comes_is_not_waited_for(pair, monkeypatch, caplog):
    monkeypatch.setattr(ring_buffer, "PATIENCE_SECONDS", 0.05)
    pair.assert_whole(pair.load(0))
    assert "reads the weights by itself" in caplog.text


def test_a_stalled_rank_is_left_behind_with_its_tensor_intact(pair, monkeypatch):
    monkeypatch.setattr(ring_buffer, "PATIENCE_SECONDS", 0.2)
    with pair.stream(1) as stream, ThreadPoolExecutor() as pool:
        other, tensors = pool.submit(pair.load, 0), iter(stream)
        held = [next(tensors) for _ in range(3)]
        pair.assert_whole(other.result())
        pair.assert_whole(dict([*held, *tensors]))


def test_a_rank_whose_read_fails_says_why_and_the_other_goes_on_at_once(pair, monkeypatch, tmp_path):
    monkeypatch.setattr(ring_buffer, "PATIENCE_SECONDS", threading.TIMEOUT_MAX)
    with ThreadPoolExecutor() as pool:
        other = pool.submit(pair.load, 0)
        absent = FolderStorage(tmp_path / "absent")
        with pytest.raises(StorageError, match="does not exist"), pair.stream(1, absent) as stream:
            list(stream)
        pair.assert_whole(other.result())


def test_a_file_that_is_replaced_after_its_header_was_read_is_refused(tiny, prefix, tmp_path):
    model = open_model(Settings(folder=tmp_path, model_id=upload(tiny("llama"), prefix)))
    plan = StreamPlan(model.files_to_stream(tmp_path), 2)
    model.streamed_from.write("model.safetensors", bytes(model.weight_bytes))
    stream = TensorStream(model.streamed_from, plan)
    with closing(stream), pytest.raises(StorageError, match="changed while it was read"):
        list(stream)


@pytest.mark.parametrize(("budget", "blocks"), [(2**40, 6 * 32), (10 * BLOCK_BYTES, 10), (0, 2)])
def test_the_ranks_of_all_engines_share_one_ring_that_fits_in_memory(
    budget, blocks, tiny, prefix, tmp_path, monkeypatch
):
    monkeypatch.setattr(weights_location, "shared_memory_budget", lambda: budget)
    model = open_model(Settings(folder=tmp_path, model_id=upload(tiny("llama"), prefix)))
    env = WorkerEnv(work=tmp_path, server=0, engines=3)
    with weights_location.publish_weights(model, tmp_path, env, None, 2):
        weights = WeightsLocation.model_validate_json(env.weights_file.read_bytes())
    assert weights.ring_blocks == blocks
    assert [env.claim_rank(weights.ranks) for _ in range(7)] == [*range(6), None]
