"""A pooler: how text is tokenised, how its hidden states become one vector, and the layers after that.

The engine pools. The layers are a few small products for each input, and run in the server in float32, so
that every adapter can have its own, of any size, with nothing reserved on the device.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Self

from pydantic import BaseModel, ConfigDict, PositiveInt

from lorahost.tasks import Task

if TYPE_CHECKING:
    from torch import Tensor

# In a prepared adapter: its own pooler, which stands in for the whole of the base's.
POOLER_FILE = "pooler.safetensors"

# As sentence-transformers names them.
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
LayerKind = Literal["linear", "layer_norm", "normalize", "tanh", "relu", "gelu", "silu", "sigmoid"]
# As transformers names them.
ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]


class PoolerLayer(BaseModel):
    """One layer after pooling. The parameters of layer N are the tensors `N.weight` and `N.bias`."""

    model_config = ConfigDict(frozen=True)

    kind: LayerKind
    # Of a layer norm.
    epsilon: float = 1e-5


class PoolerConfig(BaseModel):
    """All of a pooler but its tensors."""

    model_config = ConfigDict(frozen=True)

    task: Task
    # The vectors of several modes are joined.
    modes: tuple[PoolingMode, ...]
    layers: tuple[PoolerLayer, ...] = ()
    # The length of a result: an embedding's dimensions, or the number of labels.
    size: PositiveInt

    # Inputs are cut to this many tokens, special ones included. None leaves it to the model's length.
    max_tokens: PositiveInt | None = None
    lower_case: bool = False
    # By name: text that is put before an input.
    prompts: dict[str, str] = {}
    default_prompt: str | None = None
    # Whether a prompt's tokens count in pooling.
    include_prompt: bool = True
    # transformers' decoders classify by the last token that is not this one.
    pad_token_id: int | None = None

    # A classifier's, one for each of its results.
    labels: tuple[str, ...] = ()
    problem_type: ProblemType | None = None
    # What sentence-transformers' CrossEncoder applies to the logits, where the files name it.
    activation: Literal["identity", "sigmoid", "softmax"] | None = None

    @property
    def ends_normalized(self) -> bool:
        return bool(self.layers) and self.layers[-1].kind == "normalize"


@dataclass(frozen=True)
class Pooler:
    """The base's pooler, or an adapter's own. Its tensors are float32."""

    config: PoolerConfig
    tensors: Mapping[str, "Tensor"] = field(default_factory=dict)

    def dump(self) -> bytes:
        """A safetensors file with the config in its metadata. Equal poolers give equal bytes."""
        from safetensors.torch import save

        # Copies, because safetensors refuses tensors that share memory.
        tensors = {name: tensor.float().contiguous().clone() for name, tensor in self.tensors.items()}
        return save(tensors, metadata={"lorahost": self.config.model_dump_json()})

    @classmethod
    def load(cls, data: bytes) -> Self:
        from safetensors.torch import load

        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        return cls(PoolerConfig.model_validate_json(header["__metadata__"]["lorahost"]), load(data))

    def apply(self, pooled: "Tensor", *, unnormalized: bool = False) -> "Tensor":
        """From pooled vectors [inputs, modes * hidden] to embeddings or logits [inputs, size]."""
        layers = self.config.layers
        for number, layer in enumerate(
            layers[:-1] if unnormalized and self.config.ends_normalized else layers
        ):
            weight, bias = (self.tensors.get(f"{number}.{part}") for part in ("weight", "bias"))
            pooled = _apply_layer(layer, pooled, weight, bias)
        # sentence-transformers' `truncate_dim` cuts after all the layers.
        return pooled[..., : self.config.size]


def _apply_layer(layer: PoolerLayer, x: "Tensor", weight: "Tensor | None", bias: "Tensor | None") -> "Tensor":
    from torch.nn import functional

    if layer.kind == "linear":
        assert weight is not None, "its reader has refused a linear layer without one"
        return functional.linear(x, weight, bias)
    if layer.kind == "layer_norm":
        return functional.layer_norm(x, x.shape[-1:], weight, bias, layer.epsilon)
    without_parameters: Callable[[Tensor], Tensor] = getattr(functional, layer.kind)
    return without_parameters(x)
