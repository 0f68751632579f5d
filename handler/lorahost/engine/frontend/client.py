"""The running engine, as the server sees it."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM

from lorahost import __version__
from lorahost.adapters.prepared import PreparedAdapter
from lorahost.checkpoint.layout import Layout
from lorahost.engine.frontend.output_queue import yield_between_steps
from lorahost.engine.frontend.text_frontend import TextFrontend
from lorahost.engine.frontend.vllm_errors import vllm_errors
from lorahost.engine.worker_env import WorkerEnv
from lorahost.errors import EngineError, NoRoom
from lorahost.settings import Settings

# vLLM numbers the dummy adapters of its warm-up from 1.
_FIRST_ID = 1_000_000
_LONGEST_PAUSE = 0.1


class DamagedFile(Exception):
    """A prepared adapter is missing from the disk, or is not what its digest says."""


@dataclass(frozen=True)
class HostAdapterHandle:
    """An adapter in the host memory of every worker."""

    number: int
    prepared: PreparedAdapter
    text: TextFrontend


class Engine:
    def __init__(self, config: Any, env: WorkerEnv, settings: Settings) -> None:
        """Blocks until the workers have loaded the model. They end when the calling thread does."""
        self._plan, self._settings = env, settings
        self._numbers = itertools.count(_FIRST_ID)
        try:
            self._llm = AsyncLLM.from_vllm_config(config, usage_context=UsageContext.OPENAI_API_SERVER)
        except (RuntimeError, TimeoutError) as error:
            raise EngineError(f"The engine did not start: {self._cause() or error}") from None
        for logger in self._llm.logger_manager.stat_loggers:
            if hasattr(logger, "gauge_lora_info"):
                # It makes a new series for every combination of adapters that ever ran together.
                logger.gauge_lora_info = None
        self.max_tokens: int = config.model_config.max_model_len

    async def open(self) -> None:
        """Once, in the event loop that will use the engine."""
        yield_between_steps(self._llm.engine_core)
        self._llm._run_output_handler()
        await self._llm.get_supported_tasks()
        if set(await self._each_worker("version")) != {__version__}:
            raise EngineError("A vLLM worker runs without lorahost's plugin. Install lorahost with pip.")
        self.text = TextFrontend.of_base(self._llm, self._settings)

    @property
    def failure(self) -> str | None:
        return (self._cause() or "its process ended") if self._llm.errored else None

    def close(self) -> None:
        # vLLM kills the workers one by one, and trips over one that has ended meanwhile. What it then
        # leaves has had SIGTERM, and ends with this process at the latest.
        with suppress(psutil.NoSuchProcess):
            self._llm.shutdown(timeout=2)

    async def describe(self, layout: Layout) -> tuple[dict[str, str], Counter[str]]:
        """What adapters cannot change and why, and the bytes that each feature takes on the fullest rank."""
        shapes = {name: list(module.shape) for name, module in layout.modules.items()}
        unsupported = dict.fromkeys(shapes, "vLLM cannot adapt that layer of this model; train without it")
        reserved: Counter[str] = Counter()
        for rank in await self._each_worker("describe", shapes):
            reserved |= Counter(rank["reserved"])
            for module, parts in rank["served"].items():
                unsupported.pop(module, None)
                unsupported |= {f"{module}:{part}": reason for part, reason in parts.items()}
        return unsupported, reserved

    async def load(self, prepared: PreparedAdapter, scratch: Path) -> HostAdapterHandle:
        """The workers read it in threads of their own, and are asked between steps how far they are."""
        number, pause, resident = next(self._numbers), 0.002, None
        try:
            while "reading" in (states := await self._each_worker("read", number, str(prepared.path))):
                await asyncio.sleep(pause := min(1.5 * pause, _LONGEST_PAUSE))
            if "damaged" in states:
                raise DamagedFile
            if "failed" in states:
                raise NoRoom("The adapter could not be read into memory. Lower option.max_cpu_loras.")
            text = self.text
            if prepared.files:
                text = await asyncio.to_thread(text.of_adapter, prepared, scratch)
            resident = HostAdapterHandle(number, prepared, text)
        finally:
            if resident is None and not self.failure:
                await self.forget(number)
        return resident

    async def forget(self, number: int) -> None:
        await self._each_worker("forget", number)

    async def pin(self, numbers: Iterable[int]) -> None:
        await self._each_worker("pin", list(numbers))

    async def count(self) -> dict[str, int]:
        """Adapters in device slots and in host memory."""
        counts: dict[str, int] = (await self._each_worker("count"))[0]
        return counts

    async def _each_worker(self, call: str, *arguments: object) -> list[Any]:
        with vllm_errors():
            return list(await self._llm.collective_rpc(f"lorahost_{call}", args=arguments))

    def _cause(self) -> str | None:
        note = self._plan.failure_file
        return note.read_text() if note.exists() else None
