"""Adapters that load from the store because a request names them."""

import asyncio
import shutil

import pytest

from lorahost.errors import AdapterRefused, StorageUnavailable, UnknownAdapter
from lorahost.service import adapter_service
from tests.service.conftest import until, write_adapter

ALWAYS_LOOK = {"adapter_refresh_interval": 1e-9}


async def test_first_requests_share_one_preparation(start, tmp_path):
    write_adapter(tmp_path / "store/t", "first")
    replica = await start(adapter_store=str(tmp_path / "store"))
    assert await asyncio.gather(*(replica.call("t") for _ in range(8))) == ["first"] * 8
    assert replica.prepared == ["first"]


async def test_changes_and_removals_are_followed(start, tmp_path):
    replica = await start(adapter_store=str(tmp_path / "store"), **ALWAYS_LOOK)
    for text in ("first", "and second"):
        write_adapter(tmp_path / "store/t", text)
        assert [await replica.call("t"), await replica.call("t")] == [text, text]
    assert replica.prepared == ["first", "and second"]
    shutil.rmtree(tmp_path / "store/t")
    with pytest.raises(UnknownAdapter):
        await replica.call("t")
    await until(lambda: not replica.engine.loaded)


async def test_a_refusal_is_remembered_until_the_files_change(start, tmp_path):
    write_adapter(tmp_path / "store/t", "broken")
    replica = await start(adapter_store=str(tmp_path / "store"), **ALWAYS_LOOK)
    for _ in range(3):
        with pytest.raises(AdapterRefused, match="Adapter 't' is broken"):
            await replica.call("t")
    write_adapter(tmp_path / "store/t", "mended now")
    assert await replica.call("t") == "mended now" and replica.prepared == ["broken", "mended now"]


async def test_through_an_outage_what_is_loaded_goes_on_answering(start, tmp_path, monkeypatch):
    def fail(*_):
        raise StorageUnavailable("The store is down.")

    write_adapter(tmp_path / "store/t", "first")
    replica = await start(adapter_store=str(tmp_path / "store"), **ALWAYS_LOOK)
    await replica.call("t")
    monkeypatch.setattr(adapter_service, "find_in_store", fail)
    assert await replica.call("t") == "first"
    with pytest.raises(StorageUnavailable):
        await replica.call("other")


async def test_a_registered_name_hides_the_stores(start, tmp_path):
    write_adapter(tmp_path / "store/t", "stored")
    replica = await start(adapter_store=str(tmp_path / "store"))
    await replica.register("t", "registered")
    assert await replica.call("t") == "registered"
    await replica.admin.unregister("t")
    assert await replica.call("t") == "stored"
