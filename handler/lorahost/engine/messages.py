"""The messages that the server sends to every worker, each with the type of its reply.

vLLM's RPC keeps no types, so a message travels as the name of its class and its JSON.
"""

from dataclasses import dataclass
from functools import cache
from typing import Generic, Literal, TypeVar, get_args

from pydantic import TypeAdapter

from lorahost.adapters.checksums import Checksums
from lorahost.engine.interface import AdapterCounts

Reply = TypeVar("Reply")


class Message(Generic[Reply]):
    """A request to a worker, which answers between two steps. It never waits, unless it is told to."""

    def dump(self) -> tuple[str, bytes]:
        return type(self).__name__, _codec(type(self)).dump_json(self)

    @staticmethod
    def load(name: str, data: bytes) -> object:
        kinds = {kind.__name__: kind for kind in Message.__subclasses__()}
        return _codec(kinds[name]).validate_json(data)

    def dump_reply(self, reply: Reply) -> bytes:
        return _codec(self._reply_type()).dump_json(reply, warnings="error")

    def load_reply(self, data: bytes) -> Reply:
        return _codec(self._reply_type()).validate_json(data)

    def _reply_type(self) -> type[Reply]:
        (base,) = vars(type(self))["__orig_bases__"]
        kind: type[Reply] = get_args(base)[0]
        return kind


def _codec(kind: type[Reply]) -> TypeAdapter[Reply]:
    return _cached_type_adapter(kind)  # type: ignore[arg-type]


_cached_type_adapter = cache(TypeAdapter)


@dataclass(frozen=True)
class LayerReport:
    """What adapters can change on one rank."""

    # The modules of transformers' that this rank adapts.
    adapted: list[str]
    # Those that it holds and does not call. Another pipeline stage may.
    uncalled: list[str]
    # `module` or `module:part` -> why no adapter may change it, whatever the other ranks say.
    refused: dict[str, str]
    # By kind of slot: "linear", "experts", "embedding", or a feature.
    reserved_bytes: dict[str, int]


@dataclass(frozen=True)
class ReadProgress:
    """How far a worker is with reading an adapter."""

    state: Literal["reading", "ready", "damaged", "out of memory", "failed"]
    # Of the exception, in the state "failed".
    traceback: str = ""


@dataclass(frozen=True)
class GetVersion(Message[str | None]):
    """Asks for lorahost's version. The reply is None if the plugin is missing, which vLLM only logs."""


@dataclass(frozen=True)
class DescribeLayers(Message[LayerReport]):
    """Asks which of transformers' modules adapters can change."""


@dataclass(frozen=True)
class ReceivePiece(Message[None]):
    """Gives the workers on other nodes a piece of a prepared adapter. Its bytes travel beside the message."""

    lora_id: int
    file_size: int
    offset: int


@dataclass(frozen=True)
class ReadAdapter(Message[ReadProgress]):
    """Starts reading a prepared adapter into host memory. Sent again, it asks how far that is.

    The path is on node 0. A worker on another node reads the pieces that it was sent instead.
    """

    lora_id: int
    path: str
    checksums: Checksums
    # How long the worker may wait for the end before it replies. The engine takes no step meanwhile.
    wait_seconds: float = 0


@dataclass(frozen=True)
class UnloadAdapter(Message[None]):
    """Frees an adapter's host memory and its slots."""

    lora_id: int


@dataclass(frozen=True)
class PinAdapters(Message[None]):
    """Names, by LoRA id, the adapters that are the last to be evicted from each kind of slot."""

    slots: frozenset[int]
    vocabulary_slots: frozenset[int]


@dataclass(frozen=True)
class CountAdapters(Message[AdapterCounts]):
    """Asks how many adapters are in device slots and in host memory."""
