"""The kernels for norms, the SiLU gate and rotary embeddings, against vLLM's own layers in torch."""

import os
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding

from lorahost.engine.worker.cpu import kernels
from lorahost.engine.worker.cpu.rotary import rotate
from lorahost.engine.worker.cpu.row_layers import rms_norm, silu_and_mul
from tests.support.cpu_kernels import in_each_type, on_each_instruction_set, running_on

dtypes = st.sampled_from(list(kernels.TYPES))
tokens = st.sampled_from([1, 2, 5, 40])


@pytest.fixture(scope="module", autouse=True)
def vllm_config():
    # Making one sets variables, which the servers of later tests would inherit.
    with patch.dict(os.environ):
        config = VllmConfig(compilation_config={"mode": 0, "custom_ops": ["all"]})
    with set_current_vllm_config(config):
        yield


def on_kernel(instructions, layer, *arguments):
    """The layer's result. It fails if torch did the work."""
    with running_on(instructions), patch.object(kernels, "launch", wraps=kernels.launch) as launch:
        result = layer(*arguments)
    assert launch.called
    return result


def rows_among_nan(count, size, dtype):
    """Rows with an infinity in the first of several. Reading beside them, or writing there, shows."""
    x = torch.full((count, size + 3), torch.nan, dtype=dtype)[:, 1:-2].normal_()
    if count > 1:
        x[0, 0] = torch.inf
    return x


def assert_agree(found, expected, atol=1e-6):
    assert found[-1].isfinite().all()
    torch.testing.assert_close(
        found, expected, atol=atol, rtol=4 * torch.finfo(found.dtype).eps, equal_nan=True
    )


@on_each_instruction_set
@given(
    tokens=tokens,
    heads=st.sampled_from([(), (1,), (3,)]),
    size=st.integers(1, 100),
    dtype=dtypes,
    adds=st.booleans(),
)
def test_rms_norm(instructions, tokens, heads, size, dtype, adds):
    torch.manual_seed(0)
    norm = RMSNorm(size, eps=0.01, dtype=dtype).requires_grad_(False)
    norm.weight.normal_()
    inputs = [
        rows_among_nan(tokens, torch.Size((*heads, size)).numel(), dtype).unflatten(1, (*heads, size))
        for _ in range(1 + adds)
    ]
    found, expected = on_kernel(instructions, rms_norm, norm, *inputs), norm.forward_native(*inputs)
    for one, other in zip(found, expected, strict=True) if adds else [(found, expected)]:
        assert_agree(one, other)


@on_each_instruction_set
@given(tokens=tokens, size=st.integers(1, 100), dtype=dtypes, scale=st.sampled_from([0.01, 1, 30]))
def test_silu_and_mul(instructions, tokens, size, dtype, scale):
    torch.manual_seed(0)
    x = rows_among_nan(tokens, 2 * size, dtype).mul_(scale)
    assert_agree(on_kernel(instructions, silu_and_mul, SiluAndMul(), x), SiluAndMul.forward_native(x))


@on_each_instruction_set
@in_each_type
def test_silu_of_every_16_bit_value(instructions, dtype):
    bits = torch.arange(-(2**15), 2**15).to(torch.int16)
    gates = bits.view(torch.float16 if dtype == torch.float16 else torch.bfloat16).to(dtype)
    x = torch.cat([gates, torch.ones_like(gates)])[None]
    found, exact = (
        on_kernel(instructions, silu_and_mul, SiluAndMul(), x),
        SiluAndMul.forward_native(x.double()),
    )
    rtol = max(5e-7, torch.finfo(dtype).eps)
    torch.testing.assert_close(
        found, exact.to(dtype), atol=1e-35 if dtype != torch.float16 else 1e-7, rtol=rtol, equal_nan=True
    )


@on_each_instruction_set
@given(
    tokens=tokens,
    heads=st.integers(1, 4),
    half=st.integers(1, 40),
    unturned=st.sampled_from([0, 6]),
    dtype=dtypes,
)
def test_rotary(instructions, tokens, heads, half, unturned, dtype):
    torch.manual_seed(0)
    size, positions = 2 * half + unturned, torch.randint(50, (tokens,))
    rotary = RotaryEmbedding(size, 2 * half, 50, 10_000, is_neox_style=True, dtype=dtype)
    parts = rows_among_nan(tokens, (heads + 2) * size, dtype).split([heads * size, size, size], 1)
    expected = [*rotary.forward_native(positions, *(one.clone() for one in parts[:2])), parts[2].clone()]
    on_kernel(instructions, rotate, rotary, positions, *parts[:2])
    for found, other in zip(parts, expected, strict=True):
        # torch rounds each product.
        assert_agree(found, other, atol=4 * torch.finfo(dtype).eps)


def test_a_subclass_keeps_its_own_arithmetic():
    class Halved(RMSNorm):
        def forward_native(self, x):
            return super().forward_native(x) / 2

    x = torch.randn(2, 8)
    assert torch.equal(rms_norm(Halved(8), x), RMSNorm(8).forward_native(x) / 2)
