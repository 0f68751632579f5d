"""Admission in front of a simulated engine, which makes one token for each sequence in a step."""

import asyncio
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorahost.current_tenant import current_tenant
from lorahost.engine.interface import BatchLimits
from lorahost.errors import Overloaded, QuotaExceeded
from lorahost.fair_semaphore import FairSemaphore
from lorahost.service.admission.admission import Admission
from lorahost.service.admission.call_gate import CallGate
from lorahost.service.admission.slots import SlotNeed
from lorahost.service.admission.ticket import Ticket
from lorahost.service.admission.token_quota import TokenQuotas
from lorahost.settings import Settings
from lorahost.tenants.tenant import Tenant
from tests.service.conftest import sequence_request, settle

A, B, C = map(Tenant, "abc")


class Call:
    def __init__(self, tenant):
        self.tenant, self.refusal, self.first_step = tenant, None, None


class Simulation:
    """Like vLLM, it runs what it is sent in order, within a step's sequences and prompt tokens."""

    def __init__(self, batch=4, step_tokens=100, **options):
        self.batch_limits, self.queued_sequences = BatchLimits(batch, step_tokens), 0
        self.admission = Admission(Settings(folder="/", **options), self)
        self.sent, self.steps, self.tokens, self.batches = [], 0, Counter(), []
        # Below the batch's size where the KV cache is the limit.
        self.fits = batch

    def call(self, tenant, n=1, prompt=4, tokens=8, adapter=None, priority=0):
        call = Call(tenant)

        def interrupt(reason):
            call.refusal = reason
            call.task.cancel()

        async def sequence(gate, number):
            async with gate.admit(
                sequence_request(prompt, tokens, priority=priority, is_first=not number)
            ) as report:
                entry = {"call": call, "unread": prompt, "left": tokens, "report": report, "need": gate.need}
                self.sent.append(entry := entry | {"done": asyncio.Event()})
                try:
                    await entry["done"].wait()
                finally:
                    self.sent = [other for other in self.sent if other is not entry]

        async def run():
            ticket = Ticket(tenant, interrupt)
            gate = CallGate(self.admission, ticket, tenant, lambda seconds: None)
            gate.need = adapter and SlotNeed(adapter, adapter.startswith("v"))
            try:
                with self.admission.inference_call(ticket):
                    gate.expect(n)
                    try:
                        await asyncio.gather(*(sequence(gate, number) for number in range(n)))
                    finally:
                        await gate.close()
            except Overloaded as refusal:
                call.refusal = refusal

        call.task = asyncio.create_task(run())
        return call

    async def step(self, count=1):
        for _ in range(count):
            await settle()
            self.steps += 1
            budget, batch = self.batch_limits.tokens, self.sent[: self.fits]
            self.queued_sequences = len(self.sent) - len(batch)
            self.batches.append([entry["need"] for entry in batch])
            for entry in batch:
                read = min(budget, entry["unread"])
                budget, entry["unread"] = budget - read, entry["unread"] - read
                if not entry["unread"]:
                    entry["left"] -= 1
                    entry["report"](1, 0)
                    entry["call"].first_step = entry["call"].first_step or self.steps
                    self.tokens[entry["call"].tenant.name] += 1
                    if not entry["left"]:
                        entry["done"].set()
        await settle()

    async def wait_of(self, tenant, **shape):
        """Steps until a new call's first token."""
        call, since = self.call(tenant, **shape), self.steps
        while not call.first_step:
            await self.step()
        return call.first_step - since


@pytest.mark.parametrize(
    ("flood", "longest"),
    [
        ([{}] * 100, 8),
        ([{"n": 100}], 8),
        ([{"priority": -(2**63)}] * 100, 8),
        ([{"prompt": 90, "tokens": 1}] * 100, 3),
    ],
    ids=["calls", "choices", "priority", "prompts"],
)
async def test_a_light_tenant_waits_for_one_place_and_not_for_the_flood(flood, longest):
    engine = Simulation()
    for shape in flood:
        engine.call(A, **shape)
    await engine.step(3)
    assert max([await engine.wait_of(B, tokens=1) for _ in range(5)]) <= longest


async def test_the_backlog_stays_out_of_an_engine_whose_kv_cache_is_full():
    engine = Simulation(batch=64)
    engine.fits = 2
    for _ in range(3):
        engine.call(A, tokens=20)
    await engine.step(2)
    engine.call(A, n=100)
    await engine.step(2)
    assert len(engine.sent) == 3


@pytest.mark.parametrize("shape", [{}, {"prompt": 90, "tokens": 2}], ids=["output", "prompts"])
async def test_floods_share_tokens_by_weight_and_leave_no_place_idle(shape):
    engine, alone = Simulation(), Simulation()
    engine.call(A, n=400, **shape), engine.call(B._replace(weight=3), n=400, **shape)
    alone.call(A, n=800, **shape)
    await engine.step(200), await alone.step(200)
    assert engine.tokens["b"] / engine.tokens["a"] == pytest.approx(3, rel=0.1)
    assert engine.tokens.total() == alone.tokens.total() >= (4 * 200 if not shape else 2 * 199)


async def test_long_prompts_are_paid_for_with_fewer_answers():
    engine = Simulation(step_tokens=1000)
    engine.call(A, n=400, prompt=4), engine.call(B, n=400, prompt=44)
    await engine.step(300)
    assert engine.tokens["a"] / engine.tokens["b"] == pytest.approx((44 + 16) / (4 + 16), rel=0.1)


async def test_idleness_earns_no_credit():
    engine = Simulation()
    engine.call(A, n=400)
    await engine.step(100)
    engine.tokens.clear(), engine.call(B, n=400)
    await engine.step(100)
    assert engine.tokens["b"] / engine.tokens["a"] == pytest.approx(1, rel=0.2)


async def test_priority_orders_a_tenants_own_calls():
    engine = Simulation(batch=1)
    calls = [engine.call(A, priority=priority) for priority in (0, 0, -1)]
    await engine.step(30)
    assert calls[2].first_step < calls[0].first_step < calls[1].first_step


async def test_adapters_that_take_turns_at_one_slot_run_whole_batches():
    engine = Simulation(max_loras=1)
    engine.call(A, n=40, adapter="x"), engine.call(B, n=40, adapter="y")
    await engine.step(64)
    assert all(len(batch) == 4 and len(set(batch)) == 1 for batch in engine.batches)
    assert engine.tokens["a"] == engine.tokens["b"]


async def test_a_sequence_without_a_slot_gets_one_and_meanwhile_holds_up_no_other():
    engine = Simulation(max_loras=1)
    engine.call(A, tokens=30, adapter="x")
    await engine.step()
    waiting = engine.call(B, adapter="y")
    await engine.step()
    engine.call(A, n=100, adapter="x")
    assert await engine.wait_of(B) == 1
    await engine.step(32)
    assert waiting.first_step == 31


SHAPES = st.fixed_dictionaries(
    {
        "tenant": st.sampled_from([A, B._replace(weight=3), C._replace(max_concurrent_requests=2)]),
        "n": st.integers(1, 5),
        "prompt": st.sampled_from([1, 150]),
        "tokens": st.integers(1, 4),
        "adapter": st.sampled_from([None, "x", "y", "z", "v1", "v2"]),
    }
)


@given(st.lists(st.one_of(SHAPES, SHAPES, st.sampled_from(["step", "step", "cancel", "pin"])), max_size=30))
def test_no_limit_is_passed_and_every_call_ends(events):
    async def run():
        engine, calls = Simulation(max_loras=2, job_queue_size=12), []

        async def step():
            await engine.step()
            needs = {entry["need"] for entry in engine.sent} - {None}
            assert len(needs) <= 2 and sum(need.has_vocabulary for need in needs) <= 1
            assert sum(entry["call"].tenant.name == "c" for entry in engine.sent) <= 2

        for number, event in enumerate(events):
            if event == "step":
                await step()
            elif event == "pin":
                engine.admission.scheduler.pin(ordinary=["xyz"[number % 3]])
            elif event == "cancel" and calls:
                calls[number % len(calls)].task.cancel()
            elif event != "cancel":
                calls.append(engine.call(**event))
        while not all(call.task.done() for call in calls):
            await step()
            assert engine.steps < 1000
        assert all(call.task.cancelled() or call.first_step or call.refusal for call in calls)
        assert not any(call.refusal and call.first_step for call in calls)
        # Nothing is left counted: a new tenant has the whole queue, batch and slots.
        again = [engine.call(Tenant("d"), adapter="v3") for _ in range(12)]
        await engine.step()
        assert len(engine.sent) == 4 and not any(call.refusal for call in again)

    asyncio.run(run())


async def test_a_full_queue_refuses_the_heaviest_tenant():
    engine = Simulation(batch=1, job_queue_size=6)
    heavy = [engine.call(A, n=2) for _ in range(4)]
    await engine.step()
    assert [bool(call.refusal) for call in heavy] == [False, False, False, True]
    light = engine.call(B)
    await engine.step()
    assert not light.refusal and [bool(call.refusal) for call in heavy] == [False, False, True, True]
    assert "job_queue_size=6" in str(heavy[2].refusal)
    equal = [engine.call(B, n=3), engine.call(B)]
    await engine.step()
    assert [bool(call.refusal) for call in equal] == [False, True] and not heavy[1].refusal


async def test_a_queue_full_of_running_calls_still_takes_a_lighter_tenant_but_not_without_end():
    engine = Simulation(batch=64, job_queue_size=2)
    heavy = engine.call(A, n=4, tokens=99)
    await engine.step()
    others = [engine.call(Tenant(str(number)), tokens=99) for number in range(20)]
    await engine.step()
    assert not heavy.refusal and [not call.refusal for call in others] == [True] * 4 + [False] * 16


async def test_a_light_tenant_is_not_refused_in_place_of_a_heavy_one_that_has_started():
    engine = Simulation(batch=1, job_queue_size=4)
    engine.call(A, n=8, tokens=99)
    await engine.step()
    light = [engine.call(B), engine.call(B), engine.call(C)]
    await engine.step()
    assert not any(call.refusal for call in light)


async def test_a_newcomer_displaces_one_call():
    engine = Simulation(batch=1, job_queue_size=4)
    heavy = [engine.call(A, n=n, tokens=99) for n in (1, 1, 1, 9)]
    await engine.step()
    engine.call(B, n=2)
    await engine.step()
    engine.call(C)
    await engine.step()
    assert [bool(call.refusal) for call in heavy] == [False, False, True, True]


def test_a_list_of_adapters_does_not_fill_the_queue_against_itself():
    admission, ticket = Admission(Settings(folder="/", job_queue_size=4), Simulation()), Ticket(None, print)
    with admission.inference_call(ticket):
        for name in "abcdefgh":
            admission.enter(ticket, Tenant(name))
        with pytest.raises(Overloaded):
            admission.enter(Ticket(None, print), A)


async def test_a_tenants_backlog_of_long_prompts_keeps_no_other_out_of_the_engine():
    engine = Simulation()
    for _ in range(3):
        engine.call(A, prompt=3000)
    await engine.step()
    engine.call(B), engine.call(B)
    await engine.step()
    assert [entry["call"].tenant for entry in engine.sent] == [A, B]


async def test_a_tenants_work_at_a_semaphore_is_bounded(monkeypatch):
    monkeypatch.setattr("lorahost.fair_semaphore.MAX_WAITING", 2)
    semaphore = FairSemaphore(1)

    async def work(tenant):
        current_tenant.set(tenant)
        async with semaphore.hold():
            await settle()

    outcomes = await asyncio.gather(*map(work, "aaaab"), return_exceptions=True)
    assert [isinstance(outcome, Overloaded) for outcome in outcomes] == [False] * 3 + [True, False]


async def test_max_concurrent_requests_counts_sequences():
    engine, tenant = Simulation(), A._replace(max_concurrent_requests=2)
    large, second = engine.call(tenant, n=5), engine.call(tenant)
    await engine.step(17)
    assert isinstance(second.refusal, QuotaExceeded) and max(map(len, engine.batches)) == 2
    third = engine.call(tenant)
    await engine.step(9)
    assert large.task.done() and third.first_step and engine.tokens["a"] == 6 * 8


async def test_a_burst_cannot_outrun_tokens_per_minute():
    engine, tenant = Simulation(), A._replace(tokens_per_minute=100)
    calls = [engine.call(tenant, prompt=40) for _ in range(20)]
    await engine.step(12)
    assert [call.refusal is None for call in calls] == [True] * 3 + [False] * 17
    late = engine.call(tenant)
    assert await engine.wait_of(B) == 1 and 20 < late.refusal.retry_after <= 27


def test_a_quota_refills_evenly_to_one_minutes_worth():
    now = [1000.0]
    quotas, tenant = TokenQuotas(lambda: now[0]), A._replace(tokens_per_minute=600)
    quotas.charge(tenant, 699)
    assert quotas.refusal(tenant).retry_after == 10
    now[0] += 10
    assert quotas.refusal(tenant) is None
    now[0] += 3600
    quotas.charge(tenant, 600)
    assert quotas.refusal(tenant).retry_after == 1


def test_a_tenants_bodies_and_uploads_leave_room_for_others():
    admission = Admission(Settings(folder="/", max_adapter_size=100), Simulation())
    first, second, other = (Ticket(tenant, print) for tenant in (A, A, B))
    with admission.inference_call(first), admission.inference_call(second), admission.inference_call(other):
        admission.inference_calls.count_bytes(first, 2**29)
        with pytest.raises(Overloaded, match="large requests"):
            admission.inference_calls.count_bytes(second, 2**21)
        admission.inference_calls.count_bytes(other, 2**26)
    with admission.admin_call(first), admission.admin_call(second), admission.admin_call(other):
        admission.admin_calls.count_bytes(first, 100), admission.admin_calls.count_bytes(other, 100)
        with pytest.raises(Overloaded, match="one after another"):
            admission.admin_calls.count_bytes(second, 1)


async def test_tenants_take_turns_at_a_semaphore_and_its_last_place_is_kept_for_another():
    semaphore, inside = FairSemaphore(3), []

    async def work(tenant):
        current_tenant.set(tenant)
        async with semaphore.hold():
            inside.append(entry := (tenant, asyncio.Event()))
            await entry[1].wait()

    tasks = [asyncio.create_task(work(tenant)) for tenant in "aaaaabbc"]
    await settle()
    assert [tenant for tenant, _ in inside] == ["a", "a", "b"]
    tasks[2].cancel()
    for number in range(7):
        inside[number][1].set()
        await settle()
    assert "".join(tenant for tenant, _ in inside).startswith("aabca") and all(task.done() for task in tasks)
