"""A graph gives the bits of the pass that it was recorded from, or is not used."""

import logging

import pytest
import torch
from torch import nn
from vllm.lora.layers import LoRAMapping

from lorahost.engine.worker.cpu import kernels
from lorahost.engine.worker.cpu.graph import MOST_TOKENS, GraphRunner
from lorahost.engine.worker.cpu.packed_weight import PackedWeight
from lorahost.engine.worker.cpu.punica import CpuPunica, LoRAPool
from tests.support.cpu_kernels import running_on

pytestmark = pytest.mark.skipif(not kernels.instruction_set(), reason="there are no kernels to replay")
SIZE = 24


class Model(nn.Module):
    """Layers that read parts of earlier outputs, and one whose low-rank term is a call of its own."""

    def __init__(self, between=lambda x: x):
        super().__init__()
        torch.manual_seed(0)
        self.weights = [PackedWeight.of_floats(torch.randn(2 * SIZE, SIZE) / 5) for _ in range(6)]
        self.punica, self.pool = (
            CpuPunica(2 * MOST_TOKENS, 8),
            LoRAPool(2, 4, SIZE, [2 * SIZE], torch.float32),
        )
        for slot in range(2):
            self.pool.put(slot, self.pool.pack([torch.randn(4, SIZE) / 5], [torch.randn(2 * SIZE, 4) / 2]))
        self.between, self.passes = between, 0

    def step(self, tokens, adapters=3):
        ids = torch.randint(adapters, (tokens,)).tolist()
        self.punica.update_metadata(LoRAMapping(ids, ids[:1]), [2, 1], 3, 100)
        inputs = torch.randn(tokens + 3, SIZE)[3:]
        return {"input_ids": None, "positions": torch.arange(tokens), "inputs_embeds": inputs}

    def forward(self, input_ids, positions, inputs_embeds):
        self.passes += 1
        x, early = self.weights[0].linear(inputs_embeds, None).split(SIZE, 1)
        for weight in self.weights[1:]:
            y = self.punica.linear(weight, self.pool, self.between(x))
            x = y[:, SIZE:]
        return self.punica.add_lora_linear(y, early, self.pool)


def test_one_recording_serves_any_tokens_and_adapters():
    model = Model()
    runner = GraphRunner(model, lambda: True)
    # The second is recorded, with no adapter in it.
    steps = [(1, 3), (5, 1), (1, 3), (5, 3), (MOST_TOKENS + 1, 3), (MOST_TOKENS, 3), (2, 1), (1, 3)]
    results, in_python = [], []
    for tokens, adapters in steps:
        step, passes = model.step(tokens, adapters), model.passes
        with running_on(kernels.instruction_set(), threads=3):
            found = runner(**step)
        in_python.append(model.passes > passes)
        results.append((found, model(**step)))
    assert all(torch.equal(found, expected) for found, expected in results)
    assert in_python == [True, True, False, False, True, False, False, False]


@pytest.mark.parametrize("change", [{"input_ids": torch.zeros(4)}, {"input_ids": "text"}, {}])
def test_a_step_of_another_kind_runs_in_python(change):
    model, is_plain = Model(), True
    runner = GraphRunner(model, lambda: is_plain)
    runner(**model.step(4))
    is_plain = bool(change)
    runner(**model.step(4) | change)
    assert runner.graph and model.passes == 2


KEPT = torch.ones(4, SIZE)


@pytest.mark.parametrize(
    ("between", "reason"),
    [
        (lambda x: x * 2, "it uses aten::mul"),
        (lambda x: x.zero_(), "it uses aten::zero_"),
        (lambda x: x.contiguous(), "it uses aten::c"),
        (lambda x: x if x[0, 0] else KEPT, "it uses aten::"),
        (lambda x: KEPT, "it keeps activations between steps"),
        (lambda x: x[:1].expand(4, -1), "other rows than one for each token"),
        (lambda x: x[1:], "other rows than one for each token"),
    ],
)
def test_a_pass_with_anything_else_in_it_is_never_replayed(between, reason, caplog):
    model = Model(between)
    runner = GraphRunner(model, lambda: True)
    with caplog.at_level(logging.INFO), torch.inference_mode():
        for step in (model.step(4, 1), model.step(4, 1)):
            assert torch.equal(runner(**step), model(**step))
    assert runner.graph is None and reason in caplog.text
