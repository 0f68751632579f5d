"""vLLM model loaders: one rank's chunks, or unsharded files from disk or straight from S3."""

import logging
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn
from vllm.config import LoadConfig, ModelConfig
from vllm.distributed import get_pp_group, get_tp_group, is_global_first_rank
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader import BaseModelLoader, DefaultModelLoader
from vllm.platforms import current_platform

from lorahost.checkpoint.chunks import CONNECTIONS, read_chunks
from lorahost.checkpoint.destinations import Cuda, InPlace, ThroughPinnedPool
from lorahost.checkpoint.huge_pages import prefer_huge_pages_for_model
from lorahost.checkpoint.manifest import (
    MANIFEST,
    MAX_MANIFEST_BYTES,
    Manifest,
    RankManifest,
    StoredTensor,
    parse_manifest,
)
from lorahost.checkpoint.prefetch import PrefetchedChunks, open_shared_memory
from lorahost.checkpoint.stream_plan import StreamPlan
from lorahost.checkpoint.streaming import SharedRing, TensorStream
from lorahost.engine import patch_table
from lorahost.engine.worker.pooling import backbone_weights, use_as_backbone
from lorahost.engine.worker_env import WeightsLocation, current_worker_env
from lorahost.errors import CheckpointError
from lorahost.storage import open_storage
from lorahost.text import Json

log = logging.getLogger(__name__)

_DEFAULT_LOADERS_KEYS = {"enable_multithread_load", "num_threads", "enable_weights_track"}


def loaded_state(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and persistent buffers, once for each piece of memory."""
    state, seen = {}, set()
    for name, tensor in model.state_dict().items():
        if tensor.numel() and tensor.data_ptr() not in seen:
            seen.add(tensor.data_ptr())
            state[name] = tensor
    return state


def stored_tensors(state: dict[str, Tensor]) -> tuple[StoredTensor, ...]:
    return tuple(
        StoredTensor(name=name, dtype=str(tensor.dtype).removeprefix("torch."), shape=tuple(tensor.shape))
        for name, tensor in state.items()
    )


class ShardsLoader(BaseModelLoader):
    """A loader that reads this rank's chunks straight into its parameters."""

    def download_model(self, model_config: ModelConfig) -> None:
        """Nothing is downloaded: chunks go straight to parameter memory."""

    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        if _is_separate_draft(model_config):
            _load_draft(self.load_config, model, model_config)
            return
        if model_config.runner_type == "pooling":
            use_as_backbone(model)
        with _timed_loading() as weights:
            storage = open_storage(weights.location)
            manifest = parse_manifest(storage.read(MANIFEST, MAX_MANIFEST_BYTES) or b"")
            rank = manifest.rank(get_pp_group().rank_in_group, get_tp_group().rank_in_group)
            state = loaded_state(model)
            _check_chunks_match_model(manifest, rank, state, model_config)
            prefetched = (
                PrefetchedChunks.take_over(weights.prefetched, manifest) if weights.prefetched else None
            )
            # Where a kernel wants another layout, or the model is partly offloaded, a copy is filled.
            device = next(iter(state.values())).device
            targets = {name: tensor.to(device).contiguous() for name, tensor in state.items()}
            destination = (
                InPlace(targets)
                if device.type == "cpu"
                else ThroughPinnedPool(targets, Cuda(device), CONNECTIONS, manifest.chunk_size)
            )
            read_chunks(storage, manifest, manifest.chunks(rank), destination, prefetched)
            destination.finish()
            for name, tensor in state.items():
                if targets[name] is not tensor:
                    tensor.copy_(targets[name])
            if prefetched:
                prefetched.close()


class FilesLoader(DefaultModelLoader):
    """vLLM's usual loader, which also streams from S3 and notices a weight that is missing."""

    def __init__(self, load_config: LoadConfig) -> None:
        given = cast(Json, load_config.model_loader_extra_config)
        # The others tune a streamer that this loader stands in for.
        extra = {"enable_weights_track": True} | {
            key: given[key] for key in given.keys() & _DEFAULT_LOADERS_KEYS
        }
        super().__init__(replace(load_config, load_format="hf", model_loader_extra_config=extra))
        self._stream: TensorStream | None = None

    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        if _is_separate_draft(model_config):
            _load_draft(self.load_config, model, model_config)
            return
        if model_config.runner_type == "pooling":
            use_as_backbone(model)
        with _timed_loading() as weights, _streaming(weights) if weights.files else nullcontext() as stream:
            self._stream = stream
            prefer_huge_pages_for_model(model.parameters())
            with _detect_missing_weights(model):
                super().load_weights(model, model_config)

    @patch_table.ALL_WEIGHTS.overrides
    def get_all_weights(
        self, model_config: ModelConfig, model: nn.Module
    ) -> Generator[tuple[str, Tensor], None, None]:
        weights = iter(self._stream or super().get_all_weights(model_config, model))
        if model_config.runner_type == "pooling":
            weights = backbone_weights(weights, model_config.hf_config.model_type)
        yield from weights


def _is_separate_draft(config: ModelConfig) -> bool:
    """Whether this is a draft model with a checkpoint of its own. vLLM gives it the base's loader too."""
    env = current_worker_env()
    return config.runner_type == "draft" and not (env and Path(config.model).is_relative_to(env.work))


def _load_draft(load_config: LoadConfig, model: nn.Module, config: ModelConfig) -> None:
    plain = replace(load_config, load_format="auto", model_loader_extra_config={})
    DefaultModelLoader(plain).load_weights(model, config)


@contextmanager
def _streaming(weights: WeightsLocation) -> Iterator[TensorStream]:
    """Through the ring that this machine's ranks share. A second load in one process gets its own."""
    env, shared = current_worker_env(), None
    rank = env.claim_rank(weights.ranks) if env and weights.ring else None
    if weights.ring and rank is not None and (descriptor := open_shared_memory(weights.ring)) is not None:
        shared = SharedRing(descriptor, rank, weights.ranks)
    storage = open_storage(weights.location)
    # The first answer shows how the bucket is reached, and the fetching threads are quicker for knowing it.
    storage.read_into(weights.files[0].name, memoryview(bytearray(1)))
    plan, threads = StreamPlan(weights.files, weights.ring_blocks), torch.get_num_threads()
    # Between two copies torch's threads spin, on the cores that fetching needs.
    torch.set_num_threads(max(1, threads // 4))
    try:
        with closing(TensorStream(storage, plan, shared)) as stream:
            yield stream
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _timed_loading() -> Iterator[WeightsLocation]:
    """Gives the weights' location, and writes down how long the block took to load them."""
    env = current_worker_env()
    assert env, "the plugin registers these loaders only in a process that lorahost started"
    if is_global_first_rank():
        log.info("Start-up: loading the weights.")
    started = time.monotonic()
    yield WeightsLocation.model_validate_json(env.weights_file.read_bytes())
    env.timing_file.write_text(str(time.monotonic() - started))


@contextmanager
def _detect_missing_weights(model: nn.Module) -> Iterator[None]:
    """Fails if the block leaves a projection unloaded, which vLLM's own check does not notice.

    The first value of each is set to NaN beforehand, and loading overwrites it.
    """
    marks: list[tuple[str, Tensor]] = []
    for name, module in model.named_modules():
        for leaf, parameter in module.named_parameters(recurse=False):
            data, axis = parameter.data, getattr(parameter, "output_dim", None)
            if data.is_meta or not data.is_floating_point() or not data.numel():
                continue
            sizes = cast(list[int], module.output_partition_sizes) if isinstance(module, LinearBase) else []
            if axis is not None and sizes and data.shape[axis] == sum(sizes):
                starts = [part[(0,) * data.ndim] for part in data.split(sizes, axis) if part.numel()]
            elif leaf in ("w13_weight", "w2_weight") and data.ndim == 3:
                starts = [data[:, 0, 0], data[:, data.shape[1] // 2, 0]]
            else:
                continue
            marks += [(f"{name}.{leaf}", start.fill_(torch.nan)) for start in starts]
    yield
    if missing := [name for name, mark in marks if mark.float().isnan().any()]:
        raise CheckpointError(
            f"The checkpoint lacks all or part of {missing[0]}, or it holds NaN. Copy the model again."
        )


def _check_chunks_match_model(
    manifest: Manifest, rank: RankManifest, state: dict[str, Tensor], config: ModelConfig
) -> None:
    remedy = f"Run {manifest.remedy} on this kind of device, with this version and config.json."
    if config.is_multimodal_model:
        remedy += " Chunks made with --images need option.images=true, and others need it off."
    remedy += " Chunks are also made for one option.task, which `lorahost shard` takes as --task."
    if not manifest.portable and manifest.made_on != current_platform.device_type:
        raise CheckpointError(f"These chunks are laid out for a {manifest.made_on} device. {remedy}")
    stored = {tensor.name: tensor for tensor in rank.tensors}
    for wanted in stored_tensors(state):
        found = stored.pop(wanted.name, None)
        if found is None:
            raise CheckpointError(f"The model has {wanted.name}, which {MANIFEST} does not list. {remedy}")
        if found != wanted:
            raise CheckpointError(
                f"{wanted.name} is {wanted.dtype} {list(wanted.shape)} in the model, and "
                f"{found.dtype} {list(found.shape)} in {MANIFEST}. {remedy}"
            )
    if stored:
        raise CheckpointError(
            f"{MANIFEST} lists {next(iter(stored))}, which the model does not have. {remedy}"
        )
