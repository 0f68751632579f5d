"""From what a pooler gives to what a caller gets: embeddings that are cut and normalised, and scores.

numpy is imported on use, as it starts threads and the engine is forked after this module is loaded.
"""

from typing import TYPE_CHECKING, Literal, TypeAlias

from lorahost.checkpoint.pooling.pooler import PoolerConfig

if TYPE_CHECKING:
    from numpy import float32
    from numpy.typing import NDArray

Floats: TypeAlias = "NDArray[float32]"
Activation = Literal["identity", "sigmoid", "softmax"]
# A rule to find one in a pooler. "stated" also heeds the one that a CrossEncoder's files name.
ActivationRule = Literal["by_labels", "stated"]

_SMALLEST_NORM = 1e-12


def normalized(rows: Floats) -> Floats:
    """Each row at length 1. A row of zeros stays as it is."""
    import numpy

    norms = numpy.sqrt(numpy.square(rows, dtype="float64").sum(-1, keepdims=True))
    unit: Floats = (rows / norms.clip(_SMALLEST_NORM)).astype("float32")
    return unit


def activation_of(pooler: PoolerConfig, asked: Activation | ActivationRule) -> Activation:
    if asked != "by_labels" and asked != "stated":
        return asked
    if pooler.problem_type == "regression":
        return "identity"
    if asked == "stated" and pooler.activation and not pooler.problem_type:
        return pooler.activation
    return "sigmoid" if pooler.problem_type == "multi_label_classification" or pooler.size == 1 else "softmax"


def activated(logits: Floats, activation: Activation) -> Floats:
    import numpy

    if activation == "identity":
        return logits
    wide = logits.astype("float64")
    # Both as the exponential of a logarithm, which cannot overflow.
    if activation == "sigmoid":
        logarithms = -numpy.logaddexp(0, -wide)
    else:
        shifted = wide - wide.max(-1, keepdims=True)
        logarithms = shifted - numpy.log(numpy.exp(shifted).sum(-1, keepdims=True))
    scores: Floats = numpy.exp(logarithms).astype("float32")
    return scores
