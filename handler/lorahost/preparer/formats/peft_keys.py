"""Sorts a PEFT state dict by module, whatever wrappers and adapter name its keys carry."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from lorahost.adapters.prepared import is_zero
from lorahost.errors import AdapterRefused, safe_repr
from lorahost.preparer.convert.module_names import ModuleRef, ModuleResolver
from lorahost.preparer.convert.parsed_adapter import unused
from lorahost.preparer.formats.peft_targets import spellings

_KEY = re.compile(
    r"(?P<path>.+?)(?P<inner>(?:\.token_adapter|\.base_layer|\.original_module)*)"
    r"(?:\.(?P<holder>lora_[ABE]|lora_embedding_[AB]|lora_magnitude_vector|ia3_l|trainable_tokens_delta"
    r"|modules_to_save)(?:\.(?!(?:weight|bias)$)(?P<adapter>[^.]+))?)?"
    r"(?:\.(?P<parameter>weight|bias))?"
)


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
    paths: dict[str, list[re.Match[str]]] = defaultdict(list)
    for match in filter(None, map(_KEY.fullmatch, tensors)):
        if (match["holder"] or "").startswith("lora_") and not match["inner"]:
            paths[match["path"]].append(match)
    dropped = []
    for path, matches in paths.items():
        halves = [
            tensors[one[0]] for one in matches if one["holder"][-2:] in ("_A", "_B") and not _is_bias(one)
        ]
        if len(halves) != 2 or not all(half.numel() for half in halves) or not any(map(is_zero, halves)):
            continue
        if (is_plain and len(matches) == 2) or not resolver.find(path):
            dropped.append(path)
            for match in matches:
                del tensors[match[0]]
    return dropped


def _is_bias(match: re.Match[str]) -> bool:
    return match["parameter"] == "bias"


def group_tensors(tensors: dict[str, Tensor], resolver: ModuleResolver) -> dict[str, TensorGroup]:
    """Empties `tensors`, so that each is freed once its group is read."""
    groups: dict[str, TensorGroup] = {}
    adapters = set()
    for key in list(tensors):
        match = _KEY.fullmatch(key)
        if not match or not (match["holder"] or match["parameter"]):
            raise unused(key, "it is no parameter of a LoRA, AdaLoRA or IA3 adapter", "Save with PEFT again")
        ref = resolver.resolve(match["path"], key)
        group = groups.setdefault(ref.name, TensorGroup(ref, match["path"]))
        role = _role(match, ref)
        if role in group.tensors:
            raise AdapterRefused(
                f"{safe_repr(group.keys[role])} and {safe_repr(key)} are the same parameter. "
                "Save one adapter, once."
            )
        group.tensors[role], group.keys[role] = tensors.pop(key), key
        adapters.add(match["adapter"])
    if len(named := sorted(adapters - {None})) > 1:
        raise AdapterRefused(
            f"Its tensors belong to several adapters, {safe_repr(named)}. Save each by itself."
        )
    return groups


def _role(match: re.Match[str], ref: ModuleRef) -> str:
    holder, parameter = match["holder"], match["parameter"]
    if holder in (None, "modules_to_save"):
        return f"{'saved.' if holder else 'base.' if match['inner'] else ''}{parameter}"
    # Two parameters of one module are adapted by nesting one wrapper in the other.
    nested = "inner." if match["inner"] and ref.module.kind == "experts" else ""
    return f"{nested}{holder}{'.bias' if parameter == 'bias' else ''}"
