"""Sorts a PEFT state dict by module, whatever wrappers and adapter name its keys carry."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

from torch import Tensor

from lorahost.adapters.prepared import is_zero
from lorahost.errors import AdapterRefused, safe_repr
from lorahost.preparer.convert.module_names import REMEMBERED_NAMES, ModuleRef, ModuleResolver
from lorahost.preparer.convert.parsed_adapter import unused
from lorahost.preparer.formats.peft_targets import spellings

_KEY = re.compile(
    r"(?P<path>.+?)(?P<inner>(?:\.token_adapter|\.base_layer|\.original_module)*)"
    r"(?:\.(?P<holder>lora_[ABE]|lora_embedding_[AB]|lora_magnitude_vector|ia3_l|trainable_tokens_delta"
    r"|modules_to_save)(?:\.(?!(?:weight|bias)$)(?P<adapter>[^.]+))?)?"
    r"(?:\.(?P<parameter>weight|bias))?"
)


class _Key(NamedTuple):
    """A tensor's key, and the groups that `_KEY` finds in it."""

    text: str
    path: str
    inner: str
    holder: str | None
    adapter: str | None
    parameter: str | None


# The adapters of one base mostly have the same keys.
@lru_cache(REMEMBERED_NAMES)
def _parse(key: str) -> _Key | None:
    match = _KEY.fullmatch(key)
    return _Key(key, **match.groupdict()) if match else None


@dataclass
class TensorGroup:
    """One module's tensors by role: `lora_A`, `lora_B.bias`, `weight`, `base.weight` and so on."""

    ref: ModuleRef
    path: str
    tensors: dict[str, Tensor] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)

    @cached_property
    def names(self) -> list[str]:
        return spellings(self.ref, self.path)

    def take(self, role: str) -> Tensor | None:
        return self.tensors.pop(role, None)

    def refuse_rest(self, reason: str) -> None:
        if self.tensors:
            raise unused(self.keys[next(iter(self.tensors))], reason)


def drop_zero_pairs(tensors: dict[str, Tensor], resolver: ModuleResolver, *, is_plain: bool) -> list[str]:
    """Removes the pairs with an all-zero half, which training never reached. Returns their paths.

    Unless the adapter is a plain LoRA such a pair may matter, so then only those of absent layers go.
    """
    paths: dict[str, list[_Key]] = defaultdict(list)
    for key in filter(None, map(_parse, tensors)):
        if (key.holder or "").startswith("lora_") and not key.inner:
            paths[key.path].append(key)
    dropped = []
    for path, keys in paths.items():
        halves = [tensors[key.text] for key in keys if _is_half(key)]
        if len(halves) != 2 or not all(map(Tensor.numel, halves)) or not any(map(is_zero, halves)):
            continue
        if (is_plain and len(keys) == 2) or not resolver.find(path):
            dropped.append(path)
            for key in keys:
                del tensors[key.text]
    return dropped


def _is_half(key: _Key) -> bool:
    return (key.holder or "").endswith(("_A", "_B")) and key.parameter != "bias"


def group_tensors(tensors: dict[str, Tensor], resolver: ModuleResolver) -> dict[str, TensorGroup]:
    """Empties `tensors`, so that each is freed once its group is read."""
    groups: dict[str, TensorGroup] = {}
    by_path: dict[str, TensorGroup] = {}
    adapters = set()
    for key in list(tensors):
        parsed = _parse(key)
        if not parsed or not (parsed.holder or parsed.parameter):
            raise unused(key, "it is no parameter of a LoRA, AdaLoRA or IA3 adapter", "Save with PEFT again")
        if (group := by_path.get(parsed.path)) is None:
            ref = resolver.resolve(parsed.path, key)
            group = by_path[parsed.path] = groups.setdefault(ref.name, TensorGroup(ref, parsed.path))
        role = _role(parsed, group.ref)
        if role in group.tensors:
            raise AdapterRefused(
                f"{safe_repr(group.keys[role])} and {safe_repr(key)} are the same parameter. "
                "Save one adapter, once."
            )
        group.tensors[role], group.keys[role] = tensors.pop(key), key
        adapters.add(parsed.adapter)
    if len(named := sorted(filter(None, adapters))) > 1:
        raise AdapterRefused(
            f"Its tensors belong to several adapters, {safe_repr(named)}. Save each by itself."
        )
    return groups


def _role(key: _Key, ref: ModuleRef) -> str:
    holder, parameter = key.holder, key.parameter
    if holder in (None, "modules_to_save"):
        return f"{'saved.' if holder else 'base.' if key.inner else ''}{parameter}"
    # Two parameters of one module are adapted by nesting one wrapper in the other.
    nested = "inner." if key.inner and ref.module.kind == "experts" else ""
    return f"{nested}{holder}{'.bias' if parameter == 'bias' else ''}"
