"""An unloaded front end is freed although it is in a cycle, and not before its last call has ended."""

import asyncio
import gc
import weakref
from types import SimpleNamespace

from lorahost.engine.frontend import frontend_collector


class Renderer:
    def __init__(self):
        self.cycle = self


def test_a_front_end_is_freed_after_its_last_call(monkeypatch):
    collections = []
    counted = SimpleNamespace(freeze=lambda: None, collect=lambda: collections.append(1))
    monkeypatch.setattr(frontend_collector, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(frontend_collector, "_REST_FACTOR", 0)

    async def unload_during_a_call():
        collector = frontend_collector.FrontendCollector()
        frontend = SimpleNamespace(llm=SimpleNamespace(renderer=Renderer()))
        renderer = weakref.ref(frontend.llm.renderer)
        collector.release(frontend)
        for _ in range(100):
            await asyncio.sleep(0)
        assert renderer() and 0 < len(collections) < 10
        del frontend
        monkeypatch.setattr(counted, "collect", gc.collect)
        for _ in range(100):
            await asyncio.sleep(0)
        assert renderer() is None and len(asyncio.all_tasks()) == 1

    monkeypatch.setattr(frontend_collector, "gc", counted)
    asyncio.run(unload_during_a_call())
