"""The layers that transformers' classes for sequence classification put after each type of backbone."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple

from pydantic import BaseModel

from lorahost.checkpoint.pooling.backbone import LIKE_ROBERTA, Backbone
from lorahost.checkpoint.pooling.config_files import validated
from lorahost.checkpoint.pooling.pooler import PoolerLayer, PoolingMode
from lorahost.checkpoint.pooling.stack import LayerStack
from lorahost.errors import CheckpointError, safe_repr

if TYPE_CHECKING:
    from torch import Tensor

# Decoders whose classes are older than transformers' generic one, and do the same.
_OLDER_DECODERS = (
    "biogpt", "bloom", "falcon", "gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox", "gptj", "mpt", "opt",
)  # fmt: skip


class HeadLayer(NamedTuple):
    """One layer of a head. Those with parameters have the name of their module."""

    layer: PoolerLayer
    module: str | None = None
    has_bias: bool = True

    @property
    def parameters(self) -> list[str]:
        parts = ("weight", "bias") if self.has_bias else ("weight",)
        return [f"{self.module}.{part}" for part in parts] if self.module else []


class Head(NamedTuple):
    """How one type of model classifies. Its last layer is linear, with one output for each label."""

    mode: PoolingMode
    layers: tuple[HeadLayer, ...]

    @property
    def parameters(self) -> list[str]:
        return [name for layer in self.layers for name in layer.parameters]

    def stack(self, tensors: Mapping[str, "Tensor"], hidden_size: int) -> LayerStack:
        """Its layers with these tensors, which are named as `parameters` are."""
        stack = LayerStack((self.mode,), hidden_size)
        for one in self.layers:
            # LoRA can add a bias to a layer that has none.
            weight, bias = (tensors.get(f"{one.module}.{part}") for part in ("weight", "bias"))
            stack.add(one.layer, one.module or "", weight, bias)
        return stack


class _ModernBert(BaseModel):
    """The fields of ModernBERT's config that shape its head."""

    classifier_pooling: Literal["cls", "mean"]
    classifier_activation: Literal["gelu", "relu", "silu", "tanh"]
    classifier_bias: bool
    norm_bias: bool
    norm_eps: float


def head_of(backbone: Backbone) -> Head:
    model_type = backbone.config["model_type"]
    linear, tanh = PoolerLayer(kind="linear"), HeadLayer(PoolerLayer(kind="tanh"))
    if model_type == "bert":
        return Head("cls", (HeadLayer(linear, "pooler.dense"), tanh, HeadLayer(linear, "classifier")))
    if model_type in LIKE_ROBERTA:
        dense, last = HeadLayer(linear, "classifier.dense"), HeadLayer(linear, "classifier.out_proj")
        return Head("cls", (dense, tanh, last))
    if model_type == "modernbert":
        config = validated(backbone.config, _ModernBert, "config.json")
        layers = (
            HeadLayer(linear, "head.dense", config.classifier_bias),
            HeadLayer(PoolerLayer(kind=config.classifier_activation)),
            HeadLayer(PoolerLayer(kind="layer_norm", epsilon=config.norm_eps), "head.norm", config.norm_bias),
            HeadLayer(linear, "classifier"),
        )
        return Head(config.classifier_pooling, layers)
    if model_type in _OLDER_DECODERS or _has_generic_head(model_type):
        return Head("lasttoken", (HeadLayer(linear, "score", has_bias=False),))
    raise CheckpointError(
        f"The classification head of model_type {safe_repr(model_type)} is not implemented. Use a base of "
        f"the type bert, {', '.join(LIKE_ROBERTA)} or modernbert, or a decoder such as llama or qwen3."
    )


def _has_generic_head(model_type: str) -> bool:
    import transformers
    from transformers.modeling_layers import GenericForSequenceClassification
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

    name = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(model_type)
    return name is not None and issubclass(getattr(transformers, name), GenericForSequenceClassification)
