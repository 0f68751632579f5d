"""Sends messages to every worker of every engine, on whichever node it is, through vLLM's own channel."""

import asyncio
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import cast

from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import AsyncMPClient
from vllm.v1.engine.exceptions import EngineDeadError

from lorahost.engine import messages
from lorahost.engine.frontend.vllm_errors import engine_errors
from lorahost.engine.interface import AdapterCounts, DamagedFile, HostAdapterHandle
from lorahost.errors import ChildFailed, NoRoom

# A busy engine takes one piece between two steps, and waits while it crosses the network to each worker.
# So smaller pieces make a load slower, and larger ones make a stream's gaps longer.
PIECE_BYTES = 8 * 2**20
# A pause between two polls is this share of the time so far, so that polling adds no more to a load.
_POLL_SHARE, _SHORTEST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.05, 0.002, 0.1
# An idle engine waits for the adapter instead, and a request that comes meanwhile waits this long at most.
_IDLE_WAIT_SECONDS = 0.01


class Workers:
    """The server's handle on all the workers."""

    def __init__(self, llm: AsyncLLM) -> None:
        self._llm, self._core = llm, cast(AsyncMPClient, llm.engine_core)
        self._has_other_nodes = llm.vllm_config.parallel_config.nnodes > 1
        # One piece is on its way at a time, however many adapters are loading.
        self._sending = asyncio.Lock()
        # The engine waits for one adapter at a time, or the waits would add up.
        self._waiting = asyncio.Lock()

    async def ask(
        self, message: messages.Message[messages.Reply], payload: bytes = b""
    ) -> list[messages.Reply]:
        """Every worker's reply. `AsyncLLM.collective_rpc` would return those of the first engine alone."""
        call = "collective_rpc", "lorahost_answer", None, (*message.dump(), payload), None
        # `call_utility_all_async` does this too, from vLLM 0.32 on.
        engines = asyncio.gather(
            *(self._core._call_utility_async(*call, engine=engine) for engine in self._core.core_engines),
            return_exceptions=True,
        )
        assert self._llm.output_handler, "the engine has been opened"
        # vLLM never answers a call that the engine's death has cut off, but its reader of outputs ends.
        await asyncio.wait([engines, self._llm.output_handler], return_when=asyncio.FIRST_COMPLETED)
        with engine_errors():
            if self._llm.errored:
                raise EngineDeadError()
            replies = []
            for own in engines.result():
                if isinstance(own, BaseException):
                    raise own
                replies += own
        return [message.load_reply(reply) for reply in replies]

    async def read(self, adapter: HostAdapterHandle) -> None:
        """Each worker reads the adapter in a thread of its own, and is asked between steps how far it is."""
        if self._has_other_nodes:
            await self._send(adapter)
        prepared, started = adapter.prepared, time.monotonic()
        message = messages.ReadAdapter(adapter.lora_id, str(prepared.path), prepared.checksums)
        while "reading" in (states := {one.state: one for one in await self._progress(message)}):
            if not self._may_wait():
                pause = max(_SHORTEST_POLL_SECONDS, _POLL_SHARE * (time.monotonic() - started))
                await asyncio.sleep(min(pause, _LONGEST_POLL_SECONDS))
        if "failed" in states:
            raise ChildFailed(states["failed"].traceback)
        if "damaged" in states:
            raise DamagedFile
        if "out of memory" in states:
            raise NoRoom("The adapter could not be read into memory. Lower option.max_cpu_loras.")

    async def count(self) -> AdapterCounts:
        """An adapter counts as in a slot if any engine has it in one, and as in memory if all have it."""
        counts = await self.ask(messages.CountAdapters())
        in_slots = frozenset[int]().union(*(one.in_slots for one in counts))
        return AdapterCounts(len(in_slots), min(one.host for one in counts), in_slots)

    def _may_wait(self) -> bool:
        return not (self._waiting.locked() or self._llm.output_processor.has_unfinished_requests())

    async def _progress(self, message: messages.ReadAdapter) -> list[messages.ReadProgress]:
        if not self._may_wait():
            return await self.ask(message)
        async with self._waiting:
            return await self.ask(replace(message, wait_seconds=_IDLE_WAIT_SECONDS))

    async def _send(self, adapter: HostAdapterHandle) -> None:
        prepared = adapter.prepared
        for offset in range(0, prepared.size, PIECE_BYTES):
            # Piece by piece, so that a small adapter does not wait for the whole of a large one.
            async with self._sending:
                size = min(PIECE_BYTES, prepared.size - offset)
                piece = await asyncio.to_thread(_read_piece, prepared.path, offset, size)
                await self.ask(messages.ReceivePiece(adapter.lora_id, prepared.size, offset), piece)


def _read_piece(path: Path, offset: int, size: int) -> bytes:
    try:
        with open(path, "rb") as file:
            return os.pread(file.fileno(), size, offset)
    except OSError:
        raise DamagedFile from None
