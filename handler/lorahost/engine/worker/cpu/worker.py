"""vLLM's CPU worker, with its threads set after the fork that made it."""

import ctypes
import logging
import os
from collections.abc import Callable
from typing import Any, cast

import torch
from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.models.interfaces import SupportsPP
from vllm.utils.cpu_resource_utils import get_allowed_cpu_list
from vllm.utils.torch_utils import available_cpu_count
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.worker_base import CompilationTimes

from lorahost.engine import patch_table
from lorahost.engine.worker.cpu import kernels
from lorahost.engine.worker.cpu.compiled_model import load_compiled_models
from lorahost.engine.worker.cpu.graph import GraphRunner, log_no_graph
from lorahost.engine.worker.cpu.image_attention import attend_within_images
from lorahost.engine.worker.cpu.linear import choose_linear_kernels
from lorahost.engine.worker.cpu.quantised import choose_4_bit_kernel
from lorahost.engine.worker.cpu.rejection_sampling import mend_rejection_sampling
from lorahost.engine.worker.cpu.rotary import choose_rotary_kernel
from lorahost.engine.worker.cpu.row_layers import use_row_kernels
from lorahost.engine.worker_env import current_worker_env

log = logging.getLogger(__name__)

# With this many cores for a rank, one is left to HTTP and to reading adapters.
_ENOUGH_TO_SPARE = 4
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class CpuWorker(CPUWorker):
    """vLLM's CPU worker, with its own share of the cores and with lorahost's kernels."""

    def __init__(self, vllm_config: VllmConfig, local_rank: int, **rest: Any) -> None:
        env, parallel = current_worker_env(), vllm_config.parallel_config
        # Among the ranks of all the engines on this machine.
        rank = (parallel.data_parallel_rank_local or 0) * parallel.local_world_size + local_rank
        ranks = (env.engines if env else 1) * parallel.local_world_size
        if env and env.cores:
            cores = env.cores[rank]
            threads = len(cores)
        else:
            cores, threads = _share_of_cores(rank, ranks)
        os.sched_setaffinity(0, cores)
        torch.set_num_threads((env and env.threads) or threads)
        if rank == 0:
            _log_kernels()
        model = vllm_config.model_config
        if model.enforce_eager:
            choose_linear_kernels()
            use_row_kernels()
        else:
            load_compiled_models()
        choose_rotary_kernel()
        if model.is_mm_prefix_lm:
            attend_within_images()
        if vllm_config.speculative_config:
            mend_rejection_sampling()
        if vllm_config.quant_config:
            choose_4_bit_kernel(cast(torch.dtype, model.dtype), is_eager=model.enforce_eager)
        super().__init__(vllm_config, local_rank, **rest)

    @patch_table.CPU_WARM_UP.overrides
    def compile_or_warm_up_model(self) -> CompilationTimes:
        runner = self.model_runner
        if not get_pp_group().is_first_rank and runner.intermediate_tensors is None:
            make_buffers = cast(SupportsPP, runner.model).make_empty_intermediate_tensors
            buffers = make_buffers(runner.max_num_tokens, cast(torch.dtype, runner.dtype), runner.device)
            patch_table.CPU_PIPELINE_BUFFERS.apply_to(runner, buffers)
        if self.model_config.enforce_eager and kernels.instruction_set():
            self._use_graph()
        _keep_freed_memory()
        return super().compile_or_warm_up_model()

    def _use_graph(self) -> None:
        """Only for a pass that has no state or branches in Python, as a recording cannot see those."""
        runner = self.model_runner
        if self.use_v2_model_runner or get_pp_group().world_size > 1:
            log_no_graph("it runs in a pipeline, or on vLLM's model runner V2")
        elif runner.supports_mm_inputs:
            log_no_graph("it takes images")
        elif not any(isinstance(one, TorchCompileWithNoGuardsWrapper) for one in runner.model.modules()):
            log_no_graph("vLLM does not mark it as one that can be traced")
        else:
            patch_table.CPU_MODEL_FORWARD.apply_to(runner, GraphRunner(runner.model, self._is_plain_step))

    def _is_plain_step(self) -> bool:
        return not (self.lora_config and cast(Any, self.model_runner).lora_manager.context.in_use)

    @patch_table.CPU_SAMPLE_TOKENS.overrides
    def sample_tokens(
        self, grammar_output: GrammarOutput | None
    ) -> ModelRunnerOutput | AsyncModelRunnerOutput:
        """Samples a step's tokens, without drawing from the seed of a request that is still in its prompt.

        vLLM samples for such a request too, discards the token and rewinds the generator, which only
        CUDA's generators allow. Hidden for this step, the generator needs no rewinding.
        """
        sample: Callable[..., ModelRunnerOutput | AsyncModelRunnerOutput] = super().sample_tokens
        if self.use_v2_model_runner:
            return sample(grammar_output)
        generators = self.model_runner.input_batch.generators
        in_prompt = self.model_runner.discard_request_mask.np
        hidden = {row: generators.pop(row) for row in list(generators) if in_prompt[row]}
        try:
            return sample(grammar_output)
        finally:
            generators.update(hidden)


def _log_kernels() -> None:
    if instructions := kernels.instruction_set():
        log.info("The compiled kernels run on %s.", instructions.name)
    else:
        log.warning(
            "There are no compiled kernels, so steps run in torch, more slowly. They need AVX2, and an "
            "install on a machine that has a C compiler with OpenMP."
        )


def _keep_freed_memory() -> None:
    """Stops glibc from giving each step's activations back to the kernel, only to fault them in again.

    Call it after loading, as it first gives back what loading freed.
    """
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
    libc.mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)


def _share_of_cores(rank: int, ranks: int) -> tuple[list[int], int]:
    """The logical CPUs of this rank, and one thread for each of their cores that the quota allows."""
    cores: dict[tuple[int, int], list[int]] = {}
    for cpu in get_allowed_cpu_list():
        cores.setdefault((cpu.numa_node, cpu.physical_core), []).append(cpu.id)
    ordered = [cores[key] for key in sorted(cores)]
    share = ordered[rank * len(ordered) // ranks : (rank + 1) * len(ordered) // ranks] or ordered
    threads = max(1, min(len(ordered), available_cpu_count()) // ranks)
    return [cpu for core in share for cpu in core], threads - (threads >= _ENOUGH_TO_SPARE)
