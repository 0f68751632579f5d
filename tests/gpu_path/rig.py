"""Runs on CPU tensors what vLLM runs on a GPU: model runner V2, async scheduling, piecewise compilation,
and the Triton kernels, under Triton's interpreter. It has no CUDA graphs, and takes float16 only.

Importing it sets it up, and must come before vLLM. `python -m tests.gpu_path.rig MODULE ...` runs lorahost's
or stock vLLM's command on it.
"""

import json
import os
import runpy
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

from tests.gpu_path import KERNEL_LOG, WITHOUT_PATCH

GPU_MEBIBYTES = 81920


def interpret_triton():
    os.environ.update(TRITON_INTERPRET="1", VLLM_USE_V2_MODEL_RUNNER="1", TORCHDYNAMO_DISABLE="0")
    import triton.backends
    import triton.language

    # vLLM's CPU build looks for a backend of this name, once.
    triton.backends.backends["cpu"] = SimpleNamespace(driver=object())
    import vllm.triton_utils

    del triton.backends.backends["cpu"]
    assert vllm.triton_utils.HAS_TRITON
    import vllm.v1.worker.cpu.shm
    from vllm.lora.ops.triton_ops import lora_expand_op, lora_shrink_op

    fill_interpreters_gaps()
    patch_language_once_a_launch()
    # The interpreter runs a kernel's programs one after another, so they should be few and large.
    tuned = lora_shrink_op.get_lora_op_configs
    for module, blocks in (
        (lora_shrink_op, {"split_k": 1, "block_m": 128, "block_k": 512}),
        (lora_expand_op, {"block_m": 128, "block_n": 2048, "block_k": 16}),
    ):
        module.get_lora_op_configs = lambda *shape, _own=blocks, **named: tuned(*shape, **named) | _own


def fill_interpreters_gaps():
    import numpy as np
    from triton.language.extra import libdevice
    from triton.language.semantic import TritonSemantic
    from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, TensorHandle

    libdevice.isnan = lambda x: x != x
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store
    min_max = ReduceOps.min_max
    # A mask that was broadcast from a scalar is no longer boolean.
    InterpreterBuilder.create_masked_load = lambda builder, pointers, mask, *rest: load(
        builder, pointers, TensorHandle(mask.data.astype(bool), mask.dtype), *rest
    )
    InterpreterBuilder.create_masked_store = lambda builder, pointers, value, mask, *rest: store(
        builder, pointers, value, TensorHandle(mask.data.astype(bool), mask.dtype), *rest
    )

    # It has no bfloat16 arithmetic, to which one kernel for experts casts. So that cast keeps the type.
    cast = TritonSemantic.cast
    TritonSemantic.cast = lambda own, x, kind, *rest, **named: (
        x if kind.scalar.is_bf16() else cast(own, x, kind, *rest, **named)
    )

    def argmax(values, **named):
        """numpy's raises on a row of NaN, where a GPU gives some index."""
        return np.where(np.isnan(values), -np.inf, values).argmax(**named)

    ReduceOps.min_max = lambda ops, x, val_reduce_op, idx_reduce_op=None: min_max(
        ops, x, val_reduce_op, argmax if idx_reduce_op is np.nanargmax else idx_reduce_op
    )


def patch_language_once_a_launch():
    """The interpreter would spend half its time patching Triton again, at each call within a kernel."""
    import triton.language as tl
    from triton.runtime import interpreter

    # Checking each integer operation for overflow takes as long again.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, []

    def patch_once(_function):
        if not patched:
            patched.append(patch(SimpleNamespace(__globals__={"tl": tl, "core": tl.core})))
        return patched[0]

    def launch_afresh(*arguments, **named):
        patched.clear()
        return launch(*arguments, **named)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def configure_vllm_as_on_a_gpu():
    from vllm import _custom_ops
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.platforms.cpu import CpuPlatform

    from tests.gpu_path.expert_kernels import KERNELS

    for_cpu = CpuPlatform.check_and_update_config

    def check_and_update_config(config):
        mode, is_async = config.compilation_config.mode, config.scheduler_config.async_scheduling
        for_cpu(config)
        config.scheduler_config.async_scheduling = is_async
        # The graph is traced and cut as for a GPU. Its pieces then run as they are, without Inductor.
        config.compilation_config.mode, config.compilation_config.backend = mode, "eager"
        config.compilation_config.compile_sizes = []
        # Spawned processes would each import all this again.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    CpuPlatform.check_and_update_config = staticmethod(check_and_update_config)
    CpuPlatform.get_punica_wrapper = staticmethod(
        lambda: "vllm.lora.punica_wrapper.punica_gpu.PunicaWrapperGPU"
    )
    TritonExperts._supports_current_device = staticmethod(lambda: True)
    vars(_custom_ops).update({kernel.__name__: kernel for kernel in KERNELS})


def take_lorahosts_gpu_branches():
    from vllm.platforms.cpu import CpuPlatform

    from lorahost.engine import devices
    from lorahost.engine.patch import Patch
    from lorahost.engine.worker.cpu import kernels, worker

    devices.has_gpu = lambda: True
    CpuPlatform.get_device_total_memory = staticmethod(lambda: GPU_MEBIBYTES * 2**20)
    CpuPlatform.device_count = staticmethod(lambda: 1)
    kernels._library = lambda: None
    worker.choose_linear_kernels = worker.use_row_kernels = worker.choose_rotary_kernel = lambda: None
    apply_to = Patch.apply_to
    Patch.apply_to = lambda patch, *rest: patch.target == os.getenv(WITHOUT_PATCH) or apply_to(patch, *rest)


def log_kernels(path):
    """Counts Triton's launches, and the operators of torch and vLLM that compute or copy."""
    from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
    from triton.runtime.interpreter import GridExecutor
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    kernels, launch = [], GridExecutor.__call__

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _types, arguments=(), named=None):
            if not (operator.is_view or operator.overloadpacket.__name__ in ("empty", "detach_")):
                kernels.append(str(operator.overloadpacket))
            return operator(*arguments, **named or {})

    def launch_unrecorded(executor, *arguments, **named):
        kernels.append(executor.fn.__name__)
        with _disable_current_modes():
            return launch(executor, *arguments, **named)

    def recorded(method, *, ends_step):
        def run(*arguments, **named):
            if not ends_step:
                kernels.clear()
            with Recording():
                result = method(*arguments, **named)
            if ends_step:
                with open(path, "a") as file:
                    print(json.dumps(kernels), file=file)
            return result

        return run

    GridExecutor.__call__ = launch_unrecorded
    GPUModelRunner.execute_model = recorded(GPUModelRunner.execute_model, ends_step=False)
    GPUModelRunner.sample_tokens = recorded(GPUModelRunner.sample_tokens, ends_step=True)


_is_stock = os.getenv("VLLM_PLUGINS") == ""
if _is_stock:
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", OMP_NUM_THREADS="1")
else:
    from lorahost.engine.process_setup import set_up_process
    from lorahost.settings import Settings

    set_up_process(Settings(folder=Path()), Path(tempfile.gettempdir()))
interpret_triton()
configure_vllm_as_on_a_gpu()
if not _is_stock:
    take_lorahosts_gpu_branches()
if os.getenv(KERNEL_LOG):
    log_kernels(os.environ[KERNEL_LOG])
if __name__ == "__main__":
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
