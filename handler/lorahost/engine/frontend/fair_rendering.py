"""Makes tenants take turns at the threads in which vLLM renders chats, tokenises text and scales images."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from typing import TypeVar

from vllm.v1.engine.async_llm import AsyncLLM

from lorahost.engine import patch_table
from lorahost.fair_semaphore import FairSemaphore

T = TypeVar("T")


def render_in_turns(llm: AsyncLLM) -> None:
    _take_turns(llm.renderer._executor, llm.model_config.renderer_num_workers)
    _take_turns(llm.renderer._mm_executor, 1)


def _take_turns(executor: Executor, threads: int) -> None:
    # One job stands ready for the next free thread, and one place is kept for another tenant.
    turns, submit = FairSemaphore(threads + 2), executor.submit

    async def in_turn(job: Callable[..., T], *arguments: object) -> T:
        async with turns.hold():
            return await asyncio.wrap_future(submit(job, *arguments))

    # While serving, only `run_in_executor` submits, and it takes a task as it does a thread's future.
    patch_table.SUBMIT_RENDERING.apply_to(executor, lambda *job: asyncio.create_task(in_turn(*job)))
