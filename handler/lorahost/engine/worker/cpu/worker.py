"""vLLM's CPU worker, with its threads set after the fork that made it."""

import ctypes
import os
from typing import Any

import torch
from vllm.distributed import get_pp_group
from vllm.utils.cpu_resource_utils import get_allowed_cpu_list
from vllm.utils.torch_utils import available_cpu_count
from vllm.v1.worker.cpu_worker import CPUWorker

from lorahost.engine.worker.cpu.linear import widen_where_slow
from lorahost.engine.worker.cpu.quantised import dequantise_without_kernel
from lorahost.engine.worker_env import current_worker_env

# With this many cores for a rank, one is left to HTTP and to reading adapters.
_ENOUGH_TO_SPARE = 4
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class CpuWorker(CPUWorker):
    def __init__(self, vllm_config: Any, local_rank: int, **rest: Any) -> None:
        env, ranks = current_worker_env(), vllm_config.parallel_config.local_world_size
        if env and env.cores:
            cores = env.cores[local_rank]
            threads = len(cores)
        else:
            cores, threads = _share_of_cores(local_rank, ranks)
        os.sched_setaffinity(0, cores)
        torch.set_num_threads((env and env.threads) or threads)
        if vllm_config.model_config.enforce_eager:
            widen_where_slow()
        if vllm_config.quant_config:
            dequantise_without_kernel()
        super().__init__(vllm_config, local_rank, **rest)

    def compile_or_warm_up_model(self) -> Any:
        runner = self.model_runner
        if not get_pp_group().is_first_rank and runner.intermediate_tensors is None:
            # vLLM makes these only in a warm-up run, which it skips in eager mode.
            runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
                runner.max_num_tokens, runner.dtype, runner.device
            )
        # glibc would give each step's activations back to the kernel, and fault them in again.
        # Only now, so that what loading freed has gone back.
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)
        env, cores = current_worker_env(), sorted(os.sched_getaffinity(0))
        # OpenMP remakes a larger team's threads now and then, and those would inherit the first core.
        if env and env.may_bind and len(cores) == torch.get_num_threads() == 2:
            bind_team(cores)
        return super().compile_or_warm_up_model()

    def sample_tokens(self, grammar_output: Any) -> Any:
        """Samples a step's tokens, without drawing from the seed of a request that is still in its prompt.

        vLLM samples for such a request too, discards the token and rewinds the generator, which only
        CUDA's generators allow. Hidden for this step, the generator needs no rewinding.
        """
        if self.use_v2_model_runner:
            return super().sample_tokens(grammar_output)
        generators = self.model_runner.input_batch.generators
        in_prompt = self.model_runner.discard_request_mask.np
        hidden = {row: generators.pop(row) for row in list(generators) if in_prompt[row]}
        try:
            return super().sample_tokens(grammar_output)
        finally:
            generators.update(hidden)


def bind_team(cores: list[int]) -> None:
    """Gives each thread of the caller's OpenMP team one of these cores.

    With no core idle, Linux at times moves two of them onto one, where each spins waiting for the other.
    OMP_PROC_BIND is no help: it would bind every process that imports torch.
    """
    openmp = ctypes.CDLL(torch._C.__file__)

    def bind(_: object) -> None:
        os.sched_setaffinity(0, {cores[openmp.omp_get_thread_num()]})

    openmp.GOMP_parallel(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(bind), None, len(cores), 0)


def _share_of_cores(rank: int, ranks: int) -> tuple[list[int], int]:
    """The logical CPUs of this rank, and one thread for each of their cores that the quota allows."""
    cores: dict[tuple[int, int], list[int]] = {}
    for cpu in get_allowed_cpu_list():
        cores.setdefault((cpu.numa_node, cpu.physical_core), []).append(cpu.id)
    ordered = [cores[key] for key in sorted(cores)]
    share = ordered[rank * len(ordered) // ranks : (rank + 1) * len(ordered) // ranks] or ordered
    threads = max(1, min(len(ordered), available_cpu_count()) // ranks)
    return [cpu for core in share for cpu in core], threads - (threads >= _ENOUGH_TO_SPARE)
