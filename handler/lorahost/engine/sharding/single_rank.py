"""Builds and loads one rank of a model with no peers, as vLLM holds it before kernels repack it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.exceptions import VLLMError
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.utils.torch_utils import set_default_torch_dtype

from lorahost.checkpoint.layout import Layout
from lorahost.checkpoint.manifest import Piece
from lorahost.engine.sharding.source_map import SourceMap
from lorahost.engine.worker.weight_loaders import FilesLoader, describe, loaded_state
from lorahost.errors import CheckpointError

_LONE_GROUPS = ("_DCP", "_DP", "_PCP")


@dataclass(frozen=True)
class RankWeights:
    state: dict[str, Tensor]
    pieces: dict[str, tuple[Piece, ...]]
    # Quantised experts are laid out for the kernels of the device that built them.
    portable: bool


class _WatchedLoader(FilesLoader):
    def __init__(self, load_config: Any, pieces: SourceMap) -> None:
        super().__init__(load_config)
        self._pieces = pieces

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in super().get_all_weights(model_config, model):
            self._pieces.sample(name, tensor)
            yield name, tensor


def load_rank(config: Any, layout: Layout | None, pp: int, tp: int) -> RankWeights:
    with ExitStack() as stack:
        stack.enter_context(as_rank(config.parallel_config, pp, tp))
        stack.enter_context(set_current_vllm_config(config))
        stack.enter_context(set_default_torch_dtype(config.model_config.dtype))
        # Layers enter themselves here, and refuse a name that is taken.
        stack.callback(config.compilation_config.static_forward_context.clear)
        try:
            with torch.device("cpu"):
                model = FilesLoader(config.load_config).create_model(config, config.model_config)
            pieces, before = SourceMap(model, layout), _other_state(model)
            _WatchedLoader(config.load_config, pieces).load_weights(model, config.model_config)
        except (ValueError, RuntimeError, AssertionError, KeyError, AttributeError, VLLMError) as error:
            raise _cannot_shard(f"vLLM could not load one rank alone: {error}") from None
    after = _other_state(model)
    if changed := [name for name in before | after if before.get(name) != after.get(name)]:
        raise _cannot_shard(f"loading it changes {changed[0]}, which chunks do not hold")
    state = loaded_state(model)
    if any(tensor.is_meta for tensor in model.state_dict().values()):
        raise _cannot_shard("vLLM makes some of its weights only as it loads them")
    has_experts = any(isinstance(module, MoERunner) for module in model.modules())
    return RankWeights(state, pieces.confirmed(state), not (has_experts and config.quant_config))


def _cannot_shard(reason: str) -> CheckpointError:
    return CheckpointError(
        f"This model cannot be sharded: {reason}. Serve it unsharded; it streams from S3 too."
    )


def _other_state(model: Any) -> dict[str, object]:
    """Everything but the values of parameters and persistent buffers, in a form that can be compared."""
    state: dict[str, object] = {
        f"the shape of {tensor.name}": tensor for tensor in describe(loaded_state(model))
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
def as_rank(parallel: Any, pp: int, tp: int) -> Iterator[None]:
    tensor, pipeline = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    groups = dict.fromkeys(_LONE_GROUPS, _group(0, 1)) | dict.fromkeys(
        ("_TP", "_ETP", "_EP"), _group(tp, tensor)
    )
    groups |= {"_PP": _group(pp, pipeline), "_WORLD": _group(pp * tensor + tp, tensor * pipeline)}
    vars(parallel_state).update(groups)
    try:
        yield
    finally:
        vars(parallel_state).update(dict.fromkeys(groups))


def _group(rank: int, size: int) -> SimpleNamespace:
    """Knows its place and cannot communicate, so a model that tries to is refused."""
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
