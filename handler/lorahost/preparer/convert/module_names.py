"""Finds the base's module for a path as a trainer wrote it."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from lorahost.checkpoint.layout import FUSED, Layout, ModuleSpec
from lorahost.errors import AdapterRefused, safe_repr

# How many names a child of the preparer keeps the parsed forms of, from one adapter to the next.
REMEMBERED_NAMES = 4096

# Added by the training process, and so absent from the names that a config is matched against.
_TRAINING_WRAPPERS = frozenset({"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
_WRAPPERS = _TRAINING_WRAPPERS | {"base_model", "model", "language_model", "pretrained_model"}
# What classes with a head call their backbone, and what sentence-transformers calls it.
_BACKBONES = frozenset({"bert", "roberta", "transformer", "auto_model"})

EXPERT = re.compile(r"(?P<experts>.+)\.(?P<index>0|[1-9][0-9]{0,5})\.(?P<projection>gate|up|down)_proj")
_LAYER = re.compile(r"(?P<stack>.+?)\.(?P<number>[0-9]+)\.")

# Mistral's own names, and Mixtral's before transformers 5.
_ALIASES = {
    "attention": "self_attn", "wq": "q_proj", "wk": "k_proj", "wv": "v_proj", "wo": "o_proj",
    "feed_forward": "mlp", "block_sparse_moe": "mlp", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj",
    "attention_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm",
    "tok_embeddings": "embed_tokens", "output": "lm_head",
}  # fmt: skip


class ModuleRef(NamedTuple):
    """A module of the base, or one that the base holds in another arrangement: fused, split or stacked."""

    name: str
    module: ModuleSpec


class ModuleResolver:
    """A lookup of the base's modules, by any spelling that trainers use."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._wrappers = _WRAPPERS if layout.head else _WRAPPERS | _BACKBONES | {layout.model_type}
        self._refs: dict[str, list[ModuleRef]] = defaultdict(list)
        for name, module in (_rearranged(layout) | layout.modules).items():
            self._refs[self._bare(name)].append(ModuleRef(name, module))

    def find(self, path: str) -> ModuleRef | None:
        bare = self._bare(path)
        if found := self._look_up(bare, path):
            return found
        aliased = ".".join(_ALIASES.get(segment, segment) for segment in bare.split("."))
        return self._look_up(aliased, path) or self._expert(aliased, path) or self._renamed(path)

    def resolve(self, path: str, key: str) -> ModuleRef:
        if found := self.find(path):
            return found
        raise AdapterRefused(
            f"{safe_repr(key)} is for a layer that this {self.layout.model_type} model does not have. "
            "Serve the adapter on the base model that it was trained on."
        )

    def _bare(self, path: str) -> str:
        bare = _without(path, self._wrappers)
        # PEFT may wrap a whole SentenceTransformer, whose first module is the backbone.
        return bare if self.layout.head else bare.removeprefix("0.")

    def _look_up(self, bare: str, path: str) -> ModuleRef | None:
        refs = self._refs.get(bare, [])
        if len(refs) > 1:
            refs = [ref for ref in refs if f".{path}".endswith(f".{ref.name}")]
        return max(refs, key=lambda ref: len(ref.name), default=None)

    def _renamed(self, path: str) -> ModuleRef | None:
        """The module that an earlier transformers had at this path."""
        current = self.layout.current_name(f"{as_trained(path)}.weight").removesuffix(".weight")
        return self._look_up(self._bare(current), current) or self._expert(self._bare(current), current)

    def _expert(self, bare: str, path: str) -> ModuleRef | None:
        match = EXPERT.fullmatch(bare)
        stack = self._look_up(match["experts"], path) if match else None
        if not match or not stack or stack.module.kind != "experts":
            return None
        count, inner, hidden = stack.module.shape
        if int(match["index"]) >= count:
            return None
        shape = (hidden, inner) if match["projection"] == "down" else (inner, hidden)
        return ModuleRef(
            f"{stack.name}.{match['index']}.{match['projection']}_proj", ModuleSpec("linear", shape)
        )


def as_trained(path: str) -> str:
    """A module's name in the model that was trained, from its path in an adapter's file."""
    return _without(path, _TRAINING_WRAPPERS).removeprefix("base_model.model.")


@lru_cache(REMEMBERED_NAMES)
def _without(path: str, segments: frozenset[str]) -> str:
    return ".".join(segment for segment in path.split(".") if segment not in segments)


def members(layout: Layout, fused: str) -> dict[str, int] | None:
    """The projections that a fused one stands for, with their rows. None if it is no such projection."""
    parent, _, leaf = fused.rpartition(".")
    names = [f"{parent}.{member}" for member in FUSED.get(leaf, ())]
    whole = layout.modules.get(fused)
    if whole is None:
        found = [layout.modules.get(name) for name in names]
        sizes = [module.shape[0] for module in found if module and module.kind == "linear"]
    elif whole.kind == "linear" and parent.endswith(("self_attn", "mlp")):
        # Elsewhere, as in CodeGen's attn.qkv_proj, the rows are in another order.
        sizes = list(layout.qkv_sizes) if leaf == "qkv_proj" else [whole.shape[0] // 2] * 2
        sizes = sizes if sum(sizes) == whole.shape[0] else []
    else:
        sizes = []
    return dict(zip(names, sizes, strict=True)) if names and len(sizes) == len(names) else None


def check_depth(expected: Iterable[str], present: Iterable[str], fix: str) -> None:
    """Refuses tensors that stop short of the last layer, the only sign of a shallower base."""
    wanted = _last_layers(expected)
    for stack, last in _last_layers(present).items():
        if last < wanted.get(stack, 0):
            raise AdapterRefused(
                f"Its tensors end at {stack}.{last}, but this model goes on to {stack}.{wanted[stack]}. "
                f"Serve the adapter on the base model that it was trained on{fix}."
            )


def _last_layers(names: Iterable[str]) -> dict[str, int]:
    last: dict[str, int] = {}
    for match in filter(None, map(_LAYER.match, names)):
        last[match["stack"]] = max(last.get(match["stack"], 0), int(match["number"]))
    return last


def _rearranged(layout: Layout) -> dict[str, ModuleSpec]:
    """The split form of each fused projection of the base, and the fused form of each split one."""
    modules = {}
    for parent in {name.rpartition(".")[0] for name in layout.modules}:
        for fused in (f"{parent}.{leaf}" for leaf in FUSED):
            if not (rows := members(layout, fused)):
                continue
            real = layout.modules.get(fused) or layout.modules[next(iter(rows))]
            for name, size in (rows | {fused: sum(rows.values())}).items():
                modules[name] = ModuleSpec("linear", (size, real.shape[1]), real.has_bias)
    return modules
