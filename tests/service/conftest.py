"""A real service over a stand-in for the engine, with tiny prepared files and no vLLM or torch."""

import asyncio
import hashlib
import inspect
import itertools
import json
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx2
import numpy
import pytest
from prometheus_client import CollectorRegistry
from safetensors.numpy import save_file

from lorahost.adapter_features import Feature
from lorahost.adapters.limits import AdapterLimits
from lorahost.adapters.prepared import Preparation, Summary, open_prepared
from lorahost.adapters.reservation import Reservation
from lorahost.api.request_runner import RequestRunner
from lorahost.api.routes import build_router
from lorahost.checkpoint.base_identity import BaseIdentity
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
from lorahost.service.adapter_service import AdapterService
from lorahost.service.admission.admission import Admission
from lorahost.service.admission.ticket import Ticket
from lorahost.service.formatters import Formatters
from lorahost.service.metrics import Metrics
from lorahost.service.resolvers.resolver import AdapterRef
from lorahost.service.service import Service
from lorahost.settings import Settings
from lorahost.tasks import Task
from tests.support.scrape import Scrape

LAYOUT = Layout("test", {"embed": ModuleSpec("embedding", (8, 4))}, "embed", "embed", True, (4, 4, 4))
LIMITS = AdapterLimits(
    LAYOUT, Reservation(8, {"experts": 8, "embedding": 8}, frozenset(Feature), 0), "float32", False, {}
)
# The size of a prepared file, but for its header.
SIZE = 10_000
BASE = BaseIdentity(weights="w1", tokenizer="t1")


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


def write_adapter(folder, text, depends_on=(), **summary):
    """A source whose prepared file holds `text` and the named parts of the base, with this summary."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(
        json.dumps({"text": text, "depends_on": depends_on, "summary": summary})
    )
    return str(folder)


class FakeEngine:
    """Keeps the text of each adapter that is loaded, and of those that are pinned."""

    failure, batch_limits, queued_sequences = None, BatchLimits(sequences=8, tokens=512), 0
    task = Task.GENERATION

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

    def __init__(self, work, base=BASE, **options):
        work.mkdir()
        self.base, self.failures, self.series = base, [], CollectorRegistry()
        self.engine, self.prepared, self.work = FakeEngine(), [], work
        settings, metrics = Settings(folder=work, **options), Metrics(self.series)
        self.admission = admission = Admission(settings, self.engine)
        self.adapters = AdapterService(
            self.engine, admission, settings, LIMITS, base, self._prepare, work, metrics
        )
        self.service = Service(settings, self.engine, admission, self.adapters, Formatters(), metrics)
        self.admin, self.catalog = self.adapters.admin, self.adapters.catalog

    async def _prepare(self, src, label, scratch):
        given = json.loads(Path(src, "adapter_config.json").read_text())
        self.prepared.append(given["text"])
        await asyncio.sleep(0)
        if self.failures:
            raise self.failures.pop(0)
        if given["text"] == "broken":
            raise AdapterRefused(f"{label} is broken.")
        fields = {"base": LAYOUT.fingerprint, "rank": 8, "features": [], "vocab_size": 8, "replaced_rows": 0}
        text = " ".join([given["text"], *(getattr(self.base, part) for part in given["depends_on"])])
        summary = Summary(**fields | given["summary"], peak=1, peak_tensor=text)
        metadata = {"lorahost": summary.model_dump_json()}
        save_file({"embed:b": numpy.zeros(SIZE, "uint8")}, scratch / "prepared", metadata)
        return Preparation(
            open_prepared(scratch / "prepared"), [], [], tuple(given["depends_on"]), given["text"]
        )

    async def register(self, name, text=None, *, pin=False, preload=True, **summary):
        src = write_adapter(self.work / "sources" / name, text or name, **summary)
        return await self.admin.register(name, src, preload=preload, pin=pin)

    async def update(self, name, text=None, *, traffic=None, pin=None):
        src = text and write_adapter(self.work / "sources" / text, text)
        return await self.admin.update(name, src, preload=None, pin=pin, traffic=traffic)

    async def names(self):
        return (await self.catalog.names(None, 0, 1000))[0]

    async def request(self, method, path, **options):
        transport = httpx2.ASGITransport(build_router(RequestRunner(self.service)))
        async with httpx2.AsyncClient(transport=transport, base_url="http://replica") as client:
            return await client.request(method, path, **options)

    async def http(self, method, path, status=200, *, body=None, form=None, **query):
        """The JSON that a route answers."""
        reply = await self.request(method, path, params=query, json=body, data=form)
        assert reply.status_code == status, reply.text
        return reply.json()

    def metric(self, name, **labels):
        return self.series.get_sample_value(f"lorahost_{name}", labels)

    def scrape(self):
        return Scrape(self.service.metrics_page.render().decode())

    async def call(self, name, sticky_key="", **options):
        """The text of the adapter that answers to this name."""
        async with self.running(name, sticky_key, **options) as lease:
            return lease.session.text

    @asynccontextmanager
    async def running(self, name, sticky_key="", *, tenant=None, source=None, uses=None, as_component=False):
        """A call whose one sequence is in the engine during the block."""
        ticket, uses = Ticket(tenant, lambda _reason: None), {} if uses is None else uses
        with self.admission.inference_call(ticket):
            ref = AdapterRef(name, source, as_component=as_component)
            async with self.service.lease(ref, ticket, uses, sticky_key) as lease:
                lease.gate.expect(1)
                async with lease.gate.admit(sequence_request()) as report:
                    report(1, 0)
                    yield lease


@pytest.fixture
def start(tmp_path):
    numbers = itertools.count()

    async def start(**options):
        replica = Replica(tmp_path / f"replica-{next(numbers)}", **options)
        await replica.adapters.open({})
        return replica

    return start
