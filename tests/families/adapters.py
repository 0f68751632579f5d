"""Adapters of each kind for any model, which PEFT writes and then loads as the reference."""

import copy
import re
import warnings

import peft
import torch
from transformers.pytorch_utils import Conv1D

_UNFIT = {"falcon_h1": "out_proj", "mamba2": "out_proj", "nemotron_h": "out_proj", "llama4_text": "router"}


def _kind(name):
    """A module's name without the number of its layer, and without what comes before that."""
    return re.split(r"\.\d+\.", name, maxsplit=1)[-1]


def adapter_kinds(model):
    """{name: arguments of LoraConfig}. Names that start with `only` or `norm` are of one kind of layer."""
    names = {module: name for name, module in model.named_modules()}
    embedding, head = names[model.get_input_embeddings()], names[model.get_output_embeddings()]
    decoder = model.get_decoder() if hasattr(model.config, "vision_config") else model
    linear, norms, parameters = {}, {}, {}
    for module in decoder.modules():
        name, own = names[module], dict(module.named_parameters(recurse=False))
        if "Router" in type(module).__name__ and "weight" in own:
            parameters.setdefault("routers", []).append(f"{name}.weight")
        elif isinstance(module, (torch.nn.Linear, Conv1D)) and name != head:
            linear.setdefault(_kind(name), []).append(name)
        elif "Norm" in type(module).__name__ and "weight" in own:
            norms.setdefault(_kind(name), []).append(name)
        elif "Experts" in type(module).__name__:
            parameters.setdefault("experts", []).extend(
                f"{name}.{leaf}" for leaf in own if own[leaf].ndim == 3
            )
    # PEFT refuses a Mamba layer's output in some families, and cannot call Llama-4's router as a layer.
    unfit = _UNFIT.get(model.config.get_text_config().model_type)
    linear = {kind: own for kind, own in linear.items() if not (unfit and kind.endswith(unfit))}
    some = {"target_modules": next(iter(linear.values()))}
    return {
        "all-linear": {"target_modules": "all-linear", "exclude_modules": unfit and [unfit]},
        **{f"only {kind}": {"target_modules": own} for kind, own in linear.items()},
        **{kind: {"target_modules": [], "target_parameters": own} for kind, own in parameters.items()},
        # vLLM never calls MLA's kv_b_proj, which has its own row above.
        "DoRA": {
            "target_modules": [name for own in linear.values() for name in own if "kv_b_proj" not in name],
            "use_dora": True,
        },
        "embedding": {"target_modules": [embedding]},
        "head": {"target_modules": [head]},
        "saved embedding and head": some | {"modules_to_save": [embedding, head]},
        **{f"norm {kind}": some | {"modules_to_save": own} for kind, own in norms.items()},
    }


def write_adapter(model, folder, strength, untrained="$^", **arguments):
    """Moves the trainable values that `untrained` does not match, saves them, and loads them in PEFT."""
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=8, **arguments)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        trained = peft.get_peft_model(copy.deepcopy(model), config)
        for name, parameter in trained.named_parameters():
            # Beside saved modules, the pairs stay zero, so that all the effect is theirs.
            stays = re.search(untrained, name) or (config.modules_to_save and "lora_" in name)
            if parameter.requires_grad and not stays:
                step = 0.1 if parameter.ndim == 1 and "magnitude" not in name else 0.02
                parameter.add_(strength * step * torch.randn_like(parameter))
        trained.save_pretrained(folder)
        return peft.PeftModel.from_pretrained(copy.deepcopy(model), folder).float().eval()
