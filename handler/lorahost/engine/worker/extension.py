"""The calls that the server makes to each worker, between two steps."""

import logging
from typing import Any

from lorahost import __version__
from lorahost.engine.plugin import is_registered
from lorahost.engine.worker.lora.host_loader import Damaged
from lorahost.engine.worker.lora.slot_manager import SlotManager

log = logging.getLogger(__name__)


class WorkerCalls:
    """vLLM adds these methods to its worker, hence their prefix."""

    model_runner: Any

    def lorahost_version(self) -> str | None:
        """None where the plugin is missing, which vLLM itself would only log."""
        return __version__ if is_registered() else None

    def lorahost_describe(self, shapes: dict[str, list[int]]) -> dict[str, Any]:
        """Which of these modules adapters can change on this rank, and which parts of those they cannot."""
        manager: SlotManager = self.model_runner.lora_manager
        served = {}
        for name, shape in shapes.items():
            found = manager.sites.find(name)
            if found and found[0].shapes[found[1]] == tuple(shape):
                served[name] = found[0].refused
        return {"served": served, "reserved": dict(manager.context.reserved_bytes)}

    def lorahost_read(self, adapter_id: int, path: str) -> str:
        """Starts reading an adapter, and tells how far that is. Never waits."""
        reading = self.model_runner.lora_manager.read(adapter_id, path)
        if not reading.done():
            return "reading"
        if isinstance(reading.exception(), Damaged):
            return "damaged"
        if reading.exception():
            log.error("Reading an adapter failed", exc_info=reading.exception())
            return "failed"
        return "ready"

    def lorahost_forget(self, adapter_id: int) -> None:
        self.model_runner.lora_manager.remove_adapter(adapter_id)

    def lorahost_pin(self, adapter_ids: list[int]) -> None:
        self.model_runner.lora_manager.pinned = set(adapter_ids)

    def lorahost_count(self) -> dict[str, int]:
        manager: SlotManager = self.model_runner.lora_manager
        return {"device": len(manager.seated()), "host": len(manager.list_adapters())}
