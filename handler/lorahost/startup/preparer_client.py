"""The server's end of the helper process."""

import asyncio
import multiprocessing
import pickle
import socket
from contextlib import suppress
from dataclasses import replace
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Literal

from lorahost.errors import AdapterRefused, EngineError, LorahostError
from lorahost.preparer.prepare import Preparation
from lorahost.preparer.process import PreparerConfig, StartupResult, run_helper

_AT_ONCE = 4


class PreparerClient:
    def __init__(self, preparer_config: PreparerConfig, method: Literal["fork", "spawn"]) -> None:
        self._brief = preparer_config
        self._turns, self._restarting = asyncio.Semaphore(_AT_ONCE), asyncio.Lock()
        self._start(preparer_config, method)

    def report(self) -> StartupResult:
        """Blocks until the model is laid out and the start-up adapters are prepared."""
        try:
            report: StartupResult | LorahostError = self._pipe.recv()
        except EOFError:
            raise EngineError(
                "The process that reads adapters ended. Its reason is above, or memory ran out."
            ) from None
        if isinstance(report, LorahostError):
            raise report
        return report

    async def prepare(self, src: str, label: str, scratch: Path) -> Preparation:
        async with self._turns:
            await self._revive()
            ours, theirs = socket.socketpair()
            answer = b""
            with ours, suppress(ConnectionError):
                with theirs:
                    send_handle(self._pipe, theirs.fileno(), self._process.pid)
                ours.setblocking(False)
                loop = asyncio.get_running_loop()
                await loop.sock_sendall(ours, pickle.dumps((src, label, scratch)))
                while piece := await loop.sock_recv(ours, 2**16):
                    answer += piece
        try:
            outcome: Preparation | LorahostError = pickle.loads(answer)
        except (EOFError, pickle.UnpicklingError):
            raise AdapterRefused(
                f"{label} could not be read: memory ran out, option.model_loading_timeout passed, "
                "or the server's log has the reason. Try it with `lorahost check`."
            ) from None
        if isinstance(outcome, LorahostError):
            raise outcome
        return outcome

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _start(self, preparer_config: PreparerConfig, method: Literal["fork", "spawn"]) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        context = (
            multiprocessing.get_context("fork") if method == "fork" else multiprocessing.get_context("spawn")
        )
        self._process = context.Process(
            target=run_helper, args=(preparer_config, theirs), name="lorahost-helper"
        )
        self._process.start()
        theirs.close()

    async def _revive(self) -> None:
        async with self._restarting:
            if not self._process.is_alive():
                self._pipe.close()
                # By now the server has threads, which a fork would leave holding locks.
                self._start(replace(self._brief, adapters={}, is_staged=True), "spawn")
                await asyncio.to_thread(self.report)
