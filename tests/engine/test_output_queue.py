"""A caller who falls behind the engine gets everything, in order, and holds up no one else."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.output_processor import RequestOutputCollector

from lorahost.engine.frontend import output_queue
from lorahost.engine.frontend.output_queue import MAX_MERGED, OutputQueue, yield_between_steps


def delta(token, choice=0, finished=False):
    written = CompletionOutput(choice, f"{token} ", [token], None, None)
    return RequestOutput("r", None, [], None, [written], finished)


async def turns_of_others(work):
    task, turns = asyncio.create_task(work), 0
    while not task.done():
        await asyncio.sleep(0)
        turns += 1
    return task.result(), turns


def test_a_backlog_comes_in_small_pieces_with_turns_between():
    async def read_late():
        collector, pieces = RequestOutputCollector(RequestOutputKind.DELTA, "r"), []
        collector.put(delta(0))
        outputs = OutputQueue(collector)
        for token in range(1, 1000):
            collector.put(delta(token, choice=token % 2, finished=token == 999))
        while not (pieces and pieces[-1].finished):
            pieces.append(await outputs.next())
        return pieces

    pieces, turns = asyncio.run(turns_of_others(read_late()))
    assert max(sum(len(choice.token_ids) for choice in piece.outputs) for piece in pieces) == MAX_MERGED
    assert turns >= len(pieces)
    for index in (0, 1):
        own = [choice for piece in pieces for choice in piece.outputs if choice.index == index]
        assert [token for choice in own for token in choice.token_ids] == list(range(index, 1000, 2))
        assert "".join(choice.text for choice in own).split() == list(map(str, range(index, 1000, 2)))


def test_a_failure_wakes_the_reader_and_follows_what_was_written():
    async def read():
        collector = RequestOutputCollector(RequestOutputKind.DELTA, "r")
        outputs = OutputQueue(collector)
        for output in (delta(7), OSError("gone"), delta(8)):
            asyncio.get_running_loop().call_soon(collector.put, output)
        assert (await outputs.next()).outputs[0].token_ids == [7]
        await outputs.next()

    with pytest.raises(OSError, match="gone"):
        asyncio.run(read())


def test_waiting_steps_leave_turns_for_others(monkeypatch):
    steps, seconds = itertools.count(), itertools.count(1)
    monkeypatch.setattr(output_queue, "time", SimpleNamespace(monotonic=lambda: next(seconds)))

    async def always_ready():
        return next(steps)

    async def work_through():
        core = SimpleNamespace(get_output_async=always_ready)
        yield_between_steps(core)
        return [await core.get_output_async() for _ in range(50)]

    seen, turns = asyncio.run(turns_of_others(work_through()))
    assert seen == list(range(50)) and turns >= 50


def test_each_choice_keeps_its_prompts_logprobs():
    async def read_late():
        collector = RequestOutputCollector(RequestOutputKind.DELTA, "r")
        outputs, first_of_another = OutputQueue(collector), delta(2, choice=1)
        first_of_another.prompt_logprobs = [None]
        collector.put(delta(1))
        collector.put(first_of_another)
        assert len((await outputs.next()).outputs) == 1
        assert (await outputs.next()).prompt_logprobs == [None]

    asyncio.run(read_late())
