"""The base model as PEFT sees it: the names and shapes of its transformers modules."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lorahost.checkpoint.kv_cache_shape import KvCacheShape, kv_cache_shape
from lorahost.errors import CheckpointError

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.core_model_loading import WeightRenaming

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
    # Whether transformers stores its matrices as (in, out), as for GPT-2's layers and gpt-oss's experts.
    is_transposed: bool = False
    # Whether PEFT misses the transposition, and so trains A on the outputs' side and B on the inputs'.
    has_swapped_pairs: bool = False
    # False for the towers that encode images or sound, and their connectors.
    is_text: bool = True
    # The shape that release 0.1.0 put in the fingerprint, if not `shape`. Stored adapters depend on it.
    hashed_shape: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Layout:
    """The modules of the base that have parameters, by their transformers names."""

    model_type: str
    modules: dict[str, ModuleSpec]
    embedding: str
    # None where the model embeds or classifies. Its layout is then that of the backbone alone.
    head: str | None
    tied: bool
    # Rows of q, k and v, for models that keep the three in one matrix.
    qkv_sizes: tuple[int, int, int]
    # What transformers does to the names in a checkpoint as it loads it.
    renamings: Sequence["WeightRenaming"] = field(default=(), compare=False)
    kv_cache: KvCacheShape = field(default_factory=KvCacheShape)

    @property
    def vocab_size(self) -> int:
        return self.modules[self.embedding].shape[0]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the base's architecture and shapes, whatever its type or quantisation."""
        shapes = sorted(
            (name, module.shape if module.hashed_shape is None else module.hashed_shape)
            for name, module in self.modules.items()
        )
        return hashlib.sha256(repr((self.model_type, shapes)).encode()).hexdigest()[:16]

    def current_name(self, parameter: str) -> str:
        """Today's name of a parameter, from the one that a checkpoint or an earlier transformers has."""
        for renaming in self.renamings:
            parameter, _ = renaming.rename_source_key(parameter)
        return parameter


def read_layout(folder: Path, *, trust_remote_code: bool = False, pools: bool = False) -> Layout:
    return layout_of(build_empty_model(folder, trust_remote_code=trust_remote_code, pools=pools))


def model_class(architectures: Sequence[str] | None) -> Any:
    """transformers' own class for a config's `architectures`, or None if it has none that generates."""
    import transformers

    built_in = getattr(transformers, (architectures or [""])[0], None)
    generates = built_in is not None and "GenerationMixin" in (base.__name__ for base in built_in.__mro__)
    return built_in if generates else None


def build_empty_model(
    folder: Path, *, trust_remote_code: bool = False, pools: bool = False
) -> "PreTrainedModel":
    """Builds transformers' model from its config alone, with no memory behind its parameters.

    For a task that `pools` it has no head, and is an encoder's bare class or a decoder's class for text.
    """
    import torch
    import transformers

    model: PreTrainedModel
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        with torch.device("meta"):
            if pools and is_encoder(config.model_type):
                model = transformers.AutoModel.from_config(config, trust_remote_code=trust_remote_code)
                model.pooler = None
            elif built_in := model_class(config.architectures):
                model = built_in(config)
            else:
                auto_model = transformers.AutoModelForCausalLM
                model = auto_model.from_config(config, trust_remote_code=trust_remote_code)
    except (ValueError, KeyError, TypeError, AttributeError, OSError, ImportError) as error:
        reason = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        raise CheckpointError(f"transformers cannot build a model from config.json: {reason}") from None
    if pools and model.get_output_embeddings() is not None:
        model.set_output_embeddings(None)
    return model


def is_encoder(model_type: str) -> bool:
    """Whether models of this type are pre-trained by filling in masked tokens, as BERT is."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    return model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES


def layout_of(model: Any) -> Layout:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    names = {module: name for name, module in model.named_modules()}
    embedding, head = names[model.get_input_embeddings()], names.get(model.get_output_embeddings())
    config, text = model.config, model.config.get_text_config()
    language_model = model if text is config else model.get_decoder()
    of_text = {*language_model.modules(), model.get_input_embeddings(), model.get_output_embeddings()}
    modules = {
        name: replace(found, is_text=module in of_text)
        for module, name in names.items()
        if (found := _describe(module))
    }
    modules[embedding] = ModuleSpec("embedding", modules[embedding].shape)
    if head:
        modules[head] = ModuleSpec("head", modules[head].shape, modules[head].has_bias)
    first_layer = text.per_layer_config[0] if text.is_heterogeneous else text
    heads = getattr(first_layer, "num_attention_heads", None) or 1
    head_size = getattr(first_layer, "head_dim", None) or modules[embedding].shape[1] // heads
    kv_rows = (getattr(first_layer, "num_key_value_heads", None) or heads) * head_size
    return Layout(
        config.model_type,
        modules,
        embedding,
        head,
        head is not None and model.get_input_embeddings().weight is model.get_output_embeddings().weight,
        (heads * head_size, kv_rows, kv_rows),
        [one for one in get_model_conversion_mapping(model) if isinstance(one, WeightRenaming)],
        kv_cache_shape(text, modules[embedding].shape[1]),
    )


def _describe(module: Any) -> ModuleSpec | None:
    import torch
    from transformers.pytorch_utils import Conv1D

    own = dict(module.named_parameters(recurse=False))
    if not own:
        return None
    if own.keys() >= {"gate_up_proj", "down_proj"}:
        return _describe_experts(module, own)
    shape, has_bias = tuple(own["weight"].shape) if "weight" in own else (), "bias" in own
    if isinstance(module, Conv1D):
        return ModuleSpec("linear", shape[::-1], has_bias, is_transposed=True, hashed_shape=shape)
    is_router = type(module).__name__.endswith("Router") and len(shape) == 2
    if isinstance(module, torch.nn.Linear) or is_router:
        return ModuleSpec("linear", shape, has_bias)
    return ModuleSpec("norm" if "Norm" in type(module).__name__ and shape else "other", shape, has_bias)


def _describe_experts(module: Any, parameters: dict[str, Any]) -> ModuleSpec:
    count, rows, columns = parameters["down_proj"].shape
    is_transposed = parameters["gate_up_proj"].shape == (count, columns, 2 * rows)
    says_transposed = getattr(module, "is_transposed", False)
    return ModuleSpec(
        "experts",
        (count, rows, columns) if is_transposed else (count, columns, rows),
        is_transposed=is_transposed,
        has_swapped_pairs=is_transposed and not says_transposed,
        hashed_shape=(count, columns, rows) if len(parameters) == 2 and not says_transposed else (),
    )
