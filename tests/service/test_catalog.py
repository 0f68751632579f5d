"""Replicas that share a registry in a folder, through lost replies, races and failures."""

import asyncio
import json

import pytest

from lorahost.adapters.registry import Registry
from lorahost.errors import Conflict, NoRoom, StorageUnavailable
from tests.service.conftest import until, write_adapter


@pytest.fixture
def registry(tmp_path):
    return tmp_path / "registry"


def assert_holds_exactly_what_it_names(registry):
    named = json.loads((registry / "index.json").read_text())["contents"].values()
    assert sorted(f"content/{path.name}" for path in registry.glob("content/*")) == sorted(named)


def interrupt_next_write(monkeypatch, meanwhile, *, lands):
    """Reports the next write of an index as a lost race, once the coroutine has run."""
    loop, write = asyncio.get_running_loop(), Registry.write

    def interrupted(*arguments):
        monkeypatch.setattr(Registry, "write", write)
        if lands:
            write(*arguments)
        asyncio.run_coroutine_threadsafe(meanwhile, loop).result()

    monkeypatch.setattr(Registry, "write", interrupted)


@pytest.mark.parametrize("later_changes", [0, 1, 62, 64])
@pytest.mark.parametrize("lands", [True, False])
@pytest.mark.parametrize("removes_it", [True, False])
async def test_a_write_with_a_doubtful_outcome(
    removes_it, lands, later_changes, start, registry, monkeypatch
):
    one, two = [await start(adapter_registry=str(registry)) for _ in range(2)]
    await two.register("busy")

    async def meanwhile():
        if lands and removes_it:
            await two.admin.unregister("x")
        for number in range(later_changes):
            await two.admin.update("busy", None, preload=None, pin=number % 2 == 0)

    interrupt_next_write(monkeypatch, meanwhile(), lands=lands)
    (answer,) = await asyncio.gather(one.register("x"), return_exceptions=True)
    # Past 64 changes the index no longer says what became of the write. Only the record can.
    is_unknown = later_changes == 64 and (removes_it or not lands)
    assert isinstance(answer, StorageUnavailable if is_unknown else tuple)
    fresh = await start(adapter_registry=str(registry))
    is_there = not removes_it if lands else not is_unknown
    assert [await fresh.call(name) for name in sorted(fresh.catalog.records)] == ["busy", "x"][: 1 + is_there]
    assert_holds_exactly_what_it_names(registry)


async def test_a_write_that_fails_keeps_its_content_as_it_may_have_landed(start, registry, monkeypatch):
    replica, write = await start(adapter_registry=str(registry)), Registry.write

    def land_and_fail(*arguments):
        write(*arguments)
        raise StorageUnavailable("No reply.")

    monkeypatch.setattr(Registry, "write", land_and_fail)
    with pytest.raises(StorageUnavailable):
        await replica.register("x")
    assert await (await start(adapter_registry=str(registry))).call("x") == "x"


async def test_racing_replicas_register_each_name_once(start, registry):
    replicas = [await start(adapter_registry=str(registry)) for _ in range(3)]
    calls = (replica.register(f"n{number}", f"w{number % 2}") for number in range(5) for replica in replicas)
    answers = await asyncio.gather(*calls, return_exceptions=True)
    assert sorted(type(answer).__name__ for answer in answers) == [Conflict.__name__] * 10 + ["tuple"] * 5
    assert_holds_exactly_what_it_names(registry)


async def test_polling_outlives_a_bug(start, registry, monkeypatch, caplog):
    one = await start(adapter_registry=str(registry), adapter_refresh_interval=0.01)
    with monkeypatch.context() as patched:
        patched.setattr(Registry, "read", lambda *_: 1 / 0)
        await until(lambda: "ZeroDivisionError" in caplog.text)
    await (await start(adapter_registry=str(registry))).register("x")
    await until(lambda: "x" in one.catalog.records)


async def test_content_without_an_index_is_a_new_registry_unless_there_has_been_one(start, registry):
    (registry / "content").mkdir(parents=True)
    (registry / "content/left-by-a-crash").write_text("")
    await (await start(adapter_registry=str(registry))).register("x")
    (registry / "index.json").unlink()
    with pytest.raises(StorageUnavailable, match="is gone"):
        await start(adapter_registry=str(registry))


async def test_a_replica_with_fewer_slots_takes_an_update_that_adds_no_pin(start, tmp_path):
    large = await start(adapter_registry=str(tmp_path / "registry"), max_loras=4)
    for name in "abc":
        await large.register(name, pin=name != "c")
    small = await start(adapter_registry=str(tmp_path / "registry"), max_loras=2)
    await small.admin.update("a", write_adapter(tmp_path / "new", "new"), preload=None, pin=None)
    assert await small.call("a") == "new"
    with pytest.raises(NoRoom, match="max_loras=2"):
        await small.admin.update("c", None, preload=None, pin=True)
