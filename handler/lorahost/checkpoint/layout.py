"""The base model as PEFT sees it: the names and shapes of its transformers modules."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from lorahost.errors import CheckpointError

ModuleKind = Literal["linear", "embedding", "head", "norm", "experts", "other"]
# The projections that some models, and vLLM always, keep in one matrix.
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


@dataclass(frozen=True)
class ModuleSpec:
    """The kind and shape of one of the base's modules."""

    kind: ModuleKind
    # linear and head: (out, in). embedding: (vocabulary, hidden). norm: (size,).
    # experts: (experts, intermediate, hidden), with gate and up stacked in `gate_up_proj`.
    shape: tuple[int, ...]
    has_bias: bool = False


@dataclass(frozen=True)
class Layout:
    """The modules of the base that have parameters, by their transformers names."""

    model_type: str
    modules: dict[str, ModuleSpec]
    embedding: str
    head: str
    tied: bool
    # Rows of q, k and v, for models that keep the three in one matrix.
    qkv_sizes: tuple[int, int, int]

    @property
    def vocab_size(self) -> int:
        return self.modules[self.embedding].shape[0]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the base's architecture and shapes, whatever its type or quantisation."""
        shapes = sorted((name, module.shape) for name, module in self.modules.items())
        return hashlib.sha256(repr((self.model_type, shapes)).encode()).hexdigest()[:16]


def read_layout(folder: Path, *, trust_remote_code: bool = False) -> Layout:
    """Builds the model from its config alone, with no memory behind its parameters."""
    import torch
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        built_in = getattr(transformers, (config.architectures or [""])[0], None)
        with torch.device("meta"):
            if built_in is not None and "GenerationMixin" in (base.__name__ for base in built_in.__mro__):
                model = built_in(config)
            else:
                auto_model = transformers.AutoModelForCausalLM
                model = auto_model.from_config(config, trust_remote_code=trust_remote_code)
    except (ValueError, KeyError, TypeError, AttributeError, OSError, ImportError) as error:
        reason = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        raise CheckpointError(f"transformers cannot build a model from config.json: {reason}") from None

    names = {module: name for name, module in model.named_modules()}
    embedding, head = names[model.get_input_embeddings()], names[model.get_output_embeddings()]
    modules = {name: found for module, name in names.items() if (found := _describe(module))}
    modules[embedding] = ModuleSpec("embedding", modules[embedding].shape)
    modules[head] = ModuleSpec("head", modules[head].shape, modules[head].has_bias)
    text = config.get_text_config()
    heads = getattr(text, "num_attention_heads", None) or 1
    head_size = getattr(text, "head_dim", None) or modules[embedding].shape[1] // heads
    kv_rows = (getattr(text, "num_key_value_heads", None) or heads) * head_size
    tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
    return Layout(config.model_type, modules, embedding, head, tied, (heads * head_size, kv_rows, kv_rows))


def _describe(module: Any) -> ModuleSpec | None:
    import torch

    own = dict(module.named_parameters(recurse=False))
    if not own:
        return None
    if own.keys() == {"gate_up_proj", "down_proj"} and not getattr(module, "is_transposed", False):
        experts, hidden, intermediate = own["down_proj"].shape
        return ModuleSpec("experts", (experts, intermediate, hidden))
    shape = tuple(own["weight"].shape) if "weight" in own else ()
    is_router = type(module).__name__.endswith("Router") and len(shape) == 2
    if isinstance(module, torch.nn.Linear) or is_router:
        return ModuleSpec("linear", shape, "bias" in own)
    return ModuleSpec("norm" if "Norm" in type(module).__name__ and shape else "other", shape, "bias" in own)
