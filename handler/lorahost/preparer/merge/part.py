"""One part of a merge, read a tensor at a time, so that memory holds little but the result."""

from collections import defaultdict

from safetensors import safe_open
from torch import Tensor

from lorahost.adapters.prepared import PreparedAdapter
from lorahost.adapters.scaling import Scaling
from lorahost.storage.interfaces import disk_errors


class Part:
    """A prepared adapter, with its place and its weight in a recipe."""

    def __init__(self, number: int, prepared: PreparedAdapter, weight: float, scaling: Scaling) -> None:
        self.number, self.prepared, self.weight, self.scaling = number, prepared, weight, scaling
        with disk_errors("A part of the merge"):
            self._file = safe_open(prepared.path, "pt")
        # module -> the name of each of its tensors -> its shape
        modules: dict[str, dict[str, tuple[int, ...]]] = defaultdict(dict)
        for key, span in prepared.header().tensors.items():
            module, _, name = key.partition(":")
            if module:
                modules[module][name] = tuple(span.shape)
        self.modules = dict(modules)

    def __str__(self) -> str:
        return f"Part {self.number}"

    def has(self, module: str, name: str) -> bool:
        return name in self.modules.get(module, ())

    def read(self, module: str, name: str) -> Tensor:
        tensor: Tensor = self._file.get_tensor(f"{module}:{name}")  # type: ignore[no-untyped-call]
        return tensor.float() if tensor.is_floating_point() else tensor
