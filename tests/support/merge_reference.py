"""What a merge must give: PEFT's own `cat`, and LoRAX's strategies from the saved files, entry by entry."""

import hashlib
import math
import shutil
import warnings

import numpy
import torch
from safetensors.torch import load_file

from tests.support.zoo_peft import CONFIG, WEIGHTS, load_peft, write_tensors


def peft_cat(base, folders, weights):
    model, names = load_peft(base, folders[0]), ["default"]
    with warnings.catch_warnings(action="ignore"):
        for number, folder in enumerate(folders[1:]):
            names.append(f"part{number}")
            model.load_adapter(str(folder), names[-1])
        model.add_weighted_adapter(names, weights, "merged", combination_type="cat")
    model.set_adapter("merged")
    return model.eval()


def lorax_merge(out, folders, digests, weights, merge_strategy, density=0, majority_sign_method="total"):
    """Writes a PEFT adapter with the first part's config, which must select the modules of all parts."""
    saved = [load_file(folder / WEIGHTS) for folder in folders]
    merged = {}
    for key in {key for tensors in saved for key in tensors if "lora_" in key}:
        rows, factors = [], []
        for number, (tensors, digest, weight) in enumerate(zip(saved, digests, weights, strict=True), 1):
            if key in tensors:
                shape, entries = tensors[key].shape, tensors[key].float().flatten()
                rows.append(_pruned(entries, merge_strategy, density, f"{number} {digest} {_name(key)}"))
                factors.append(weight)
        entries = [
            _entry(values, factors, merge_strategy, majority_sign_method)
            for values in zip(*rows, strict=True)
        ]
        merged[key] = torch.tensor(entries).view(shape)
    write_tensors(out / WEIGHTS, merged)
    shutil.copy(folders[0] / CONFIG, out)
    return out


def _name(key):
    module, _, half = key.removeprefix("base_model.model.").removesuffix(".weight").rpartition(".")
    return f"{module}:{half[-1].lower()}"


def _pruned(entries, strategy, density, seed):
    count, density = len(entries), float(numpy.float32(density))
    if strategy == "linear":
        kept = range(count)
    elif strategy == "ties":
        kept = set(entries.abs().topk(math.floor(density * count)).indices.tolist())
    else:
        stream = hashlib.shake_128(seed.encode()).digest(4 * count)
        draws = (int.from_bytes(stream[4 * at : 4 * at + 4], "little") for at in range(count))
        kept = {at for at, draw in enumerate(draws) if draw < math.floor(density * 2**32)}
    return [value if at in kept else 0.0 for at, value in enumerate(entries.tolist())]


def _entry(values, weights, strategy, sign_method):
    if strategy in ("linear", "dare_linear"):
        return sum(value * weight for value, weight in zip(values, weights, strict=True))
    vote = sum(values if sign_method == "total" else ((value > 0) - (value < 0) for value in values))
    sign = 1 if vote >= 0 else -1
    agreeing = [value * weight for value, weight in zip(values, weights, strict=True) if value * sign > 0]
    return sum(agreeing) / max(1, len(agreeing))
