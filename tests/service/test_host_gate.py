import asyncio

from hypothesis import given
from hypothesis import strategies as st

from lorahost.current_tenant import current_tenant
from lorahost.service.admission.host_gate import HostGate
from tests.service.conftest import settle

STEPS = st.tuples(st.sampled_from(["arrive", "arrive", "finish", "cancel", "pin"]), st.integers(0, 5))


class Callers:
    def __init__(self, capacity, per_tenant=9):
        self.gate, self.capacity = HostGate(capacity, per_tenant), capacity
        self.tasks, self.inside = [], []

    def arrive(self, key, tenant=""):
        async def call():
            current_tenant.set(tenant)
            async with self.gate.hold(key):
                self.inside.append(entry := (key, asyncio.Event()))
                try:
                    assert len({key for key, _ in self.inside}) <= self.capacity
                    await entry[1].wait()
                finally:
                    self.inside.remove(entry)

        self.tasks.append(asyncio.create_task(call()))


@given(capacity=st.integers(1, 3), per_tenant=st.integers(1, 3), steps=st.lists(STEPS, max_size=40))
def test_never_too_many_and_everyone_gets_through(capacity, per_tenant, steps):
    async def run():
        callers = Callers(capacity, per_tenant)
        for action, number in steps:
            if action == "arrive":
                callers.arrive(str(number), tenant=str(len(callers.tasks) % 3))
            elif action == "pin":
                callers.gate.pin([str(number), "0"][: capacity - 1])
            elif action == "finish" and callers.inside:
                callers.inside[number % len(callers.inside)][1].set()
            elif action == "cancel" and callers.tasks:
                callers.tasks[-1 - number % len(callers.tasks)].cancel()
            if number % 2:
                await settle()
        await settle()
        while callers.inside:
            callers.inside[0][1].set()
            await settle()
        assert all(task.cancelled() or task.result() is None for task in callers.tasks)
        assert not any(str(number) in callers.gate for number in range(6))

    asyncio.run(run())


def test_a_waiting_key_stops_a_busy_one_from_taking_more():
    async def run():
        callers = Callers(1)
        for key in ("busy", "rare", "busy"):
            callers.arrive(key)
        order = []
        for _ in range(3):
            await settle()
            ((key, leave),) = callers.inside
            order.append(key), leave.set()
        assert order == ["busy", "rare", "busy"]

    asyncio.run(run())


async def test_a_tenant_with_many_adapters_leaves_host_memory_to_others():
    callers = Callers(4, per_tenant=2)
    for number in range(20):
        callers.arrive(f"many/{number}", "many")
    callers.arrive("one", "one")
    await settle()
    assert [key for key, _ in callers.inside] == ["many/0", "many/1", "one"]


async def test_a_free_place_goes_to_the_tenant_that_holds_fewest():
    callers = Callers(2)
    for key in ("many/0", "many/1", "many/2", "one/0"):
        callers.arrive(key, key.partition("/")[0])
    await settle()
    callers.inside[0][1].set()
    await settle()
    assert [key for key, _ in callers.inside] == ["many/1", "one/0"]
