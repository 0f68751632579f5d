"""What the server tells a worker about one sequence to pool, in the `extra_kwargs` of vLLM's parameters."""

from collections.abc import Sequence
from typing import NotRequired, TypedDict

from lorahost.checkpoint.pooling.pooler import PoolingMode


class SequencePooling(TypedDict):
    """It travels with each sequence, so a worker keeps nothing of an adapter's pooler."""

    modes: Sequence[PoolingMode]
    # How many tokens at the start are left out: those of a prompt that does not count.
    skipped: int
    # vLLM's own key: the place of the first token of type 1, in a pair for a model such as BERT.
    compressed_token_type_ids: NotRequired[int]
