"""The models and adapters that are measured. They are made once, under build/benchmarks."""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

from benchmarks.report import BUILD, progress
from lorahost.checkpoint.layout import read_layout
from tests.support.models import make_model

ALL_LINEAR = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
_layout = cache(read_layout)


def made(name: str, make: Callable[[Path], object]) -> Path:
    path, unfinished = BUILD / name, BUILD / f"{name}.unfinished"
    if not path.exists():
        progress(f"making {name}")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.parent.mkdir(parents=True, exist_ok=True)
        make(unfinished)
        unfinished.rename(path)
    return path


def smollm(size: str = "135M") -> Path:
    files = ["*.json", "*.txt", "model.safetensors"]
    return made(
        "smollm" if size == "135M" else f"smollm-{size}",
        lambda to: shutil.copytree(
            snapshot_download(f"HuggingFaceTB/SmolLM2-{size}-Instruct", allow_patterns=files), to
        ),
    )


def tiny() -> Path:
    """A random Llama of two layers, for what does not depend on the model's size."""
    return made("tiny", make_model)


def small() -> Path:
    """A random Llama of 12 million weights: quick, yet slower than the process that speaks HTTP."""
    shape = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4, "num_attention_heads": 8}
    return made("small", lambda to: make_model(to, **shape))


def sharded(model: Path, dtype: str) -> Path:
    def shard(to: Path) -> None:
        command = ["shard", model, to, "--tensor-parallel-degree=1", f"--dtype={dtype}"]
        subprocess.run([sys.executable, "-m", "lorahost", *command], check=True, capture_output=True)

    return made(f"{model.name}-{dtype}-shards", shard)


def lora(model: Path, rank: int, seed: int = 0, dtype: torch.dtype = torch.bfloat16) -> Path:
    name = f"{model.name}-adapters/r{rank}-{seed}-{str(dtype).removeprefix('torch.')}"
    return made(name, lambda to: write_lora(model, to, rank, seed, dtype=dtype))


def write_lora(
    model: Path,
    folder: Path,
    rank: int,
    seed: int,
    targets: Sequence[str] = ALL_LINEAR,
    dtype: torch.dtype = torch.bfloat16,
) -> Path:
    """Random weights in PEFT's format, without the seconds that loading the model into PEFT takes."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, module in _layout(model).modules.items():
        if name.endswith(tuple(targets)):
            rows, columns = module.shape
            for part, shape in (("A", (rank, columns)), ("B", (rows, rank))):
                weight = torch.randn(shape, generator=generator) * 0.01
                tensors[f"base_model.model.{name}.lora_{part}.weight"] = weight.to(dtype)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": str(model)}
    config |= {"r": rank, "lora_alpha": rank, "target_modules": list(targets)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
