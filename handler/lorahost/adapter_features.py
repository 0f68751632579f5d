"""The one table of what an adapter can do beyond plain LoRA. Each feature needs buffers in the engine."""

from enum import StrEnum
from typing import NamedTuple


class Feature(StrEnum):
    """A feature's name, as option.adapter_features and a prepared adapter's summary spell it."""

    DORA = "dora"
    IA3 = "ia3"
    BIAS = "bias"
    NORMS = "norms"
    TOKENS = "tokens"
    VOCABULARY = "vocabulary"


class FeatureSpec(NamedTuple):
    """How a feature shows in a prepared adapter, and what it asks of a server."""

    # The tensors that need the feature: each part's name, and its number of dimensions.
    parts: tuple[tuple[str, int], ...]
    # Completes the sentence "The adapter ..." in a refusal.
    effect: str
    # The features whose buffers this one also uses.
    implies: tuple[Feature, ...] = ()


FEATURES = {
    Feature.DORA: FeatureSpec((("magnitude", 1),), "is a DoRA"),
    Feature.IA3: FeatureSpec((("input_scale", 1), ("output_scale", 1)), "is an IA3"),
    Feature.BIAS: FeatureSpec((("bias", 1),), "changes biases"),
    Feature.NORMS: FeatureSpec((("weight", 1), ("norm_bias", 1)), "replaces norms"),
    Feature.TOKENS: FeatureSpec((("rows", 2),), "adds, removes or retrains tokens"),
    Feature.VOCABULARY: FeatureSpec(
        (("weight", 2),), "replaces the whole embedding or head", (Feature.TOKENS,)
    ),
}


def feature_of(part: str, dimensions: int) -> Feature | None:
    """The feature that a tensor of a prepared adapter needs. None for plain LoRA's tensors."""
    return next((feature for feature, spec in FEATURES.items() if (part, dimensions) in spec.parts), None)
