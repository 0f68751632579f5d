"""A worker's reading of a prepared file, for layers that keep what they are given."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from lorahost.adapters.prepared import write_prepared
from lorahost.engine.interface import DamagedFile
from lorahost.engine.worker.lora.host_loader import ReceivedFile, read_into_host


class Layer:
    def pack(self, modules):
        return {f"{name}:{part}": tensor for name, own in modules.items() for part, tensor in own.items()}


FUSED, COPY = Layer(), Layer()
MODEL = SimpleNamespace(layers={"q": [FUSED], "v": [FUSED, COPY]})


@pytest.fixture
def prepared(tmp_path):
    """Its types keep a layer's tensors apart, and one module is another pipeline stage's."""
    parts = {
        name: {"a": torch.randn(8, 50_001), "b": torch.randn(3, 8).bfloat16()} for name in ("q", "other", "v")
    }
    return write_prepared(
        tmp_path / "file", parts, base="", base_vocab_size=9, vocab_size=9, files={"f": b"1"}
    )


def from_disk(prepared):
    return read_into_host(str(prepared.path), prepared.checksums, MODEL)


def from_node_0(prepared):
    received = ReceivedFile(len(content := prepared.path.read_bytes()))
    received.write(0, content)
    return read_into_host(received, prepared.checksums, MODEL)


def by_digest(prepared):
    path = prepared.path.with_name(f"{prepared.digest}.safetensors")
    path.write_bytes(prepared.path.read_bytes())
    return read_into_host(str(path), None, MODEL)


@pytest.mark.parametrize("read", [from_disk, from_node_0, by_digest])
def test_each_layer_is_packed_with_all_its_tensors(read, prepared):
    stored, packed = load_file(prepared.path), read(prepared).packed
    assert set(packed[FUSED]) == {"q:a", "q:b", "v:a", "v:b"} and set(packed[COPY]) == {"v:a", "v:b"}
    assert all(torch.equal(tensor, stored[key]) for own in packed.values() for key, tensor in own.items())


@pytest.mark.parametrize("read", [from_disk, from_node_0, by_digest])
def test_damage_is_noticed_wherever_it_lies(read, prepared):
    content, body = prepared.path.read_bytes(), len(prepared.header().raw)
    places = (0, 7, 8, body - 1, body, len(content) // 2, len(content) - 1)
    flipped = (content[:place] + bytes([content[place] ^ 64]) + content[place + 1 :] for place in places)
    for damaged in (*flipped, *(content[:place] for place in places), content + b"0"):
        prepared.path.write_bytes(damaged)
        with pytest.raises(DamagedFile):
            read(prepared)


def test_a_file_that_is_gone_counts_as_damaged(prepared):
    prepared.path.unlink()
    with pytest.raises(DamagedFile):
        from_disk(prepared)
