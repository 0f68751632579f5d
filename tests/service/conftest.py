"""A real service over a stand-in for the engine, with tiny prepared files and no vLLM or torch."""

import asyncio
import hashlib
import inspect
import itertools
import json
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
from prometheus_client import CollectorRegistry
from safetensors.numpy import save_file

from lorahost.adapter_features import Feature
from lorahost.adapters.limits import AdapterLimits
from lorahost.adapters.prepared import Preparation, Summary, open_prepared
from lorahost.adapters.reservation import Reservation
from lorahost.checkpoint.layout import Layout, ModuleSpec
from lorahost.engine.interface import (
    AdapterCounts,
    BatchLimits,
    DamagedFile,
    HostAdapterHandle,
    SequenceRequest,
    TokenUsage,
)
from lorahost.errors import AdapterRefused
from lorahost.service.adapter_service import AdapterRef, AdapterService
from lorahost.service.admission.admission import Admission
from lorahost.service.formatters import Formatters
from lorahost.service.metrics import Metrics
from lorahost.service.service import Service
from lorahost.settings import Settings

LAYOUT = Layout("test", {"embed": ModuleSpec("embedding", (8, 4))}, "embed", "embed", True, (4, 4, 4))
LIMITS = AdapterLimits(
    LAYOUT, Reservation(8, {"experts": 8, "embedding": 8}, frozenset(Feature), 0), "float32", False, {}
)
# The size of a prepared file, but for its header.
SIZE = 10_000


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs an `async def` test in an event loop of its own."""
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    asyncio.run(asyncio.wait_for(pyfuncitem.obj(**arguments), 60))
    return True


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


async def settle():
    for _ in range(8):
        await asyncio.sleep(0)


def sequence_request(prompt=4, tokens=8, *, priority=0, is_first=True):
    return SequenceRequest(prompt, tokens, is_first, priority, lambda: prompt)


def write_adapter(folder, text, **summary):
    """A source whose prepared file holds `text`, and whose summary has these fields."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"text": text, "summary": summary}))
    return str(folder)


class FakeEngine:
    """Keeps the text of each adapter that is loaded, and of those that are pinned."""

    failure, batch_limits, queued_sequences = None, BatchLimits(sequences=8, tokens=512), 0

    def __init__(self):
        self.loaded, self.pinned, self._ids = {}, ([], []), itertools.count()

    def session(self, name, adapter, tenant, gate):
        text = self.loaded[adapter.lora_id] if adapter else None
        return SimpleNamespace(text=text, usage=TokenUsage(), close=lambda: asyncio.sleep(0))

    async def load(self, prepared):
        if (
            not prepared.path.exists()
            or hashlib.sha256(prepared.path.read_bytes()).hexdigest() != prepared.digest
        ):
            raise DamagedFile
        self.loaded[lora_id := next(self._ids)] = prepared.summary.peak_tensor
        return HostAdapterHandle(lora_id, prepared)

    async def unload(self, adapter):
        del self.loaded[adapter.lora_id]

    async def pin(self, *kinds):
        self.pinned = tuple([self.loaded[adapter.lora_id] for adapter in kind] for kind in kinds)

    async def count(self):
        return AdapterCounts(0, len(self.loaded))


class Replica:
    """One server's service. Keyword arguments are its settings."""

    def __init__(self, work, **options):
        work.mkdir()
        self.engine, self.prepared, self.work = FakeEngine(), [], work
        settings, metrics = Settings(folder=work, **options), Metrics(CollectorRegistry())
        self.admission = admission = Admission(settings, self.engine)
        self.adapters = AdapterService(self.engine, admission, settings, LIMITS, self._prepare, work, metrics)
        self.service = Service(settings, self.engine, admission, self.adapters, Formatters(), metrics)
        self.admin, self.catalog = self.adapters.admin, self.adapters.catalog

    async def _prepare(self, src, label, scratch):
        given = json.loads(Path(src, "adapter_config.json").read_text())
        self.prepared.append(given["text"])
        await asyncio.sleep(0)
        if given["text"] == "broken":
            raise AdapterRefused(f"{label} is broken.")
        fields = {"base": LAYOUT.fingerprint, "rank": 8, "features": [], "vocab_size": 8, "replaced_rows": 0}
        summary = Summary(**fields | given["summary"], peak=1, peak_tensor=given["text"])
        metadata = {"lorahost": summary.model_dump_json()}
        save_file({"embed:b": numpy.zeros(SIZE, "uint8")}, scratch / "prepared", metadata)
        return Preparation(open_prepared(scratch / "prepared"), [], [])

    async def register(self, name, text=None, *, pin=False, preload=True, **summary):
        src = write_adapter(self.work / "sources" / name, text or name, **summary)
        return await self.admin.register(name, src, preload=preload, pin=pin)

    async def call(self, name):
        """The text of the adapter that answers to this name."""
        async with self.running(name) as lease:
            return lease.session.text

    @asynccontextmanager
    async def running(self, name):
        """A call whose one sequence is in the engine during the block."""
        async with self.service.own_lease(AdapterRef(name)) as lease:
            lease.gate.expect(1)
            async with lease.gate.admit(sequence_request()):
                yield lease


@pytest.fixture
def start(tmp_path):
    numbers = itertools.count()

    async def start(**options):
        replica = Replica(tmp_path / f"replica-{next(numbers)}", **options)
        await replica.adapters.open({})
        return replica

    return start
