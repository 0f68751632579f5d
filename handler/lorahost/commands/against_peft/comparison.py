"""The result of comparing the engine with PEFT, and how much of a difference rounding explains."""

from typing import NamedTuple

# The largest difference from float32 that rounding explains: in a log-prob, in a logit, or in an embedding
# as a share of its root mean square.
TOLERANCES = {"float32": 0.002, "float16": 0.1, "bfloat16": 0.6}
# A random adapter's effect is this many tolerances at least, or one that is ignored would pass too.
_EFFECT_IN_TOLERANCES, _LEAST_EFFECT = 3, 0.2


class Comparison(NamedTuple):
    """The largest difference between lorahost and PEFT, for the base or for one adapter."""

    subject: str
    difference: float
    # The largest difference between PEFT with the adapter and without, for scale. None for the base.
    effect: float | None
    # What differs.
    measure: str = "log-prob"


def least_effect(dtype: str) -> float:
    return max(_LEAST_EFFECT, _EFFECT_IN_TOLERANCES * TOLERANCES[dtype])
