"""Applies a prepared adapter to a transformers model, going by the description of the form alone."""

from collections import defaultdict

import torch
from safetensors.torch import load_file

from tests.support.models import load_model


@torch.no_grad()
def apply_prepared(base_folder, prepared):
    model = load_model(base_folder)
    parts = defaultdict(dict)
    for key, tensor in load_file(prepared.path).items():
        module, _, part = key.partition(":")
        if module:
            parts[module][part] = tensor.float() if tensor.is_floating_point() else tensor
    for name, module in model.named_modules():
        own = parts.pop(name, {})
        if module is model.get_input_embeddings() or module is model.get_output_embeddings():
            _vocabulary(module, own, prepared.summary.vocab_size)
        elif "gate_a" in own:
            gate, up, down = (own.pop(f"{p}_b") @ own.pop(f"{p}_a") for p in ("gate", "up", "down"))
            module.gate_up_proj += torch.cat([gate, up], 1)
            module.down_proj += down
        elif "weight" in own:
            module.weight.copy_(own.pop("weight"))
            if "norm_bias" in own:
                module.bias.copy_(own.pop("norm_bias"))
        elif own:
            _linear(module, own)
        assert not own, f"{name} has parts that its kind does not: {list(own)}"
    assert not parts
    return model


def _linear(module, own):
    weight = module.weight + (own.pop("b") @ own.pop("a") if "a" in own else 0)
    bias = getattr(module, "bias", None)
    bias = torch.zeros(len(weight)) if bias is None else bias
    if "magnitude" in own:
        weight = weight * (own.pop("magnitude") / weight.norm(dim=1))[:, None]
    if "input_scale" in own:
        weight = weight * own.pop("input_scale")
    if "output_scale" in own:
        scale = own.pop("output_scale")
        weight, bias = weight * scale[:, None], bias * scale
    module.weight = torch.nn.Parameter(weight)
    module.bias = torch.nn.Parameter(bias + own.pop("bias", 0))


def _vocabulary(module, own, size):
    weight = module.weight.clone()
    if "weight" in own:
        weight = own.pop("weight")
        assert len(weight) == size
    elif "a" in own:
        change = own.pop("b") @ own.pop("a")
        weight += change.T if isinstance(module, torch.nn.Embedding) else change
    # An added token that gets no row shows as NaN.
    weight = torch.cat([weight, torch.full((max(0, size - len(weight)), weight.shape[1]), torch.nan)])[:size]
    if "rows" in own:
        ids = own.pop("row_ids")
        assert ids.tolist() == sorted(set(ids.tolist()))
        weight[ids] = own.pop("rows")
    module.weight = torch.nn.Parameter(weight)
