"""What every adapted layer knows: the sizes reserved at start-up, and the slots of the running step."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lorahost.engine.worker.cpu.punica import CpuPunica
from lorahost.engine.worker_env import SlotConfig

# The tensors of one module of the base, by the names that `adapters.prepared` gives them.
ModuleTensors = dict[str, Tensor]


class SlotAssignment(NamedTuple):
    slot: int
    vocabulary_slot: int | None = None


class AdaptedLayer(Protocol):
    """A place in the model that adapters can change."""

    # For each of transformers' modules that it stands for, that module's shape.
    shapes: list[tuple[int, ...]]
    # Part -> why it cannot be applied here.
    refused: dict[str, str]

    def pack(self, members: list[ModuleTensors]) -> Any:
        """Casts and lays out an adapter's tensors. Runs outside the engine's thread."""

    def set_slot(self, slots: SlotAssignment, packed: Any | None) -> None:
        """None leaves that slot as the base."""


@dataclass
class LoRAContext:
    punica: Any
    lora_config: Any
    slot_config: SlotConfig
    device: torch.device

    def __post_init__(self) -> None:
        self.slots: int = self.lora_config.max_loras
        self.dtype: torch.dtype = self.lora_config.lora_dtype
        self.on_cpu = isinstance(self.punica, CpuPunica)
        self.slot_ids: list[int | None] = [None] * self.slots
        self.reserved_bytes: Counter[str] = Counter()
        # A CPU step skips what none of its adapters uses. A captured graph must always do everything.
        self.in_use: frozenset[str] = frozenset(self.slot_config.features)
        self._mapping: Any = None
        self._mapped_slots: list[int | None] = []
        self._scored: Tensor | None = None
        # Captured graphs also read the padding after a batch's last token.
        self.punica._token_lora_indices.fill_(-1)
        self.punica._sampler_indices.fill_(-1)
        self.punica._embeddings_indices.zero_()

    def has(self, *features: str) -> bool:
        return any(feature in self.slot_config.features for feature in features)

    def per_slot(self, feature: str, *shape: int, fill: int = 0, dtype: torch.dtype | None = None) -> Tensor:
        """A buffer with a last row that is never written, which the base's slot of -1 selects."""
        return self.reserve(feature, self.slots + 1, *shape, dtype=dtype).fill_(fill)

    def reserve(self, feature: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        buffer = torch.zeros(shape, dtype=dtype or self.dtype, device=self.device)
        self.reserved_bytes[feature] += buffer.nbytes
        return buffer

    def for_engine(self, tensor: Tensor) -> Tensor:
        """In the engine's type, and where a GPU can copy it without waiting."""
        cast = tensor.to(self.dtype)
        return cast.pin_memory() if self.device.type == "cuda" else cast

    def token_slots(self, count: int) -> Tensor:
        slots: Tensor = self.punica._token_lora_indices[:count]
        return slots

    def head_slots(self, count: int) -> Tensor:
        slots: Tensor = self.punica._sampler_indices[:count]
        return slots

    def begin(self, mapping: Any) -> None:
        if mapping != self._mapping or self.slot_ids != self._mapped_slots:
            self._mapping, self._mapped_slots = mapping, list(self.slot_ids)
            self._tell_punica(mapping)

    @contextmanager
    def scoring_prompts(self, hidden_states: Tensor) -> Iterator[None]:
        """Inside, the head gets slices of these rows: one for each token, not one for each request."""
        self._scored = hidden_states
        try:
            yield
        finally:
            self._scored = None

    def align_head(self, rows: Tensor) -> None:
        if self._scored is not None:
            start = (rows.storage_offset() - self._scored.storage_offset()) // self._scored.stride(0)
            ids = self._mapping.index_mapping[start : start + len(rows)]
            self._tell_punica(replace(self._mapping, prompt_mapping=ids))
            self._mapped_slots = []

    def _tell_punica(self, mapping: Any) -> None:
        self.punica.update_metadata(mapping, self.slot_ids, self.slots + 1, self.slot_config.vocab_size)
