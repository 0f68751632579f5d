"""Adapters under speculative decoding, where the head gets a row for each draft token and one more.

Parts of vLLM assume one row a request, and so give a row to its neighbour: V2's choice of each row's
adapter, and both runners' count of NaN, which decides whose request has overflowed.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.output import SchedulerOutput

from lorahost.engine import patch_table

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner as RunnerV2
    from vllm.v1.worker.gpu.sample.output import SamplerOutput
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner as RunnerV1

_LoRAInputs = tuple[tuple[int, ...], tuple[int, ...], set[LoRARequest]]


def follow_drafts_on_v2(runner: "RunnerV2") -> None:
    prepare: Callable[..., InputBatch] = runner.prepare_inputs
    make_inputs: Callable[..., _LoRAInputs] = runner.lora_state.make_lora_inputs
    sample: Callable[..., tuple[SamplerOutput, Tensor, Tensor]] = runner.sample
    # How many rows each request of the step has at the head.
    rows = np.zeros(0, np.int32)

    def prepare_inputs(*arguments: object) -> "InputBatch":
        nonlocal rows
        batch = prepare(*arguments)
        rows = np.diff(batch.cu_num_logits_np)
        return batch

    def make_lora_inputs(*arguments: object) -> _LoRAInputs:
        by_request, by_token, requests = make_inputs(*arguments)
        return tuple(np.repeat(by_request, rows)), by_token, requests

    def sample_and_count(hidden: Tensor, batch: "InputBatch", *rest: object) -> tuple[object, ...]:
        output, *others = sample(hidden, batch, *rest)
        if output.num_nans is not None and batch.num_draft_tokens:
            output = replace(output, num_nans=_sum_by_request(output.num_nans, batch.cu_num_logits))
        return output, *others

    patch_table.DRAFT_ROWS_V2.apply_to(runner, prepare_inputs)
    patch_table.DRAFT_SLOTS_V2.apply_to(runner.lora_state, make_lora_inputs)
    patch_table.DRAFT_NANS_V2.apply_to(runner, sample_and_count)


def follow_drafts_on_v1(runner: "RunnerV1") -> None:
    finish_step: Callable[..., object] = runner._bookkeeping_sync

    def with_a_row_a_request(step: SchedulerOutput, sampled: object, logits: Tensor, *rest: object) -> object:
        """That method reads the logits only to count NaN, so it gets one value for each request."""
        if drafts := step.scheduled_spec_decode_tokens:
            rows = [1 + len(drafts.get(request, ())) for request in runner.input_batch.req_ids]
            starts = torch.tensor([0, *rows]).cumsum(0).to(logits.device, non_blocking=True)
            logits = torch.where(_sum_by_request(logits.isnan().any(1), starts) > 0, torch.nan, 0.0)[:, None]
        return finish_step(step, sampled, logits, *rest)

    patch_table.DRAFT_NANS_V1.apply_to(runner, with_a_row_a_request)


def _sum_by_request(counts: Tensor, starts: Tensor) -> Tensor:
    """`starts` has each request's first row, and then the number of rows."""
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))[starts].diff()
