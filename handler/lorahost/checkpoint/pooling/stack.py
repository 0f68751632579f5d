"""Collects the layers of a pooler, checking that each fits the one before it."""

from typing import TYPE_CHECKING, Any, Self

from lorahost.checkpoint.pooling.pooler import Pooler, PoolerConfig, PoolerLayer, PoolingMode
from lorahost.errors import CheckpointError, safe_repr
from lorahost.tasks import Task

if TYPE_CHECKING:
    from torch import Tensor


class LayerStack:
    """The pooling modes and the layers read so far, and the length of the vector that they give."""

    def __init__(self, modes: tuple[PoolingMode, ...], hidden_size: int) -> None:
        self.modes = modes
        self.size = len(modes) * hidden_size
        self.layers: list[PoolerLayer] = []
        self.tensors: dict[str, Tensor] = {}

    @classmethod
    def of(cls, pooler: Pooler) -> Self:
        stack = cls(pooler.config.modes, 0)
        stack.size, stack.layers = pooler.config.size, list(pooler.config.layers)
        stack.tensors = dict(pooler.tensors)
        return stack

    def add(
        self, layer: PoolerLayer, name: str = "", weight: "Tensor | None" = None, bias: "Tensor | None" = None
    ) -> None:
        """Appends a layer, which messages call `name`."""
        if weight is not None:
            outputs = len(weight) if layer.kind == "linear" and weight.ndim and len(weight) else self.size
            shape = (outputs, self.size) if layer.kind == "linear" else (self.size,)
            self._keep("weight", weight, shape, name)
            if bias is not None:
                self._keep("bias", bias, (outputs,), name)
            self.size = outputs
        self.layers.append(layer)

    def pooler(self, task: Task, **fields: Any) -> Pooler:
        """The finished pooler. `fields` are the rest of its config."""
        fields.setdefault("size", self.size)
        config = PoolerConfig(task=task, modes=self.modes, layers=tuple(self.layers), **fields)
        return Pooler(config, self.tensors)

    def _keep(self, part: str, tensor: "Tensor", shape: tuple[int, ...], name: str) -> None:
        subject = f"The {part} of {safe_repr(name)}"
        if tuple(tensor.shape) != shape:
            raise CheckpointError(
                f"{subject} has the shape {list(tensor.shape)}, and this model needs {list(shape)}. "
                "Use the files that were saved with this base model."
            )
        if not tensor.is_floating_point() or tensor.element_size() == 1:
            raise CheckpointError(f"{subject} has the type {tensor.dtype}. Save it in floats, unquantised.")
        wide = tensor.detach().float()
        if not wide.isfinite().all():
            raise CheckpointError(
                f"{subject} holds NaN or infinity. Training diverged or overflowed: use an earlier "
                "checkpoint."
            )
        self.tensors[f"{len(self.layers)}.{part}"] = wide
