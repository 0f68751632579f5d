"""From transformers' name for a module to its place in vLLM's model, by the model's own mappings."""

import re
from typing import NamedTuple

from torch import nn
from vllm.model_executor.utils import get_packed_modules_mapping


class VllmModuleRef(NamedTuple):
    """Where one of transformers' modules is in vLLM's model."""

    name: str
    # Which of a fused layer's projections it is; None if it is the whole layer.
    member: int | None = None


class VllmModuleMap:
    """A lookup of the modules of one rank's model, by transformers' names."""

    def __init__(self, model: nn.Module) -> None:
        self.modules: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
        self.fused: dict[str, list[str]] = get_packed_modules_mapping(model)
        mapper = getattr(model, "hf_to_vllm_mapper", None)
        self._mapper = mapper.get_rename_mapper() if mapper else None

    def find(self, source_name: str) -> VllmModuleRef | None:
        """None if this rank does not have it."""
        renamed = self._mapper.apply_list([f"{source_name}.weight"]) if self._mapper else [source_name]
        if not renamed:
            return None
        name = renamed[0].removesuffix(".weight")
        if name in self.modules:
            return VllmModuleRef(name)
        parent, _, leaf = name.rpartition(".")
        for fused, members in self.fused.items():
            if leaf in members and f"{parent}.{fused}" in self.modules:
                return VllmModuleRef(f"{parent}.{fused}", members.index(leaf))
        if leaf in ("gate", "experts"):
            # transformers renames a mixture's block to `mlp` as it loads; vLLM keeps the checkpoint's name.
            sibling = re.compile(rf"{re.escape(parent.rpartition('.')[0])}\.\w+\.{leaf}")
            matching = [other for other in self.modules if sibling.fullmatch(other)]
            return VllmModuleRef(matching[0]) if len(matching) == 1 else None
        return None
