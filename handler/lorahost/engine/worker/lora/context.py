"""What every adapted layer knows: the sizes reserved at start-up, and the slots of the running step."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor
from vllm.config import LoRAConfig
from vllm.lora.layers import LoRAMapping
from vllm.lora.punica_wrapper import PunicaWrapperBase

from lorahost.adapter_features import Feature
from lorahost.engine.worker.cpu.punica import CpuPunica
from lorahost.engine.worker_env import SlotConfig

# The tensors of one module of the base, by the names that `adapters.prepared` gives them.
ModuleTensors = dict[str, Tensor]
Packed = TypeVar("Packed")


class SlotAssignment(NamedTuple):
    """The device slot of an active adapter, and its vocabulary slot if it has a whole embedding or head."""

    slot: int
    vocabulary_slot: int | None = None


class CannotAdapt(Exception):
    """Why adapters cannot change a layer. It completes "Its tensors for ... would go unused: "."""


class AdaptedLayer(Protocol[Packed]):
    """A layer that adapters can change. Its members are the modules of transformers' that it stands for."""

    # Part -> why it cannot be applied here.
    refused: dict[str, str]

    def pack(self, modules: dict[str, ModuleTensors]) -> Packed:
        """Lays out an adapter's tensors for its members, for `set_slot`. Runs outside the engine's thread."""

    def set_slot(self, assignment: SlotAssignment, packed: Packed | None) -> None:
        """Copies an adapter into its slot. With None, that slot leaves this layer as the base has it."""


# Each kind of layer packs in a form of its own, which only that layer reads.
AnyAdaptedLayer = AdaptedLayer[Any]


@dataclass
class LoRAContext:
    """The state that all adapted layers of a worker share."""

    punica: PunicaWrapperBase
    lora_config: LoRAConfig
    slot_config: SlotConfig
    device: torch.device

    def __post_init__(self) -> None:
        self.slots: int = self.lora_config.max_loras
        assert isinstance(self.lora_config.lora_dtype, torch.dtype), "vLLM has resolved it to the model's"
        self.dtype = self.lora_config.lora_dtype
        self.cpu_punica = self.punica if isinstance(self.punica, CpuPunica) else None
        self.on_cpu = self.cpu_punica is not None
        # The LoRA id in each slot.
        self.slot_ids: list[int | None] = [None] * self.slots
        self.reserved_bytes: Counter[str] = Counter()
        # The features that the running step's adapters have. The head, which is never captured, skips others.
        self.step_features: frozenset[Feature] = frozenset(self.slot_config.features)
        # The features that other layers compute: the step's on a CPU, and always all in a captured graph.
        self.in_use = self.step_features
        # The slot of the images that are being encoded; -1 for the base.
        self.encoder_slot = -1
        self._mapping = LoRAMapping((), ())
        self._mapped_slots: list[int | None] = []
        self._scored: Tensor | None = None
        # Captured graphs also read the padding after a batch's last token.
        self.punica._token_lora_indices.fill_(-1)
        self.punica._sampler_indices.fill_(-1)
        self.punica._embeddings_indices.zero_()

    def has(self, *features: Feature) -> bool:
        """Whether any of these features is reserved."""
        return any(feature in self.slot_config.features for feature in features)

    def per_slot(
        self, feature: Feature, *shape: int, fill: int = 0, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Reserves a row for each slot, and a last, constant one, which the base's slot of -1 selects."""
        return self.reserve(feature, self.slots + 1, *shape, dtype=dtype).fill_(fill)

    def reserve(self, kind: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Zeros on the device, counted under a kind of slot for start-up's log."""
        buffer = torch.zeros(shape, dtype=dtype or self.dtype, device=self.device)
        self.reserved_bytes[kind] += buffer.nbytes
        return buffer

    def for_engine(self, tensor: Tensor) -> Tensor:
        """Casts to the engine's type, in memory from which a GPU can copy without waiting."""
        cast = tensor.to(self.dtype)
        return cast.pin_memory() if self.device.type == "cuda" else cast

    def token_slots(self, count: int) -> Tensor:
        """The slot of each token of the running step; -1 for the base."""
        return self.punica._token_lora_indices[:count]

    def encoder_slots(self, _count: int) -> Tensor:
        """The one slot of all the rows that the image encoder is given."""
        return torch.full([1], self.encoder_slot, device=self.device)

    @contextmanager
    def encoding_for(self, lora_id: int) -> Iterator[None]:
        """Marks the block in which the image encoder runs for that adapter, or with 0 for the base."""
        self.encoder_slot = self.slot_ids.index(lora_id) if lora_id else -1
        try:
            yield
        finally:
            self.encoder_slot = -1

    def head_slots(self, count: int) -> Tensor:
        """The slot of each row that the head is given; -1 for the base."""
        return self.punica._sampler_indices[:count]

    def begin_step(self, mapping: LoRAMapping, features: frozenset[Feature] = frozenset()) -> None:
        self.step_features = features
        if self.on_cpu:
            self.in_use = features
        if mapping != self._mapping or self.slot_ids != self._mapped_slots:
            self._mapping, self._mapped_slots = mapping, list(self.slot_ids)
            self._tell_punica(mapping)

    @contextmanager
    def scoring_prompts(self, hidden_states: Tensor) -> Iterator[None]:
        """Marks the block in which the head gets slices of these rows, one row for each token of a prompt."""
        self._scored = hidden_states
        try:
            yield
        finally:
            self._scored = None

    def align_head(self, rows: Tensor) -> None:
        """While prompts are scored, gives each of these rows the slot of its token."""
        if self._scored is not None:
            start = (rows.storage_offset() - self._scored.storage_offset()) // self._scored.stride(0)
            ids = self._mapping.index_mapping[start : start + len(rows)]
            self._tell_punica(replace(self._mapping, prompt_mapping=ids))
            self._mapped_slots = []

    def _tell_punica(self, mapping: LoRAMapping) -> None:
        self.punica.update_metadata(mapping, self.slot_ids, self.slots + 1, self.slot_config.vocab_size)
