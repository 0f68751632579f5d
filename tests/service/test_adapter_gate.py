import asyncio

from hypothesis import given
from hypothesis import strategies as st

from lorahost.service.adapter_gate import AdapterGate

STEPS = st.tuples(st.sampled_from(["arrive", "arrive", "finish", "cancel", "pin"]), st.integers(0, 5))


async def settle():
    for _ in range(4):
        await asyncio.sleep(0)


class Callers:
    def __init__(self, capacity):
        self.gate, self.capacity = AdapterGate(capacity), capacity
        self.tasks, self.inside = [], []

    def arrive(self, key):
        async def call():
            async with self.gate.hold(key):
                self.inside.append(entry := (key, asyncio.Event()))
                try:
                    assert len({key for key, _ in self.inside}) <= self.capacity
                    await entry[1].wait()
                finally:
                    self.inside.remove(entry)

        self.tasks.append(asyncio.create_task(call()))


@given(capacity=st.integers(1, 3), steps=st.lists(STEPS, max_size=40))
def test_never_too_many_and_everyone_gets_through(capacity, steps):
    async def run():
        callers = Callers(capacity)
        for action, number in steps:
            if action == "arrive":
                callers.arrive(str(number))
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
