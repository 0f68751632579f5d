"""Linear layers on a CPU, in torch and on each instruction set here, against products in float64."""

import platform
import shutil
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from vllm.model_executor.layers.quantization.utils.quant_utils import pack_quantized_values_into_int32
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.scalar_type import scalar_types

from lorahost.engine.worker.cpu import kernels, linear, quantised
from lorahost.engine.worker.cpu.linear import FEW_TOKENS, SOME_TOKENS, widened_linear
from lorahost.engine.worker.cpu.packed_weight import PackedWeight
from tests.support.cpu_kernels import assert_rounded_once, in_each_type, on_each_instruction_set, running_on


@given(
    tokens=st.sampled_from([(0,), (FEW_TOKENS,), (3,), (2, 5), (SOME_TOKENS + 1,)]),
    shape=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
    has_bias=st.booleans(),
)
def test_torchs_path_is_the_exact_product_rounded_once(tokens, shape, dtype, has_bias):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(size).to(dtype) for size in ((*tokens, shape[1]), shape, shape[0]))
    with patch.object(linear, "BLOCK", 60):
        y = widened_linear(x, weight, bias if has_bias else None)
    assert y.is_contiguous()
    expected = x.double() @ weight.double().T + bias.double() * has_bias
    torch.testing.assert_close(y, expected.to(dtype), atol=1e-4, rtol=torch.finfo(dtype).eps)


# Around the sizes of a tile and of a block of rows.
tokens = st.sampled_from([(), (0,), (1,), (2,), (3,), (4,), (5,), (6,), (7,), (2, 5), (192,), (193,), (400,)])
dtypes = st.sampled_from(list(kernels.TYPES))


def assert_infinity_stays_in_its_row(layer, x, y):
    if x.ndim == 2 and len(x) > 1:
        x[1] = torch.inf
        found, others = layer(x), torch.arange(len(x)) != 1
        assert torch.equal(found[others], y[others]) and not found[1].isfinite().any()


@on_each_instruction_set
@given(
    tokens=tokens,
    shape=st.tuples(st.integers(1, 200), st.integers(1, 200)),
    dtype=dtypes,
    has_bias=st.booleans(),
    spacing=st.sampled_from([slice(1, None), slice(1, None, 2)]),
    threads=st.integers(1, 3),
)
def test_the_kernels_is_the_exact_product_rounded_once(
    instructions, tokens, shape, dtype, has_bias, spacing, threads
):
    torch.manual_seed(0)
    # What lies beside the inputs must not be read.
    around = torch.full((*tokens, 2 * shape[1] + 1), torch.nan, dtype=dtype)
    x = around[..., spacing][..., : shape[1]].normal_()
    weight, bias = (torch.randn(shape) / shape[1] ** 0.5).to(dtype), torch.randn(shape[0]).to(dtype)
    layer = partial(PackedWeight.of_floats(weight).linear, bias=bias if has_bias else None)
    with running_on(instructions, threads):
        y = layer(x)
        assert_rounded_once(y, x.double() @ weight.double().T + bias.double() * has_bias)
        assert_infinity_stays_in_its_row(layer, x, y)


@on_each_instruction_set
@in_each_type
def test_a_row_gives_the_same_bits_alone_and_in_any_batch(instructions, dtype):
    torch.manual_seed(0)
    x, weight = torch.randn(200, 300).to(dtype), PackedWeight.of_floats(torch.randn(130, 300).to(dtype))
    with running_on(instructions):
        together = weight.linear(x, None)
        for count in range(1, 8):
            assert torch.equal(weight.linear(x[-count:], None), together[-count:])


@pytest.mark.parametrize(
    "x", [torch.zeros(2, 9), torch.zeros(2, 8, dtype=torch.bfloat16)], ids=["size", "type"]
)
def test_inputs_that_the_kernel_would_misread_are_refused(x):
    with pytest.raises(RuntimeError, match=r"A layer for 8 torch\.float32 inputs"):
        PackedWeight.of_floats(torch.zeros(4, 8)).linear(x, None)


def four_bit_layer(prepare, levels, scales, zeros, kind):
    """The layer as vLLM hands it over, with its own code packing the values."""
    words = nn.Parameter(pack_quantized_values_into_int32(levels, kind, 0), requires_grad=False)
    zeros = None if kind.bias else pack_quantized_values_into_int32(zeros, kind, 1)
    config, layer = SimpleNamespace(weight_type=kind, act_type=scales.dtype), nn.Module()
    kernel = SimpleNamespace(config=config, _get_weight_params=lambda _: (words, scales, zeros))
    prepare(kernel, layer)
    assert not words.numel()
    return partial(quantised.apply, kernel, layer)


@on_each_instruction_set
@given(
    tokens=tokens,
    outputs=st.sampled_from([32, 64, 160]),
    groups=st.integers(1, 3),
    group_size=st.sampled_from([8, 32, 128]),
    dtype=dtypes,
    kind=st.sampled_from([scalar_types.uint4, scalar_types.uint4b8]),
)
def test_4_bit_weights_give_the_product_of_their_values(
    instructions, tokens, outputs, groups, group_size, dtype, kind
):
    torch.manual_seed(0)
    levels = torch.randint(16, (groups * group_size, outputs), dtype=torch.int32)
    zeros = torch.randint(16, (groups, outputs), dtype=torch.int32)
    scales = (torch.rand(groups, outputs) / 4 / len(levels) ** 0.5).to(dtype)
    middle = kind.bias or zeros.repeat_interleave(group_size, 0)
    weight = (levels - middle) * scales.double().repeat_interleave(group_size, 0)
    x, bias = torch.randn(*tokens, len(levels)).to(dtype), torch.randn(outputs).to(dtype)
    packed, unpacked = (
        partial(four_bit_layer(prepare, levels, scales, zeros, kind), bias=bias)
        for prepare in (quantised.pack, quantised.dequantise)
    )
    with running_on(instructions):
        y = packed(x)
        assert_rounded_once(y, x.double() @ weight + bias.double())
        # torch's path rounds each weight too.
        torch.testing.assert_close(
            y, unpacked(x), atol=max(2e-5, 4 * torch.finfo(dtype).eps), rtol=torch.finfo(dtype).eps
        )
        assert_infinity_stays_in_its_row(packed, x, y)


def test_4_bit_groups_within_a_word_are_unpacked():
    levels, scales = torch.randint(16, (32, 32), dtype=torch.int32), torch.rand(8, 32)
    layer = four_bit_layer(quantised.pack, levels, scales, None, scalar_types.uint4b8)
    torch.testing.assert_close(layer(torch.eye(32)), (levels - 8) * scales.repeat_interleave(4, 0))


@pytest.mark.skipif(not shutil.which("gcc") or platform.machine() != "x86_64", reason="no kernel is built")
def test_the_install_built_the_kernels_and_they_find_what_torch_finds():
    expected = {"AVX512": "AVX512", "AVX2": "AVX2"}.get(torch.backends.cpu.get_cpu_capability(), "NONE")
    if expected == "AVX512" and torch.cpu._is_avx512_bf16_supported():
        expected = "AVX512_BF16"
    assert kernels.instruction_set().name == expected


@pytest.mark.skipif(not linear.suits_kernel(torch.float32), reason="no kernel is built")
@pytest.mark.parametrize(("kind", "at_first"), [(VocabParallelEmbedding, 0), (ParallelLMHead, 1)])
def test_an_embedding_is_packed_only_if_it_is_multiplied_by(kind, at_first):
    layer, x = kind.__new__(kind), torch.randn(2, 8)
    nn.Module.__init__(layer)
    layer.weight = nn.Parameter(torch.randn(5, 8), requires_grad=False)
    with patch.object(PackedWeight, "of_floats", wraps=PackedWeight.of_floats) as pack:
        linear._choose_kernel(layer, remove_weight=False)
        assert pack.call_count == at_first
        for _ in range(2):
            torch.testing.assert_close(layer.cpu_linear(x, layer.weight, None), x @ layer.weight.T)
        assert pack.call_count == 1
