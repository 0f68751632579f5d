"""Folders that pass the offline checks. Deploying never loads weights, so these hold none worth loading."""

import json

import numpy as np
from safetensors.numpy import save_file

from lorahost.checkpoint.manifest import MANIFEST, Manifest


def plain(folder, properties=""):
    _small_files(folder, properties)
    save_file({"weight": np.ones((8, 8), np.float32)}, folder / "model.safetensors")
    return folder


def sharded(folder, degree=1, *, chunks=2, chunk_size=4096):
    """Chunks are sparse files, so a huge model costs no disk."""
    _small_files(folder, "option.load_format=sagemaker_fast_model_loader\n")
    tensors = [{"name": "weight", "dtype": "float32", "shape": [chunks, chunk_size // 4]}]
    manifest = Manifest(
        written_by="tests",
        tensor_parallel=degree,
        pipeline_parallel=1,
        dtype="float32",
        quantization_config=None,
        made_on="cpu",
        portable=True,
        chunk_size=chunk_size,
        ranks=[{"pp": 0, "tp": tp, "tensors": tensors, "checksums": ["0"] * chunks} for tp in range(degree)],
    )
    for chunk in manifest.all_chunks():
        (folder / chunk.name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / chunk.name).open("wb") as file:
            file.write(chunk.name.encode())
            file.truncate(chunk.size)
    (folder / MANIFEST).write_text(manifest.model_dump_json())
    return folder


def adapter(folder, value=1.0):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2}))
    save_file({"lora_A.weight": np.full((2, 8), value, np.float32)}, folder / "adapter_model.safetensors")
    return folder


def _small_files(folder, properties):
    folder.mkdir(parents=True, exist_ok=True)
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_attention_heads": 4}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text("{}")
    (folder / "serving.properties").write_text(properties)
