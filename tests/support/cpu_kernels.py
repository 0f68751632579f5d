"""Runs the CPU's kernels on each instruction set that this processor has, and on any number of threads."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

from lorahost.engine.worker.cpu import kernels

# The first is torch, which stands in where there are no kernels.
INSTRUCTION_SETS = [one for one in kernels.InstructionSet if one <= kernels.instruction_set()]
on_each_instruction_set = pytest.mark.parametrize(
    "instructions", INSTRUCTION_SETS[1:], ids=lambda one: one.name
)
in_each_type = pytest.mark.parametrize("dtype", kernels.TYPES, ids=str)


@contextmanager
def running_on(instructions, threads=3):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with patch.object(kernels, "instruction_set", lambda: instructions):
            yield
    finally:
        torch.set_num_threads(before)


def assert_rounded_once(found, exact):
    """Within half a unit in the last place, and the error of sums in float32."""
    torch.testing.assert_close(found.double(), exact, atol=2e-5, rtol=torch.finfo(found.dtype).eps / 2)
