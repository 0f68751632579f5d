"""The GPUs that vLLM finds. Asking starts no CUDA context, so this process can still fork."""

from vllm.platforms import current_platform
from vllm.third_party.pynvml import NVMLError

from lorahost.adapters.gpu_memory import Gpus


def has_gpu() -> bool:
    """Whether adapters run in vLLM's Triton kernels, rather than in lorahost's for a CPU."""
    return not current_platform.is_cpu()


def visible_gpus() -> Gpus | None:
    if not has_gpu():
        return None
    try:
        size = current_platform.get_device_total_memory()
    except NVMLError:
        # NVML gives no size for a GPU that shares the host's memory.
        size = 0
    return Gpus(current_platform.device_count(), size // 2**20)
