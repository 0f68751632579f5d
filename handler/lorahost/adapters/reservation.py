"""The buffers that an engine makes for adapters at start-up, sized by the settings and by need."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from lorahost.adapter_features import FEATURES, Feature
from lorahost.adapters.prepared import PreparedAdapter
from lorahost.checkpoint.layout import FUSED, Layout
from lorahost.checkpoint.safetensors_io import SafetensorsHeader
from lorahost.settings import Settings
from lorahost.settings.schema import LARGEST_RANK

# The only ranks that vLLM's kernels are built for.
ENGINE_RANKS = (8, 16, 32, 64, 128, 256, 320, LARGEST_RANK)
_DEFAULT_RANK = 64
_DEFAULT_ROWS = 256

# The layers whose slots have a rank of their own, as they are large and few adapters use them.
# "embedding" stands for the head too.
OptionalKind = Literal["experts", "embedding"]
RANK_OPTIONS: dict[OptionalKind, str] = {
    "experts": "max_expert_lora_rank",
    "embedding": "max_embedding_lora_rank",
}
OPTIONAL_KIND_OF: dict[str, OptionalKind] = {
    "experts": "experts",
    "embedding": "embedding",
    "head": "embedding",
}


@dataclass(frozen=True)
class Reservation:
    """The buffers that the engine makes at start-up."""

    rank: int
    # At most `rank`. 0 reserves nothing.
    optional_ranks: dict[OptionalKind, int]
    features: frozenset[Feature]
    # Both how many rows of the embedding an adapter may replace, and how many ids it may add.
    token_rows: int


def engine_rank(rank: int) -> int:
    return next(allowed for allowed in (0, *ENGINE_RANKS) if allowed >= min(rank, LARGEST_RANK))


def reserve(settings: Settings, layout: Layout, adapters: list[PreparedAdapter]) -> Reservation:
    """Sizes the buffers by the settings, and where those are unset, to fit the start-up adapters."""
    given = {kind: getattr(settings, option) for kind, option in RANK_OPTIONS.items()}
    wanted = [_DEFAULT_RANK, *filter(None, given.values()), *(adapter.summary.rank for adapter in adapters)]
    rank = engine_rank(settings.max_lora_rank or max(wanted))
    optional = {kind: rank if own is None else min(rank, engine_rank(own)) for kind, own in given.items()}
    features = settings.adapter_features
    if features is None:
        features = frozenset(name for adapter in adapters for name in adapter.summary.features)
    features |= {implied for feature in features for implied in FEATURES[feature].implies}
    rows = settings.max_added_tokens
    if rows is None:
        rows = max([_DEFAULT_ROWS, *(rows_needed(adapter, layout) for adapter in adapters)])
    return Reservation(rank, optional, features, rows if Feature.TOKENS in features else 0)


def ranks_needed(headers: Iterable[SafetensorsHeader], layout: Layout) -> dict[OptionalKind, int]:
    """The largest rank that the adapters with these headers have on each optional kind of layer."""
    ranks = dict.fromkeys(RANK_OPTIONS, 0)
    for header in headers:
        for key, tensor in header.tensors.items():
            name, _, part = key.partition(":")
            module = layout.modules.get(name)
            if module and (kind := OPTIONAL_KIND_OF.get(module.kind)) and part.split("_")[-1] == "a":
                ranks[kind] = max(ranks[kind], tensor.shape[-2])
    return ranks


def rows_needed(adapter: PreparedAdapter, layout: Layout) -> int:
    return max(adapter.summary.replaced_rows, adapter.summary.vocab_size - layout.vocab_size)


def is_targeted(module: str, target_modules: Iterable[str] | None) -> bool:
    """Whether option.lora_target_modules lets adapters change this layer."""
    targets = set(target_modules or ())
    # vLLM keeps these in one layer, so naming one of them turns all on.
    for fused, members in FUSED.items():
        if targets & {fused, *members}:
            targets |= {fused, *members}
    return not targets or bool({module, module.rpartition(".")[2]} & targets)


def describe_slots(kind: str, reserved: Reservation) -> str:
    """Names a kind of slot ("linear", an optional kind or a feature) and the option that sizes it."""
    ranks = reserved.optional_ranks
    return {
        "linear": f"linear layers (option.max_lora_rank={reserved.rank})",
        "experts": f"experts (option.max_expert_lora_rank={ranks['experts']})",
        "embedding": f"the embedding and the head (option.max_embedding_lora_rank={ranks['embedding']})",
    }.get(kind, f"the feature {kind} (option.adapter_features)")
