"""Builds and loads one rank of a model with no peers, as vLLM holds it before kernels repack it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import cast

import torch
from torch import Tensor, nn
from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.exceptions import VLLMError
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.utils.torch_utils import set_default_torch_dtype

from lorahost.checkpoint.manifest import Piece
from lorahost.engine import patch_table
from lorahost.engine.sharding.pieces import pieces_of
from lorahost.engine.worker.trace.loader import trace_loader
from lorahost.engine.worker.weight_loaders import FilesLoader, loaded_state, stored_tensors
from lorahost.errors import CheckpointError

_LONE_GROUPS = ("_DCP", "_DP", "_PCP")


@dataclass(frozen=True)
class RankWeights:
    """One rank's tensors, and where the source's parameters lie in them."""

    state: dict[str, Tensor]
    pieces: dict[str, tuple[Piece, ...]]
    # Quantised experts are laid out for the kernels of the device that built them.
    portable: bool


def load_rank(config: VllmConfig, pp: int, tp: int, *, with_pieces: bool) -> RankWeights:
    with ExitStack() as stack:
        stack.enter_context(as_rank(config.parallel_config, pp, tp))
        stack.enter_context(set_current_vllm_config(config))
        stack.enter_context(set_default_torch_dtype(cast(torch.dtype, config.model_config.dtype)))
        # Layers register their names here, and the next rank's would find them taken.
        stack.callback(config.compilation_config.static_forward_context.clear)
        try:
            with torch.device("cpu"):
                model = FilesLoader(config.load_config).create_model(config, config.model_config)
            before = _other_state(model)
            FilesLoader(config.load_config).load_weights(model, config.model_config)
        except (ValueError, RuntimeError, AssertionError, KeyError, AttributeError, VLLMError) as error:
            raise _cannot_shard(f"vLLM could not load one rank alone: {error}") from None
        trace = trace_loader(config) if with_pieces else None
    after = _other_state(model)
    if changed := [name for name in before | after if before.get(name) != after.get(name)]:
        raise _cannot_shard(f"loading it changes {changed[0]}, which chunks do not hold")
    state = loaded_state(model)
    if any(tensor.is_meta for tensor in model.state_dict().values()):
        raise _cannot_shard("vLLM makes some of its weights only as it loads them")
    pieces = pieces_of(trace, state) if trace else {}
    has_experts = any(isinstance(module, MoERunner) for module in model.modules())
    return RankWeights(state, pieces, not (has_experts and config.quant_config))


def _cannot_shard(reason: str) -> CheckpointError:
    return CheckpointError(
        f"This model cannot be sharded: {reason}. Serve it unsharded; it streams from S3 too."
    )


def _other_state(model: nn.Module) -> dict[str, object]:
    """Everything but the values of parameters and persistent buffers, in a form that can be compared."""
    state: dict[str, object] = {
        f"the shape of {tensor.name}": tensor for tensor in stored_tensors(loaded_state(model))
    }
    for prefix, module in model.named_modules():
        unsaved = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
        for name, value in (vars(module) | unsaved).items():
            if isinstance(value, Tensor):
                state[f"{prefix}.{name}"] = (id(value), value._version)
            elif isinstance(value, (bool, int, float, str)):
                state[f"{prefix}.{name}"] = repr(value)
    return state


@contextmanager
def as_rank(parallel: ParallelConfig, pp: int, tp: int) -> Iterator[None]:
    """Inside the block, vLLM builds and loads a model as that rank would."""
    tensor, pipeline = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    groups = dict.fromkeys(_LONE_GROUPS, _group(0, 1)) | dict.fromkeys(
        ("_TP", "_ETP", "_EP"), _group(tp, tensor)
    )
    groups |= {"_PP": _group(pp, pipeline), "_WORLD": _group(pp * tensor + tp, tensor * pipeline)}
    for patch in patch_table.PROCESS_GROUPS:
        patch.apply(groups[patch.name])
    try:
        yield
    finally:
        for patch in patch_table.PROCESS_GROUPS:
            patch.apply(None)


def _group(rank: int, size: int) -> SimpleNamespace:
    """A process group that knows its rank and cannot communicate, so a model that tries to is refused."""
    return SimpleNamespace(
        rank=rank,
        rank_in_group=rank,
        local_rank=0,
        world_size=size,
        ranks=list(range(size)),
        is_first_rank=rank == 0,
        is_last_rank=rank == size - 1,
        cpu_group=None,
        device_group=SimpleNamespace(size=lambda: size, rank=lambda: rank),
        device_communicator=None,
    )
