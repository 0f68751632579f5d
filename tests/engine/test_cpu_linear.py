from unittest.mock import patch

import torch
from hypothesis import given
from hypothesis import strategies as st

from lorahost.engine.worker.cpu import linear
from lorahost.engine.worker.cpu.linear import FEW_TOKENS, SOME_TOKENS, widened_linear


@given(
    tokens=st.sampled_from([(0,), (FEW_TOKENS,), (3,), (2, 5), (SOME_TOKENS + 1,)]),
    shape=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
    has_bias=st.booleans(),
)
def test_it_is_the_exact_product_rounded_once(tokens, shape, dtype, has_bias):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(size).to(dtype) for size in ((*tokens, shape[1]), shape, shape[0]))
    with patch.object(linear, "BLOCK", 60):
        y = widened_linear(x, weight, bias if has_bias else None)
    assert y.is_contiguous()
    expected = x.double() @ weight.double().T + bias.double() * has_bias
    torch.testing.assert_close(y, expected.to(dtype), atol=1e-4, rtol=torch.finfo(dtype).eps)
