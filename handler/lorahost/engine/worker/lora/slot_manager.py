"""Stands in for vLLM's LoRA manager. The server decides what is in host memory; this fills the slots."""

from collections import OrderedDict
from collections.abc import Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.lora.layers import LoRAMapping
from vllm.lora.punica_wrapper import PunicaWrapperBase, get_punica_wrapper
from vllm.lora.request import LoRARequest
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

from lorahost.adapter_features import Feature
from lorahost.adapters.checksums import Checksums
from lorahost.engine import devices
from lorahost.engine.messages import PinAdapters, ReceivePiece
from lorahost.engine.worker.cpu.punica import CpuPunica
from lorahost.engine.worker.lora.adapted_model import AdaptedModel
from lorahost.engine.worker.lora.context import AnyAdaptedLayer, LoRAContext, SlotAssignment
from lorahost.engine.worker.lora.host_loader import (
    HostAdapter,
    ReceivedFile,
    lower_thread_priority,
    read_into_host,
)
from lorahost.engine.worker_env import SlotConfig, current_worker_env


def make_punica(config: VllmConfig, device: torch.device) -> PunicaWrapperBase:
    tokens, sequences = config.scheduler_config.max_num_batched_tokens, config.scheduler_config.max_num_seqs
    if not devices.has_gpu():
        return CpuPunica(tokens, sequences)
    return get_punica_wrapper(tokens, max_batches=sequences, device=device, lora_config=config.lora_config)


class SlotManager:
    """One worker's adapters: those in host memory, and the active ones, which have a device slot."""

    def __init__(self, model: nn.Module, config: VllmConfig, device: torch.device) -> None:
        slot_config = SlotConfig.of(config.additional_config)
        assert slot_config and config.lora_config, "the server sets both when it turns LoRA on"
        self.context = LoRAContext(make_punica(config, device), config.lora_config, slot_config, device)
        with torch.no_grad():
            self.model = AdaptedModel(model, config, self.context)
        self.pins = PinAdapters(frozenset(), frozenset())
        # These two are by LoRA id. The second has the least recently used first.
        self._host: dict[int, Future[HostAdapter]] = {}
        self._active: OrderedDict[int, SlotAssignment] = OrderedDict()
        # For each slot, the layers in which it is not the base.
        self._filled: list[set[AnyAdaptedLayer]] = [set() for _ in range(self.context.slots)]
        self._readers = ThreadPoolExecutor(2, "adapter", lower_thread_priority, (device,))
        env = current_worker_env()
        self._is_on_first_node = not (env and env.node)
        # On another node, by LoRA id: the files that are arriving.
        self._received: dict[int, ReceivedFile] = {}

    @property
    def active_ids(self) -> frozenset[int]:
        return frozenset(self._active)

    def receive(self, piece: ReceivePiece, data: bytes) -> None:
        if self._is_on_first_node:
            return
        if piece.lora_id not in self._received:
            self._received[piece.lora_id] = ReceivedFile(piece.file_size)
        self._received[piece.lora_id].write(piece.offset, data)

    def read(self, lora_id: int, path: str, checksums: Checksums | None = None) -> Future[HostAdapter]:
        """Starts reading the file, unless that has been done."""
        if lora_id not in self._host:
            source = path if self._is_on_first_node else self._received.pop(lora_id, ReceivedFile(0))
            self._host[lora_id] = self._readers.submit(read_into_host, source, checksums, self.model)
        return self._host[lora_id]

    # The public methods from here on are those that vLLM's model runners call.

    def set_active_adapters(self, requests: Iterable[LoRARequest | None], mapping: LoRAMapping) -> None:
        # In one order on every rank, as activating a DoRA makes the ranks communicate.
        wanted = dict(sorted((request.lora_int_id, request.lora_path) for request in requests if request))
        features: frozenset[Feature] = frozenset()
        for lora_id, path in wanted.items():
            adapter = self.read(lora_id, path).result()
            if lora_id not in self._active:
                self._activate(lora_id, adapter, keep=wanted.keys())
            self._active.move_to_end(lora_id)
            features |= adapter.features
        self.context.begin_step(mapping, features)

    def remove_adapter(self, lora_id: int) -> bool:
        self._evict(lora_id)
        self._received.pop(lora_id, None)
        return self._host.pop(lora_id, None) is not None

    def remove_all_adapters(self) -> None:
        for lora_id in list(self._host):
            self.remove_adapter(lora_id)

    def list_adapters(self) -> set[int]:
        return set(self._host)

    def add_dummy_lora(self, request: LoRARequest, rank: int) -> bool:
        """Adds an empty adapter for profiling and graph capture, whose work does not depend on its values."""
        empty: Future[HostAdapter] = Future()
        reserved = self.context.slot_config
        # It claims every feature, so that profiling sees the memory that they take.
        empty.set_result(HostAdapter(reserved.vocab_size, frozenset(reserved.features)))
        return self._host.setdefault(request.lora_int_id, empty) is empty

    def dummy_lora_cache(self) -> AbstractContextManager[None]:
        return nullcontext()

    def get_dummy_lora_warmup_rank(self, default_rank: int) -> int:
        return default_rank

    def supports_tower_connector_lora(self) -> bool:
        """False, as vLLM's way needs each model to count its encoder's rows. `hooks` has ours."""
        return False

    def _activate(self, lora_id: int, adapter: HostAdapter, keep: Collection[int]) -> None:
        vocabulary_slot = None
        if Feature.VOCABULARY in adapter.features and adapter.packed:
            holders = {
                own.vocabulary_slot: id_
                for id_, own in self._active.items()
                if own.vocabulary_slot is not None
            }
            count = self.context.slot_config.vocabulary_slots
            vocabulary_slot = self._free_slot(holders, count, keep, self.pins.vocabulary_slots)
        holders = {own.slot: id_ for id_, own in self._active.items()}
        slot = self._free_slot(holders, self.context.slots, keep, self.pins.slots)
        assignment = SlotAssignment(slot, vocabulary_slot)
        with gpu_sync_allowed(), torch.inference_mode():
            for layer in self._filled[slot] - adapter.packed.keys():
                layer.set_slot(assignment, None)
            for layer, packed in adapter.packed.items():
                layer.set_slot(assignment, packed)
            if self.model.head:
                self.model.head.set_vocab_size(slot, adapter.vocab_size)
        self._filled[slot] = set(adapter.packed)
        self._active[lora_id] = assignment
        self.context.slot_ids[slot] = lora_id

    def _free_slot(
        self, holders: dict[int, int], count: int, keep: Collection[int], pinned: Collection[int]
    ) -> int:
        """An empty one of `count` slots, or else that of the least recently used adapter, which is evicted.

        `holders` maps slots to LoRA ids. The server's `AdapterGate` ensures that not all are in `keep`.
        """
        if len(holders) < count:
            return min(set(range(count)) - holders.keys())
        idle = (slot for slot, lora_id in holders.items() if lora_id not in keep)
        slot = min(idle, key=lambda slot: holders[slot] in pinned)
        self._evict(holders[slot])
        return slot

    def _evict(self, lora_id: int) -> None:
        if assignment := self._active.pop(lora_id, None):
            self.context.slot_ids[assignment.slot] = None
