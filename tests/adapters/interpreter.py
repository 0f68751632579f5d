"""Applies a prepared adapter to a transformers model, going by the description of the form alone."""

import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from lorahost.adapters.sources.file_names import TOKENIZER
from lorahost.checkpoint.pooling.pooler import POOLER_FILE, Pooler
from tests.support.models import load_model


@torch.no_grad()
def apply_prepared(base_folder, prepared, load=load_model):
    model = load(base_folder)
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
        elif "weight" in own or "norm_bias" in own:
            module.weight.copy_(own.pop("weight", module.weight))
            if "norm_bias" in own:
                module.bias.copy_(own.pop("norm_bias"))
        elif own:
            _linear(module, own)
        assert not own, f"{name} has parts that its kind does not: {list(own)}"
    assert not parts
    return model


@torch.no_grad()
def pool_prepared(base, prepared, inputs, prompt_name=None):
    """Embeddings or logits for texts and pairs, from an opened base with a prepared adapter or with none."""
    files = prepared.files if prepared else ()
    pooler = Pooler.load(prepared.read_file(POOLER_FILE)) if POOLER_FILE in files else base.pooler
    is_bare = not base.layout.embedding.startswith(("model.", "transformer."))
    load = transformers.AutoModel.from_pretrained if is_bare else load_model
    model = apply_prepared(base.folder, prepared, load) if prepared else load(base.folder)
    config, tokenizer = pooler.config, _tokenizer(base, prepared, TOKENIZER.intersection(files))
    prompt = config.prompts.get(prompt_name or config.default_prompt, "")
    case = str.lower if config.lower_case else str
    of_prompt = tokenizer.encode(case(prompt)) if prompt and not config.include_prompt else []
    skipped = len(of_prompt) - sum(last in tokenizer.all_special_ids for last in of_prompt[-1:])
    vectors = []
    for one in inputs:
        first, *second = [one] if isinstance(one, str) else one
        options = {"truncation": bool(config.max_tokens), "max_length": config.max_tokens}
        encoded = tokenizer(*map(case, [prompt + first, *second]), return_tensors="pt", **options)
        states = model.base_model(**encoded).last_hidden_state[0]
        while encoded.input_ids[0, len(states) - 1] == config.pad_token_id:
            states = states[:-1]
        vectors.append(torch.cat([_pool(mode, states, skipped) for mode in config.modes]))
    return pooler.apply(torch.stack(vectors))


def _tokenizer(base, prepared, own_files):
    if not own_files:
        return transformers.AutoTokenizer.from_pretrained(base.folder)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(base.folder / "config.json", folder)
        for name in own_files:
            Path(folder, name).write_bytes(prepared.read_file(name))
        return transformers.AutoTokenizer.from_pretrained(folder)


def _pool(mode, states, skipped):
    places, states = torch.arange(1.0, len(states) + 1)[skipped:], states[skipped:]
    return {
        "cls": states[0],
        "lasttoken": states[-1],
        "max": states.amax(0),
        "mean": states.mean(0),
        "mean_sqrt_len_tokens": states.sum(0) / len(states) ** 0.5,
        "weightedmean": places @ states / places.sum(),
    }[mode]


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
