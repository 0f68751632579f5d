"""What preparing an adapter may ask of the base model."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from lorahost.checkpoint.layout import Layout

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class BaseCheckpoint:
    layout: Layout
    # Holds the base's config and tokenizer.
    folder: Path
    # A whole parameter by its transformers name, such as `lm_head.weight`, in its stored type. None if
    # the base keeps it quantised. It may be fetched from S3, so plain adapters never call this.
    read_weight: Callable[[str], "Tensor | None"]
