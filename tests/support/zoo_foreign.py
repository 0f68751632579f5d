"""A PEFT adapter, written again as other trainers and converters would write it."""

import json
import re

import numpy
import torch
from safetensors.torch import load_file

from tests.support.zoo_peft import CONFIG, WEIGHTS, read_config, write_tensors

HEAD_SIZE = 64
_MISTRAL_NAMES = {
    "self_attn": "attention", "q_proj": "wq", "k_proj": "wk", "v_proj": "wv", "o_proj": "wo",
    "mlp": "feed_forward", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3",
}  # fmt: skip
_TENSORRT_IDS = {
    "qkv_proj": 0, "q_proj": 1, "k_proj": 2, "v_proj": 3, "o_proj": 4,
    "gate_proj": 5, "gate_up_proj": 5, "down_proj": 6, "up_proj": 7,
}  # fmt: skip


def pairs_of(folder):
    """Module -> (A, B), and the scaling that all of them share."""
    tensors, config = load_file(folder / WEIGHTS), read_config(folder)
    pairs = {
        key.removeprefix("base_model.model.").removesuffix(".lora_A.weight"): (
            a,
            tensors[key.replace("lora_A", "lora_B")],
        )
        for key, a in tensors.items()
        if key.endswith(".lora_A.weight")
    }
    return pairs, config["lora_alpha"] / config["r"]


def write_peft(folder, pairs, **config):
    tensors = {
        f"base_model.model.{module}.lora_{half}.weight": tensor
        for module, pair in pairs.items()
        for half, tensor in zip("AB", pair, strict=True)
    }
    write_tensors(folder / WEIGHTS, tensors)
    targets = sorted({module.rpartition(".")[2] for module in pairs})
    fields = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "target_modules": targets}
    (folder / CONFIG).write_text(json.dumps(fields | config))
    return folder


def to_mlx(source, folder):
    (pairs, scaling), config = pairs_of(source), read_config(source)
    tensors = {}
    for module, (a, b) in pairs.items():
        tensors |= {f"{module}.lora_a": a.T, f"{module}.lora_b": b.T}
    for key, tensor in load_file(source / WEIGHTS).items():
        if key.endswith(".lora_magnitude_vector"):
            tensors[key.removeprefix("base_model.model.").replace("lora_magnitude_vector", "m")] = tensor
    write_tensors(folder / "adapters.safetensors", tensors)
    fields = {
        "fine_tune_type": "dora" if config["use_dora"] else "lora",
        "iters": 100,
        "num_layers": 2,
        "lora_parameters": {"rank": config["r"], "dropout": 0.0, "scale": scaling},
    }
    (folder / CONFIG).write_text(json.dumps(fields))
    return folder


def to_mistral(source, folder):
    pairs, scaling = pairs_of(source)
    tensors = {}
    for module, (a, b) in pairs.items():
        if module.endswith(("q_proj", "k_proj")):
            # Mistral's row 2i of a head is transformers' row i, and row 2i + 1 is row i + 32.
            order = [row - row % HEAD_SIZE + row % HEAD_SIZE // 2 + row % 2 * 32 for row in range(len(b))]
            b = b[order]
        path = ".".join(_MISTRAL_NAMES.get(segment, segment) for segment in module.split(".")[1:])
        tensors |= {f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b}
    write_tensors(folder / "lora.safetensors", tensors)
    lora = {"enable": True, "rank": read_config(source)["r"], "dropout": 0.0, "scaling": scaling}
    (folder / "params.json").write_text(json.dumps({"dim": 256, "n_layers": 2, "lora": lora}))
    return folder


def to_tensorrt(source, folder, dtype=torch.float32):
    pairs, scaling = pairs_of(source)
    table, rows = [], []
    for module, (a, b) in pairs.items():
        leaf = module.rpartition(".")[2]
        if leaf == "gate_up_proj":
            b = torch.cat(b.chunk(2)[::-1])
        table.append([_TENSORRT_IDS[leaf], int(re.search(r"\d+", module)[0]), len(a)])
        rows.append(torch.cat([a.flatten(), b.flatten() * scaling]))
    packed = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(dtype)[None]
    array = packed.view(torch.int16).numpy().view("V2") if dtype == torch.bfloat16 else packed.numpy()
    folder.mkdir(parents=True, exist_ok=True)
    numpy.save(folder / "model.lora_config.npy", numpy.array([table], dtype=numpy.int32))
    numpy.save(folder / "model.lora_weights.npy", array)
    return folder
