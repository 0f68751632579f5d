"""Stands in for vLLM's LoRA manager. The server decides what is in host memory; this fills the slots."""

from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from vllm.lora.punica_wrapper import get_punica_wrapper
from vllm.model_executor.models import supports_lora
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

from lorahost.engine.worker.cpu.punica import CpuPunica
from lorahost.engine.worker.lora.adapted_model import AdaptedModel
from lorahost.engine.worker.lora.context import AdaptedLayer, LoRAContext, SlotAssignment
from lorahost.engine.worker.lora.host_loader import HostAdapter, lower_thread_priority, read_adapter
from lorahost.engine.worker_env import SlotConfig
from lorahost.errors import SettingsError


def make_punica(config: Any, device: torch.device) -> Any:
    tokens, sequences = config.scheduler_config.max_num_batched_tokens, config.scheduler_config.max_num_seqs
    if device.type == "cpu":
        return CpuPunica(tokens, sequences)
    return get_punica_wrapper(tokens, max_batches=sequences, device=device, lora_config=config.lora_config)


class SlotManager:
    def __init__(self, model: Any, config: Any, device: torch.device) -> None:
        if not supports_lora(model):
            raise SettingsError(
                f"vLLM has no LoRA support for {type(model).__name__}. Set option.enable_lora=false."
            )
        slot_config = SlotConfig.model_validate(config.additional_config["lorahost"])
        self.context = LoRAContext(make_punica(config, device), config.lora_config, slot_config, device)
        with torch.no_grad():
            self.sites = AdaptedModel(model, self.context)
        self.pinned: set[int] = set()
        self._host: dict[int, Future[HostAdapter]] = {}
        # Least recently used first.
        self._seats: OrderedDict[int, SlotAssignment] = OrderedDict()
        self._changed: list[set[AdaptedLayer]] = [set() for _ in range(self.context.slots)]
        self._readers = ThreadPoolExecutor(2, "adapter", lower_thread_priority, (device,))

    def read(self, adapter_id: int, path: str) -> Future[HostAdapter]:
        """Starts reading the file, which is named by its digest, unless that has been done."""
        if adapter_id not in self._host:
            self._host[adapter_id] = self._readers.submit(read_adapter, path, Path(path).stem, self.sites)
        return self._host[adapter_id]

    def seated(self) -> list[int]:
        return list(self._seats)

    # The rest is what vLLM's model runners call.

    def set_active_adapters(self, requests: Iterable[Any], mapping: Any) -> None:
        # In one order on every rank, as seating a DoRA makes the ranks talk.
        wanted = dict(sorted((request.lora_int_id, request.lora_path) for request in requests if request))
        features: frozenset[str] = frozenset()
        for adapter_id, path in wanted.items():
            adapter = self.read(adapter_id, path).result()
            if adapter_id not in self._seats:
                self._seat(adapter_id, adapter, keep=set(wanted))
            self._seats.move_to_end(adapter_id)
            features |= adapter.features
        if self.context.on_cpu:
            self.context.in_use = features
        self.context.begin(mapping)

    def remove_adapter(self, adapter_id: int) -> bool:
        self._unseat(adapter_id)
        return self._host.pop(adapter_id, None) is not None

    def remove_all_adapters(self) -> None:
        for adapter_id in list(self._host):
            self.remove_adapter(adapter_id)

    def list_adapters(self) -> set[int]:
        return set(self._host)

    def add_dummy_lora(self, request: Any, rank: int) -> bool:
        """For profiling and graph capture, whose work does not depend on what a slot holds."""
        empty: Future[HostAdapter] = Future()
        empty.set_result(HostAdapter(self.context.slot_config.vocab_size))
        return self._host.setdefault(request.lora_int_id, empty) is empty

    def dummy_lora_cache(self) -> AbstractContextManager[None]:
        return nullcontext()

    def get_dummy_lora_warmup_rank(self, default_rank: int) -> int:
        return default_rank

    def supports_tower_connector_lora(self) -> bool:
        return False

    def _seat(self, adapter_id: int, adapter: HostAdapter, keep: set[int]) -> None:
        vocabulary_slot = None
        if "vocabulary" in adapter.features:
            vocabulary_slot = self._vacate("vocabulary_slot", self.context.slot_config.vocabulary_slots, keep)
        slots = SlotAssignment(self._vacate("slot", self.context.slots, keep), vocabulary_slot)
        with gpu_sync_allowed(), torch.inference_mode():
            for site in self._changed[slots.slot] - adapter.packed.keys():
                site.set_slot(slots, None)
            for site, packed in adapter.packed.items():
                site.set_slot(slots, packed)
            if self.sites.head:
                self.sites.head.limit(slots.slot, adapter.vocab_size)
        self._changed[slots.slot] = set(adapter.packed)
        self._seats[adapter_id] = slots
        self.context.slot_ids[slots.slot] = adapter_id

    def _vacate(self, kind: str, count: int, keep: set[int]) -> int:
        """A free slot of that kind. The server's gate sees to it that some holder is not in `keep`."""
        held = {getattr(slots, kind): adapter_id for adapter_id, slots in self._seats.items()}
        held.pop(None, None)
        if len(held) < count:
            return min(set(range(count)) - held.keys())
        idle = (index for index, adapter_id in held.items() if adapter_id not in keep)
        index: int = min(idle, key=lambda index: held[index] in self.pinned)
        self._unseat(held[index])
        return index

    def _unseat(self, adapter_id: int) -> None:
        if slots := self._seats.pop(adapter_id, None):
            self.context.slot_ids[slots.slot] = None
