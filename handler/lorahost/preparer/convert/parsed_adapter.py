"""An adapter as every format is read: placed on the base's modules and checked against their shapes."""

import math
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from lorahost.adapters.scaling import Scaling
from lorahost.errors import AdapterRefused, safe_repr
from lorahost.preparer.convert.module_names import ModuleRef

Initialisation = Literal["pissa", "olora"]


@dataclass
class ParsedLayer:
    """All that an adapter holds for one module, in one form whatever its format."""

    ref: ModuleRef
    # How messages name it: its path in the adapter's file.
    path: str
    # a [r, in] and b [out, r], with the scaling multiplied into b. An embedding's `in` is its vocabulary.
    pair: tuple[Tensor, Tensor] | None = None
    magnitude: Tensor | None = None
    input_scale: Tensor | None = None
    output_scale: Tensor | None = None
    added_bias: Tensor | None = None
    # Saved copies that stand in for the base's parameters. They may well equal them.
    weight: Tensor | None = None
    bias: Tensor | None = None
    # Token id -> its trained row
    tokens: dict[int, Tensor] = field(default_factory=dict)
    # What the pair was scaled by, and the decomposition that training took out of the base's weight.
    scaling: float = 1.0
    initialisation: Initialisation | None = None

    @property
    def sizes(self) -> tuple[int | None, int | None]:
        """The layer's outputs and inputs. None stands for the vocabulary, which may have been resized."""
        kind, shape = self.ref.module.kind, self.ref.module.shape
        if kind not in ("linear", "head", "embedding"):
            raise AdapterRefused(
                f"{safe_repr(self.path)} is neither a linear layer nor the token embedding, so it cannot be "
                "adapted here. Train without it, or merge the adapter into the model."
            )
        return (shape[1], None) if kind == "embedding" else (None if kind == "head" else shape[0], shape[1])

    def set_pair(self, a: Tensor | None, b: Tensor | None, scaling: float) -> None:
        """Takes over `b`, which may be scaled in place. So no other tensor may have any of its elements."""
        if a is None or b is None:
            raise AdapterRefused(
                f"{safe_repr(self.path)} has half a low-rank pair: its {'A' if a is None else 'B'} matrix is "
                "missing. Save the adapter again."
            )
        rows, columns = self.sizes
        self.expect("A matrix", a, None, columns)
        self.expect("B matrix", b, rows, len(a))
        self.pair, self.scaling = (a, _scaled(b, scaling)), scaling

    def expect(self, role: str, tensor: Tensor, *shape: int | None) -> Tensor:
        """Returns the tensor, or refuses it unless it has this shape. None allows any extent but zero."""
        if not tensor.numel():
            raise AdapterRefused(
                f"The {role} of {safe_repr(self.path)} is empty, as when DeepSpeed ZeRO-3 or FSDP saves "
                "without gathering. Gather the weights, then save again."
            )
        if tensor.ndim != len(shape) or any(
            wanted not in (None, found) for wanted, found in zip(shape, tensor.shape, strict=True)
        ):
            needed = ", ".join(str(extent or "any") for extent in shape)
            raise AdapterRefused(
                f"The {role} of {safe_repr(self.path)} has the shape {list(tensor.shape)}, and this model "
                f"needs [{needed}]. Serve the adapter on the base model that it was trained on."
            )
        return tensor


@dataclass
class ParsedAdapter:
    """An adapter as a reader in `formats` returns it, before it is fitted to the base."""

    format: str
    kind: str
    layers: dict[str, ParsedLayer] = field(default_factory=dict)
    # Rows for the table of `lorahost check`
    findings: list[tuple[str, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # Only the reader of PEFT's LoRA finds a number, which any later change to the pairs takes back.
    scaling: Scaling = "converted"
    # Of a classifier with transformers' head: all of that head's parameters, by name.
    head: dict[str, Tensor] | None = None

    def add(self, layer: ParsedLayer) -> ParsedLayer:
        if other := self.layers.get(layer.ref.name):
            raise AdapterRefused(
                f"{safe_repr(other.path)} and {safe_repr(layer.path)} both adapt {layer.ref.name}. "
                "Save one adapter, once."
            )
        self.layers[layer.ref.name] = layer
        return layer

    def note(self, topic: str, text: str) -> None:
        if (topic, text) not in self.findings:
            self.findings.append((topic, text))

    def note_conversion(self, text: str) -> None:
        self.note("Converted", text)
        if self.scaling != "in_head":
            self.scaling = "converted"

    def note_zero_pairs(self) -> None:
        self.note("Dropped", "pairs that are all zero")
        if self.scaling not in ("in_head", "converted"):
            self.scaling = "zero_pairs"


def _scaled(matrix: Tensor, scaling: float) -> Tensor:
    """The values of the product in float32. They stay in bfloat16 where it is sure to hold them."""
    if scaling == 1:
        return matrix
    only_raises_exponents = 1 < scaling < 2**64 and math.frexp(scaling)[0] == 0.5
    keeps_type = only_raises_exponents and matrix.dtype == torch.bfloat16
    return (matrix if keeps_type else matrix.float()).mul_(scaling)


def unused(key: str, reason: str, fix: str = "Remove it, or correct the config") -> AdapterRefused:
    return AdapterRefused(f"{safe_repr(key)} would go unused: {reason}. {fix}.")
