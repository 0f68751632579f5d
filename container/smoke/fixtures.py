"""Runs inside the image, which has torch. Writes /scratch/adapter and, unless given a model, /scratch/source.

For its own model it also writes /scratch/expected.json: the tokens that transformers generates.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from lorahost.checkpoint.layout import read_layout
from lorahost.checkpoint.model_files import open_model
from lorahost.settings import load_settings

WORK = Path("/scratch")
RANK = 8


def write_adapter(model: Path) -> dict[str, torch.Tensor]:
    """A random PEFT adapter, strong enough to change any model's answer. Returns its A and B matrices."""
    (WORK / "config").mkdir()
    config = open_model(load_settings(model, variables={}).settings).config
    (WORK / "config/config.json").write_text(json.dumps(config))
    linear = {name: m.shape for name, m in read_layout(WORK / "config").modules.items() if m.kind == "linear"}
    targets = [name for name in linear if name.endswith(("o_proj", "down_proj"))] or list(linear)
    tensors = {}
    for name in targets:
        rows, columns = linear[name]
        tensors[f"{name}.lora_A.weight"] = torch.randn(RANK, columns) / columns**0.5
        tensors[f"{name}.lora_B.weight"] = torch.randn(rows, RANK) / RANK**0.5
    (WORK / "adapter").mkdir()
    saved = {f"base_model.model.{key}": tensor for key, tensor in tensors.items()}
    save_file(saved, WORK / "adapter/adapter_model.safetensors")
    described = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": targets}
    (WORK / "adapter/adapter_config.json").write_text(json.dumps(described))
    return tensors


@torch.no_grad()
def write_tiny_model(prompt: str, count: int) -> None:
    from tests.support.models import load_model, make_model, make_tokenizer

    folder = make_model(WORK / "source", max_position_embeddings=512)
    tensors, model = write_adapter(folder), load_model(folder)
    ids = torch.tensor([make_tokenizer().encode(prompt)])

    def generate() -> list[int]:
        return list(model.generate(ids, max_new_tokens=count, do_sample=False)[0, ids.shape[1] :].tolist())

    base = generate()
    for name in {key.rpartition(".lora_")[0] for key in tensors}:
        model.get_submodule(name).weight += (
            tensors[f"{name}.lora_B.weight"] @ tensors[f"{name}.lora_A.weight"]
        )
    (WORK / "expected.json").write_text(json.dumps({"base": base, "adapter": generate()}))


if __name__ == "__main__":
    torch.manual_seed(0)
    if sys.argv[1] == "tiny":
        write_tiny_model(sys.argv[2], int(sys.argv[3]))
    else:
        write_adapter(Path("/opt/ml/model"))
    # safetensors writes files that only their owner may read.
    for file in WORK.rglob("*.safetensors"):
        file.chmod(0o644)
