"""The CPU wrapper against one matrix product for each token."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from vllm.lora.layers import LoRAMapping

from lorahost.engine.worker.cpu.punica import LONG_RUN, CpuPunica, LoRAPool

SLOTS, MAX_RANK = 4, 32
TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.08}
dtypes = st.sampled_from(list(TOLERANCES))
outputs = st.lists(st.sampled_from([1, 7, 16, 48, 192]), min_size=1, max_size=3)
# (adapter, tokens); 0 is the base.
runs = st.lists(
    st.tuples(st.integers(0, SLOTS), st.sampled_from([1, 1, 2, LONG_RUN - 1, LONG_RUN, 50])),
    min_size=1,
    max_size=8,
)
orders = st.permutations(range(1, SLOTS + 1))


def random_pairs(data, inputs, sizes, dtype):
    ranks = [data.draw(st.sampled_from([0, 1, 3, 8, MAX_RANK])) for _ in sizes]
    return [
        ((torch.randn(r, inputs) / inputs**0.5).to(dtype), (torch.randn(size, r) / r**0.5).to(dtype))
        if r
        else (None, None)
        for r, size in zip(ranks, sizes, strict=True)
    ]


def put(pool, slot, pairs):
    used = any(a is not None for a, _ in pairs)
    pool.put(slot, pool.pack(*zip(*pairs, strict=True)) if used else None)


def wrapper_for(ids, order):
    wrapper = CpuPunica(len(ids), len(ids))
    wrapper.update_metadata(LoRAMapping(ids, ids), list(order), SLOTS + 1, 100)
    return wrapper


def reference(y, x, ids, adapters, sizes):
    expected = y.double()
    for row, adapter in enumerate(ids):
        for part, (a, b) in zip(expected[row].split(sizes), adapters.get(adapter, ()), strict=False):
            if a is not None:
                part += b.double() @ (a.double() @ x[row].double())
    return expected


@given(
    data=st.data(), inputs=st.sampled_from([1, 24, 100]), sizes=outputs, dtype=dtypes, runs=runs, order=orders
)
def test_layers_and_logits(data, inputs, sizes, dtype, runs, order):
    torch.manual_seed(0)
    ids = [adapter for adapter, count in runs for _ in range(count)]
    wrapper = wrapper_for(ids, order)
    # Two layers of one shape, which share a plan only if their ranks agree.
    for add in (wrapper.add_lora_linear, wrapper.add_lora_linear, wrapper.add_lora_logits):
        pool = LoRAPool(SLOTS, MAX_RANK, inputs, sizes, dtype)
        # What an earlier adapter left in the slots must never be read.
        pool.a.fill_(torch.nan), pool.b.fill_(torch.nan)
        adapters = {adapter: random_pairs(data, inputs, sizes, dtype) for adapter in order}
        for slot, adapter in enumerate(order):
            put(pool, slot, adapters[adapter])
        x, y = torch.randn(len(ids), inputs).to(dtype), torch.randn(len(ids), sum(sizes)).to(dtype)
        expected, before = reference(y, x, ids, adapters, sizes), y.clone()
        add(y, x, pool)
        torch.testing.assert_close(y.double(), expected, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])
        of_base = torch.tensor(ids) == 0
        assert torch.equal(y[of_base], before[of_base])


@given(data=st.data(), sizes=outputs, dtype=dtypes, runs=runs, order=orders)
def test_one_adapters_infinity_stays_in_its_own_rows(data, sizes, dtype, runs, order):
    torch.manual_seed(0)
    ids = [adapter for adapter, count in runs for _ in range(count)] + [1]
    pool, others = LoRAPool(SLOTS, MAX_RANK, 24, sizes, dtype), torch.tensor(ids) != 1
    for slot in range(SLOTS):
        put(pool, slot, random_pairs(data, 24, sizes, dtype))
    x, results = torch.randn(len(ids), 24).to(dtype), []
    for value in (1.0, torch.inf):
        own = [
            (torch.full((2, 24), value, dtype=dtype), torch.full((size, 2), value, dtype=dtype))
            for size in sizes
        ]
        put(pool, order.index(1), own)
        x[~others] = value
        results.append(
            wrapper_for(ids, order).add_lora_linear(torch.zeros(len(ids), sum(sizes), dtype=dtype), x, pool)
        )
    assert not results[1][~others].isfinite().any()
    assert torch.equal(results[0][others], results[1][others])


@given(data=st.data(), dtype=dtypes, runs=runs, order=orders)
def test_embeddings(data, dtype, runs, order):
    torch.manual_seed(0)
    ids = [adapter for adapter, count in runs for _ in range(count)]
    adapters = {adapter: random_pairs(data, 100, [16], dtype) for adapter in order}
    tokens, y = torch.randint(100, (len(ids),)), torch.randn(len(ids), 16).to(dtype)
    expected = reference(y, torch.eye(100)[tokens], ids, adapters, [16])
    pairs = [None if a is None else (a.T, b.T) for ((a, b),) in map(adapters.get, order)]
    wrapper_for(ids, order).add_lora_rows(y, tokens, pairs)
    torch.testing.assert_close(y.double(), expected, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])
