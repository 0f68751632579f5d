"""The bytes of a prepared file, and the short cuts between a source and those bytes."""

import hashlib
import json
import os
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save

from lorahost.adapters import prepared_file
from lorahost.adapters.prepared import open_prepared, write_prepared
from lorahost.errors import AdapterRefused, StorageError
from lorahost.preparer.convert import tensor_io
from tests.support.models import edit_json
from tests.support.zoo_peft import CONFIG, WEIGHTS

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def test_the_bytes_are_those_of_the_safetensors_library(tmp_path):
    generator, types = torch.Generator().manual_seed(0), (*FLOATS, torch.int64, torch.int32, torch.uint8)
    # The names sort and are escaped in every way.
    names = [f'{"aZé.:😀"[number % 6]}{number}\n"\x01\x7f' for number in range(1500)]
    tensors = {
        name: (100 * torch.rand(number % 5, 3, generator=generator)).to(types[number % 7 % 6]).T
        for number, name in enumerate(names)
    } | {"large": torch.rand(2**20 + 1, generator=generator)}
    metadata = {"lorahost": '{"é":"\\"}'}
    expected = save({key: tensor.contiguous() for key, tensor in tensors.items()}, metadata)
    hasher = prepared_file.write_hashed(tmp_path / "file", tensors, metadata)
    assert (tmp_path / "file").read_bytes() == expected
    assert hasher.digest == hashlib.sha256(expected).hexdigest()


@pytest.mark.parametrize("given", FLOATS)
@pytest.mark.parametrize(
    ("values", "narrowest"),
    [
        ([4, 1], torch.bfloat16),
        ([4, 1 + 2**-10], torch.float16),
        ([4 + 2**-8, 1], torch.float16),
        ([4, 1 + 2**-20], torch.float32),
        ([4 + 2**-20, 1], torch.float32),
        ([2**20 + 2**10, 1], torch.float32),
    ],
)
def test_a_tensor_gets_the_narrowest_type_that_holds_it(values, narrowest, given, tmp_path):
    exact = torch.tensor(values, dtype=torch.float32)[:, None]
    tensor = exact.to(given) if torch.equal(exact.to(given).float(), exact) else exact
    prepared = write_prepared(
        tmp_path / "file", {"m": {"b": tensor}}, base="", base_vocab_size=1, vocab_size=1, files={"f": b"1"}
    )
    stored = load_file(prepared.path)["m:b"]
    assert stored.dtype == narrowest and torch.equal(stored.float(), exact)
    assert open_prepared(prepared.path) == prepared


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("scaling", [1, 2, 0.5, 3, 2**20])
def test_scaling_is_done_in_float32_and_once_even_for_shared_tensors(scaling, dtype, adapter, prepare):
    tensors = {key: tensor.to(dtype) for key, tensor in load_file(adapter / WEIGHTS).items()}
    first, second = [key for key in tensors if "o_proj.lora_B" in key][:2]
    tensors[first][0, 0] = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
    tensors[second] = tensors[first]
    (adapter / WEIGHTS).unlink()
    torch.save(tensors, adapter / "adapter_model.bin")
    edit_json(adapter / CONFIG, lora_alpha=scaling * tensors[first].shape[1])
    stored = load_file(prepare(adapter).prepared.path)
    for key in (first, second):
        name = key.removeprefix("base_model.model.").replace(".lora_B.weight", ":b")
        assert torch.equal(stored[name].float(), tensors[first].float() * scaling)


@pytest.mark.parametrize("largest_on_heap", [0, 2**30])
def test_tensors_are_read_across_runs_and_from_odd_offsets(largest_on_heap, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_io, "_LARGEST_ON_HEAP", largest_on_heap)
    tensors = {
        "odd": torch.ones(3).to(torch.float8_e4m3fn),
        "after": torch.rand(5),
        "empty": torch.zeros(0, 2),
        **{f"large{number}": torch.rand(3, 2**18 + 1) for number in range(3)},
    }
    header, data = {}, b""
    for key, tensor in tensors.items():
        offsets = [len(data), len(data := data + tensor.flatten().view(torch.uint8).numpy().tobytes())]
        dtype = "F8_E4M3" if key == "odd" else "F32"
        header[key] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    (tmp_path / WEIGHTS).write_bytes(len(text).to_bytes(8, "little") + text + data)
    read = tensor_io.read_weights(tmp_path / WEIGHTS, len(data))
    assert all(torch.equal(read[key], tensors[key].float()) for key in tensors)
    assert not any(tensor.data_ptr() % 4 for tensor in read.values())
    with pytest.raises(AdapterRefused, match="max_adapter_size"):
        tensor_io.read_weights(tmp_path / WEIGHTS, len(data) - 1)
    with (tmp_path / WEIGHTS).open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(torch.tensor([torch.inf]).numpy().tobytes())
    with pytest.raises(AdapterRefused, match="'large2' holds NaN or infinity"):
        tensor_io.read_weights(tmp_path / WEIGHTS, len(data))


@pytest.mark.parametrize("change", ["rewritten", "cut", "removed"])
def test_a_folder_that_changes_while_it_is_read_is_an_error_to_try_again(
    change, adapter, prepare, monkeypatch
):
    weights, read_header = adapter / WEIGHTS, tensor_io.read_header
    os.utime(weights, (0, 0))

    def change_after_the_header(*arguments):
        header, content = read_header(*arguments), weights.read_bytes()
        if change == "removed":
            weights.unlink()
        else:
            weights.write_bytes(content[:-4] + (bytes(4) if change == "rewritten" else b""))
        return header

    monkeypatch.setattr(tensor_io, "read_header", change_after_the_header)
    with pytest.raises(StorageError, match=f"^mine/{WEIGHTS} changed while it was read") as caught:
        prepare(adapter, label="mine")
    assert caught.value.is_transient


def test_preparing_leaves_the_source_as_it_was(adapter, prepare):
    before = (adapter / WEIGHTS).read_bytes()
    edit_json(adapter / CONFIG, lora_alpha=5)
    first, second = (prepare(adapter).prepared for _ in range(2))
    assert replace(first, path=second.path) == second and (adapter / WEIGHTS).read_bytes() == before
