"""Answers the server's messages inside a worker."""

import errno
import traceback
from concurrent import futures
from typing import cast

from vllm.v1.worker.lora_model_runner_mixin import LoRAModelRunnerMixin

from lorahost import __version__
from lorahost.engine import messages
from lorahost.engine.interface import AdapterCounts, DamagedFile
from lorahost.engine.worker import hooks
from lorahost.engine.worker.lora.slot_manager import SlotManager


class WorkerExtension:
    """The class that vLLM adds to the bases of its worker, so that RPC reaches its one method."""

    model_runner: LoRAModelRunnerMixin

    def lorahost_answer(self, name: str, data: bytes, payload: bytes) -> bytes:
        message = messages.Message.load(name, data)
        if isinstance(message, messages.GetVersion):
            return message.dump_reply(__version__ if hooks.are_installed() else None)
        return _answer(message, payload, cast(SlotManager, self.model_runner.lora_manager))


def _answer(message: object, payload: bytes, manager: SlotManager) -> bytes:
    match message:
        case messages.DescribeLayers():
            return message.dump_reply(manager.model.report())
        case messages.ReceivePiece():
            manager.receive(message, payload)
            return message.dump_reply(None)
        case messages.ReadAdapter(lora_id, path, checksums, wait_seconds):
            reading = manager.read(lora_id, path, checksums)
            futures.wait([reading], wait_seconds)
            return message.dump_reply(
                _finished(reading.exception()) if reading.done() else messages.ReadProgress("reading")
            )
        case messages.UnloadAdapter(lora_id):
            manager.remove_adapter(lora_id)
            return message.dump_reply(None)
        case messages.PinAdapters():
            manager.pins = message
            return message.dump_reply(None)
        case messages.CountAdapters():
            active = manager.active_ids
            return message.dump_reply(AdapterCounts(len(active), len(manager.list_adapters()), active))
    raise TypeError(f"A worker has no answer to {message}.")


def _finished(error: BaseException | None) -> messages.ReadProgress:
    if error is None:
        return messages.ReadProgress("ready")
    if isinstance(error, DamagedFile):
        return messages.ReadProgress("damaged")
    if _is_out_of_memory(error):
        return messages.ReadProgress("out of memory")
    return messages.ReadProgress("failed", "".join(traceback.format_exception(error)))


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):
        # torch has no class of exception for host memory, pinned or not.
        return any(words in str(error) for words in ("can't allocate memory", "out of memory"))
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
