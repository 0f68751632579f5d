"""The server's side of several engines and nodes, over a stand-in for vLLM's client of the engine cores."""

import asyncio
import inspect
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.engine.core_client import AsyncMPClient
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.engine.utils import CoreEngineProcManager
from vllm.v1.executor.multiproc_executor import WorkerProc
from vllm.v1.metrics.stats import SchedulerStats

from lorahost.adapters.checksums import Checksums
from lorahost.engine import messages
from lorahost.engine.frontend.sequence_feeder import SequenceFeeder
from lorahost.engine.frontend.workers import PIECE_BYTES, Workers
from lorahost.engine.interface import AdapterCounts, DamagedFile, HostAdapterHandle
from lorahost.engine.nodes.link import ENGINE_PROCESSES
from lorahost.engine.placement import place_ranks
from lorahost.engine.worker.lora.host_loader import ReceivedFile, read_into_host
from lorahost.engine.worker_env import WorkerEnv
from lorahost.errors import EngineError, NoRoom
from lorahost.settings.topology import Topology


def run(use, *engines, nodes=1):
    """Each engine is an async function from a message and its payload to its one worker's reply."""

    async def call(_method, _name, _timeout, arguments, _named, engine):
        message = messages.Message.load(*arguments[:2])
        return [message.dump_reply(await engine(message, arguments[2]))]

    async def main():
        llm = SimpleNamespace(
            engine_core=SimpleNamespace(core_engines=engines, _call_utility_async=call),
            vllm_config=SimpleNamespace(parallel_config=SimpleNamespace(nnodes=nodes)),
            output_handler=asyncio.get_running_loop().create_future(),
            output_processor=SimpleNamespace(has_unfinished_requests=lambda: False),
            errored=False,
        )
        return await asyncio.wait_for(use(Workers(llm), llm), 60)

    return asyncio.run(main())


def replying(*replies):
    left = list(replies)

    async def engine(*_):
        return left.pop(0) if len(left) > 1 else left[0]

    return engine


def adapter(path="none", size=0):
    return HostAdapterHandle(7, SimpleNamespace(path=path, size=size, checksums=Checksums("", "")))


def test_a_load_fails_if_a_later_engine_fails_later():
    ready, reading, full = map(messages.ReadProgress, ("ready", "reading", "out of memory"))
    with pytest.raises(NoRoom):
        run(lambda workers, _: workers.read(adapter()), replying(ready), replying(reading, reading, full))


@pytest.mark.parametrize("is_busy", [False, True])
def test_only_an_idle_engine_waits_and_for_one_adapter_at_a_time(is_busy):
    waits = []

    async def read_three(workers, llm):
        llm.output_processor.has_unfinished_requests = lambda: is_busy
        await asyncio.gather(*(workers.read(adapter()) for _ in range(3)))

    async def engine(message, _payload):
        waits.append(message.wait_seconds > 0)
        return messages.ReadProgress("ready")

    run(read_three, engine)
    assert waits == [not is_busy, False, False]


def test_a_slot_on_any_engine_counts():
    engines = (replying(AdapterCounts(2, 4, frozenset(ids))) for ids in ({1, 2}, {2, 3}))
    assert run(lambda workers, _: workers.count(), *engines) == AdapterCounts(3, 4, frozenset({1, 2, 3}))


def test_a_call_ends_when_the_engine_does():
    async def count_while_it_dies(workers, llm):
        counting = asyncio.create_task(workers.count())
        await asyncio.sleep(0)
        llm.errored = True
        llm.output_handler.set_result(None)
        await counting

    with pytest.raises(EngineError, match="The engine has stopped"):
        run(count_while_it_dies, lambda *_: asyncio.Event().wait())


def test_an_adapter_reaches_another_node_whole_and_in_pieces(tmp_path):
    content = bytes(range(251)) * (PIECE_BYTES // 100)
    (tmp_path / "file").write_bytes(content)
    received, sizes = ReceivedFile(len(content)), []

    async def engine(message, payload):
        if isinstance(message, messages.ReadAdapter):
            return messages.ReadProgress("ready")
        sizes.append(len(payload))
        return received.write(message.offset, payload)

    run(lambda workers, _: workers.read(adapter(tmp_path / "file", len(content))), engine, nodes=2)
    assert received.read(len(content) + 1) == content and max(sizes) == PIECE_BYTES
    with pytest.raises(DamagedFile):
        run(lambda workers, _: workers.read(adapter(tmp_path / "gone", 1)), engine, nodes=2)


def test_an_adapter_that_finds_no_memory_fails_when_it_is_read():
    received = ReceivedFile(2**60)
    received.write(0, b"piece")
    with pytest.raises(MemoryError):
        read_into_host(received, Checksums("", ""), None)


def feeder_over(*steps):
    """A feeder whose engines report these steps, and the function that takes the next one."""
    core = SimpleNamespace(
        add_request_async=None, abort_requests_async=None, get_output_async=AsyncMock(side_effect=steps)
    )
    config = SimpleNamespace(
        scheduler_config=SimpleNamespace(policy="fcfs"),
        cache_config=SimpleNamespace(num_gpu_blocks=8, block_size=16, enable_prefix_caching=True),
        parallel_config=SimpleNamespace(data_parallel_size=2),
    )
    processor = SimpleNamespace(request_states={})
    feeder = SequenceFeeder(SimpleNamespace(engine_core=core, vllm_config=config, output_processor=processor))
    return feeder, lambda: asyncio.run(core.get_output_async())


def test_the_queues_of_all_engines_add_up():
    feeder, step = feeder_over(
        *(
            EngineCoreOutputs(engine_index=engine, scheduler_stats=SchedulerStats(num_waiting_reqs=waiting))
            for engine, waiting in ((0, 3), (1, 4), (0, 0))
        )
    )
    for expected in (3, 7, 4):
        step()
        assert feeder.queued == expected


def test_a_sequence_that_an_ending_engine_aborts_is_no_answer():
    aborted = EngineCoreOutputs(outputs=[EngineCoreOutput("id", [], finish_reason=FinishReason.ABORT)])
    feeder, step = feeder_over(aborted, aborted)
    assert step() is aborted, "Nobody waits for it"
    feeder._sequences["id"] = SimpleNamespace(report=print)
    with pytest.raises(EngineDeadError):
        step()


def test_vllm_still_has_the_names_that_nodes_and_engines_rely_on():
    assert f'name=f"{ENGINE_PROCESSES[0]}_DP' in inspect.getsource(CoreEngineProcManager)
    assert f'name=f"{ENGINE_PROCESSES[1]}-' in inspect.getsource(WorkerProc)
    assert "engine" in inspect.signature(AsyncMPClient._call_utility_async).parameters


def test_ray_gives_way_to_vllms_own_processes(tmp_path, caplog):
    values = {"distributed_executor_backend": "ray", "data_parallel_backend": "ray"}
    place_ranks(values, Topology(), 2, WorkerEnv(work=tmp_path, server=1))
    assert set(values.values()) == {"mp"} and "option.nnodes" in caplog.text
