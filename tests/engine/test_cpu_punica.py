"""The CPU wrapper, in torch and on each instruction set here, against one matrix product for each token."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from vllm.lora.layers import LoRAMapping

from lorahost.engine.worker.cpu.packed_weight import PackedWeight
from lorahost.engine.worker.cpu.punica import LONG_RUN, CpuPunica, LoRAPool
from lorahost.settings.schema import LARGEST_RANK
from tests.support.cpu_kernels import (
    INSTRUCTION_SETS,
    assert_rounded_once,
    in_each_type,
    on_each_instruction_set,
    running_on,
)

SLOTS, MAX_RANK = 4, 32
TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.08}
dtypes = st.sampled_from(list(TOLERANCES))
outputs = st.lists(st.sampled_from([1, 7, 16, 48, 115, 192]), min_size=1, max_size=3)
# (adapter, tokens); 0 is the base.
runs = st.lists(
    st.tuples(st.integers(0, SLOTS), st.sampled_from([1, 1, 2, 4, LONG_RUN - 1, LONG_RUN, 50])),
    min_size=1,
    max_size=8,
)
instruction_sets = st.sampled_from(INSTRUCTION_SETS)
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
    wrapper, instructions = wrapper_for(ids, order), data.draw(instruction_sets)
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
        with running_on(instructions):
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
    wrapper, instructions = wrapper_for(ids, order), data.draw(instruction_sets)
    for value in (1.0, torch.inf):
        own = [
            (torch.full((2, 24), value, dtype=dtype), torch.full((size, 2), value, dtype=dtype))
            for size in sizes
        ]
        put(pool, order.index(1), own)
        x[~others] = value
        with running_on(instructions):
            results.append(wrapper.add_lora_linear(torch.zeros(len(ids), sum(sizes), dtype=dtype), x, pool))
    assert not results[1][~others].isfinite().any()
    assert torch.equal(results[0][others], results[1][others])


@on_each_instruction_set
@in_each_type
@pytest.mark.parametrize(("inputs", "rank"), [(131, LARGEST_RANK), (2048, 64), (96, 5)])
def test_the_kernel_rounds_once_and_keeps_to_its_views(instructions, dtype, inputs, rank):
    torch.manual_seed(0)
    ids, sizes = [1] * 7 + [0] + [2] * (LONG_RUN + 2) + [1], [99, 64]
    pool, adapters = LoRAPool(SLOTS, rank, inputs, sizes, dtype), {}
    for slot in range(2):
        a = (torch.randn(2, rank, inputs) / inputs**0.5).to(dtype)
        adapters[slot + 1] = [
            (a[n], (torch.randn(size, rank) / rank**0.5).to(dtype)) for n, size in enumerate(sizes)
        ]
        put(pool, slot, adapters[slot + 1])
    x, around = torch.randn(len(ids), inputs + 3).to(dtype)[:, 3:], torch.randn(len(ids) + 2, 170).to(dtype)
    y, expected = around[1:-1, 1:164], around.double()
    expected[1:-1, 1:164] = reference(y, x, ids, adapters, sizes)
    assert pool.kernel_takes(y, x, len(ids)) and not pool.kernel_takes(y[1:], x, len(ids))
    with running_on(instructions):
        wrapper_for(ids, range(1, SLOTS + 1)).add_lora_linear(y, x, pool)
    assert_rounded_once(around, expected)


@on_each_instruction_set
@given(
    data=st.data(),
    inputs=st.sampled_from([1, 24, 33, 100]),
    sizes=outputs,
    dtype=dtypes,
    runs=runs,
    order=orders,
    threads=st.integers(1, 3),
)
def test_one_pass_gives_the_base_the_bias_and_each_rows_term_whatever_the_other_rows_hold(
    instructions, data, inputs, sizes, dtype, runs, order, threads
):
    torch.manual_seed(0)
    ids = [adapter for adapter, count in runs for _ in range(count)]
    wrapper, pool = wrapper_for(ids, order), LoRAPool(SLOTS, MAX_RANK, inputs, sizes, dtype)
    pool.a.fill_(torch.nan), pool.b.fill_(torch.nan)
    adapters = {adapter: random_pairs(data, inputs, sizes, dtype) for adapter in order}
    for slot, adapter in enumerate(order):
        put(pool, slot, adapters[adapter])
    x, bias = torch.randn(len(ids), inputs).to(dtype), torch.randn(sum(sizes)).to(dtype)
    weight = (torch.randn(sum(sizes), inputs) / inputs**0.5).to(dtype)
    expected = reference(x.double() @ weight.double().T + bias.double(), x, ids, adapters, sizes)
    packed, others = PackedWeight.of_floats(weight), torch.tensor(ids) != 1
    with running_on(instructions, threads):
        y = wrapper.linear(packed, pool, x, bias)
        put(pool, order.index(1), [(torch.full((3, inputs), torch.inf), torch.ones(n, 3)) for n in sizes])
        x[~others] = torch.inf
        beside_infinity = wrapper.linear(packed, pool, x, bias)
    assert_rounded_once(y, expected)
    assert torch.equal(beside_infinity[others], y[others])
    assert not beside_infinity[~others].isfinite().any()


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
