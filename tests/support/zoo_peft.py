"""Adapters made and loaded by PEFT itself, with weights that stand in for training."""

import json
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file, save_file

from tests.support.models import VOCAB, load_model

WEIGHTS = "adapter_model.safetensors"
CONFIG = "adapter_config.json"


@dataclass
class Case:
    src: Path
    # The PEFT folder that `load_peft` takes: `src` itself, or its equivalent.
    reference: Path
    features: set[str] = field(default_factory=set)
    vocab_size: int = VOCAB
    # Ids that a prompt should include, such as added or trained tokens.
    extra_ids: tuple[int, ...] = ()


def make_lora(base_folder, out_folder, *, seed=0, **options):
    config = peft.LoraConfig(**{"r": 8, "lora_alpha": 16, "target_modules": "all-linear"} | options)
    return make_adapter(base_folder, out_folder, config, seed=seed)


def make_adapter(base_folder, out_folder, config, *, seed=0, vocab_size=None, change=None, **saving):
    """`change` is called with the trained model before it is saved."""
    model = load_model(base_folder)
    torch.manual_seed(seed)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    config.task_type = "CAUSAL_LM"
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = peft.get_peft_model(model, config)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * _step(name, parameter))
        if change:
            change(model)
        model.save_pretrained(out_folder, **saving)
    return Path(out_folder)


def _step(name, parameter):
    if "lora_E" in name:
        return 1.0
    if "ia3_l" in name or (parameter.ndim == 1 and "magnitude" not in name):
        return 0.1
    return 0.002 if "lora_A" in name else 0.005 if "lora_embedding_A" in name else 0.02


def load_peft(base_folder, adapter_folder):
    model = load_model(base_folder)
    size = _vocab_size(Path(adapter_folder), model.config.vocab_size)
    if size != model.config.vocab_size:
        model.resize_token_embeddings(size, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(model, str(adapter_folder)).float().eval()


def _vocab_size(folder, base_size):
    tensors = load_file(folder / WEIGHTS) if (folder / WEIGHTS).exists() else {}
    for key, tensor in tensors.items():
        if ("embed_tokens" in key or "lm_head" in key) and key.endswith(".weight") and "lora_" not in key:
            return len(tensor)
    indices = read_config(folder).get("trainable_token_indices") or []
    lists = indices.values() if isinstance(indices, dict) else [indices]
    return max([base_size, *(token + 1 for tokens in lists for token in tokens)])


def read_config(folder):
    return json.loads((folder / CONFIG).read_text())


def family_of(base_folder):
    return json.loads((base_folder / "config.json").read_text())["model_type"]


def is_tied(base_folder):
    return json.loads((base_folder / "config.json").read_text()).get("tie_word_embeddings", True)


def write_tensors(path, tensors):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(
        {key: value.clone(memory_format=torch.contiguous_format) for key, value in tensors.items()}, path
    )


def edit_tensors(folder, change):
    """`change` takes the adapter's tensors by name, and returns those to save."""
    write_tensors(folder / WEIGHTS, change(load_file(folder / WEIGHTS)))
    return folder
