"""`lorahost check --instance-type`: how a model and its slots would share that instance's GPU memory."""

import bisect
import math
from typing import NamedTuple

from lorahost.adapters.gpu_memory import WORKSPACE, GpuMemory, Gpus
from lorahost.adapters.reservation import Reservation, describe_slots
from lorahost.checkpoint.verify import check_heads
from lorahost.settings.topology import Topology

_LARGER = "choose an instance with more GPU memory"


class Instance(NamedTuple):
    """A SageMaker instance type, and its GPUs if it has any."""

    name: str
    gpus: Gpus | None


def memory_rows(memory: GpuMemory, reserved: Reservation | None) -> list[tuple[str, str]]:
    gpus = memory.gpus
    rows = [
        ("GPUs", f"{_gpus_in_use(memory)} of {gpus.devices} in use. Sizes are estimates, for each GPU"),
        ("Usable", f"{_gib(memory.usable)} of {_gib(gpus.mebibytes_each * 2**20)}"),
        ("Weights", _gib(memory.weights)),
        ("Workspace", f"{_gib(WORKSPACE)} allowed for activations and CUDA graphs"),
    ]
    if reserved:
        rows += [
            ("Slots", f"{_gib(size)} for {describe_slots(kind, reserved)}")
            for kind, size in memory.slots(reserved).items()
        ]
    left, longest = memory.left_for_kv_cache(reserved), memory.longest_request
    if not memory.has_kv_cache:
        rows.append(("KV cache", f"none, as the model needs none; {_gib(max(0, left))} is left"))
    elif left > 0 and (each := memory.kv_cache_for(longest)):
        rows.append(("KV cache", f"{_gib(left)} left: {left / each:,.1f} requests of {longest:,} tokens"))
    elif left > 0:
        rows.append(("KV cache", f"{_gib(left)} left"))
    return rows


def what_will_not_fit(memory: GpuMemory, reserved: Reservation | None) -> str | None:
    (tensor, _), manifest = memory.degrees, memory.model.manifest
    if (needed := _gpus_in_use(memory)) > memory.gpus.devices:
        fix = "Shard it for a lower degree" if manifest else "Lower option.tensor_parallel_degree"
        return (
            f"The model is set up for {needed} GPUs, and this instance has {memory.gpus.devices}. "
            f"{fix}, or choose a larger instance."
        )
    check_heads(memory.model, tensor)
    if manifest and not manifest.portable and manifest.made_on == "cpu":
        return f"These chunks are laid out for a CPU. Run {manifest.remedy} on a GPU."
    if (short := -memory.left_for_kv_cache(None)) >= 0:
        return f"The weights do not fit, by {_gib(short)}. Use a quantised model, or {_LARGER}."
    if (left := memory.left_for_kv_cache(reserved)) <= 0:
        slots = memory.slots(reserved)
        assert reserved, "without slots the model fits"
        return (
            f"The adapter slots do not fit, by {_gib(-left)}; the largest are for "
            f"{describe_slots(max(slots, key=slots.__getitem__), reserved)}. Lower that option or "
            f"option.max_loras, or {_LARGER}."
        )
    if left >= memory.kv_cache_needed:
        return None
    if "kv_cache_memory_bytes" in memory.settings.engine_options:
        return f"option.kv_cache_memory_bytes is more than the {_gib(left)} left. Lower it, or {_LARGER}."
    tokens = bisect.bisect_right(range(memory.longest_request), left, key=memory.kv_cache_for) - 1
    return (
        f"A request of {memory.longest_request:,} tokens needs {_gib(memory.kv_cache_needed)} of KV cache. "
        f"Set option.max_model_len={2 ** int(math.log2(max(1, tokens)))}, or {_LARGER}."
    )


def _gpus_in_use(memory: GpuMemory) -> int:
    """On one machine."""
    topology = Topology.of(memory.settings)
    return math.ceil(math.prod(memory.degrees) / topology.nodes) * topology.engines


def _gib(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB"
