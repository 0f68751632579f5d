"""`lorahost shard`: one rank after another, with the manifest last."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.progress import Progress, TaskID

from lorahost import __version__
from lorahost.checkpoint.chunks import write_chunks
from lorahost.checkpoint.layout import Layout, read_layout
from lorahost.checkpoint.manifest import (
    CHUNK_BYTES,
    Manifest,
    RankManifest,
    StoredTensor,
    chunk_name,
    cut_into_chunks,
)
from lorahost.checkpoint.model_config import normalize_config, resolve_from_tensors
from lorahost.checkpoint.model_files import HEAD_FILE, ModelFiles
from lorahost.checkpoint.pooling.base_pooler import read_base_pooler
from lorahost.checkpoint.pooling.head_tensors import read_head_tensors
from lorahost.checkpoint.safetensors_io import bytes_of
from lorahost.checkpoint.verify import check_folder
from lorahost.commands.shard_writer import ShardWriter
from lorahost.engine.process_setup import on_cpu, set_up_process
from lorahost.engine.worker_env import WeightsLocation, WorkerEnv
from lorahost.errors import CheckpointError, SettingsError
from lorahost.processes.imports import gc_paused
from lorahost.settings import Settings
from lorahost.startup.working_folder import working_folder
from lorahost.storage import Storage

if TYPE_CHECKING:
    from lorahost.engine.sharding.single_rank import RankWeights


def shard(settings: Settings, dest: str, *, overwrite: bool, progress: Progress) -> Manifest:
    tensor, pipeline = settings.tensor_parallel_degree, settings.pipeline_parallel_degree or 1
    assert isinstance(tensor, int), "the command requires a number"
    with working_folder(settings.cache_dir) as work:
        env = set_up_process(settings, work)
        model = check_folder(settings)
        _check_source(settings, model)
        writer = ShardWriter(dest, model, overwrite=overwrite)
        preparing = progress.add_task("Reading the model", total=None)
        with gc_paused():
            from lorahost.engine.sharding.single_rank import load_rank
            from lorahost.engine.vllm_config import create_config, model_values

        staged, layout, described, weights_hash = _stage(settings, model, env)
        config = create_config(model_values(settings, model, staged, tensor, pipeline) | _ONE_PROCESS)
        dtype = str(config.model_config.dtype).removeprefix("torch.")
        progress.remove_task(preparing)

        ranks: list[RankManifest] = []
        portable = True
        for pp, tp in (divmod(index, tensor) for index in range(tensor * pipeline)):
            task = progress.add_task(f"Rank {len(ranks) + 1} of {tensor * pipeline}", total=None)
            weights = load_rank(config, pp, tp, with_pieces=layout is not None)
            # Only now, so that a model that cannot be sharded leaves DEST as it was.
            if not ranks:
                writer.begin()
            ranks.append(_write_rank(writer.storage, weights, pp, tp, progress, task))
            portable &= weights.portable
            del weights
        manifest = Manifest.model_validate(
            {
                "written_by": f"lorahost {__version__}",
                "tensor_parallel": tensor,
                "pipeline_parallel": pipeline,
                "dtype": dtype,
                "quantization_config": described.get("quantization_config"),
                "made_on": "cpu" if on_cpu() else "cuda",
                "portable": portable,
                "chunk_size": CHUNK_BYTES,
                "ranks": ranks,
                "weights_hash": weights_hash,
                "hub_id": None if isinstance(model.source, Storage) else settings.model_source,
            }
        )
        described = {key: value for key, value in described.items() if key != "torch_dtype"} | {
            "dtype": dtype
        }
        writer.finish(settings, staged, described, manifest)
    return manifest


# No worker starts, so the machine needs no more devices than one.
_ONE_PROCESS = {"enforce_eager": True, "distributed_executor_backend": "mp"}


def _check_source(settings: Settings, model: ModelFiles) -> None:
    if model.manifest or model.made_by_aws:
        raise CheckpointError(f"{model.source.label} is sharded already. Shard the original model.")
    if settings.quantize and not model.config.get("quantization_config"):
        raise SettingsError(
            f"option.quantize={settings.quantize} cannot be applied while sharding. Quantise the model first."
        )


def _stage(
    settings: Settings, model: ModelFiles, env: WorkerEnv
) -> tuple[Path, Layout | None, dict[str, Any], str | None]:
    """Stages the folder as a server will see it: no weight files, and their facts written in the config."""
    from safetensors.torch import save_file

    from lorahost.checkpoint.base_weights import BaseWeights
    from lorahost.checkpoint.weights_hash import hash_weights

    files, staged = env.work / "source", env.work / "model"
    model.stage(files)
    described, layout, weights_hash = normalize_config(model.config), None, None
    try:
        layout = read_layout(files, trust_remote_code=settings.trust_remote_code, pools=model.task.pools)
    except CheckpointError:
        # Only adapters need it, and vLLM knows models that transformers does not.
        headers = model.headers.values()
        resolve_from_tensors(
            described, {name: span for header in headers for name, span in header.tensors.items()}
        )
    if layout:
        weights = BaseWeights(model, files, layout)
        layout = weights.resolved_layout()
        weights_hash = hash_weights(BaseWeights(model, files, layout), layout)
        resolve_from_tensors(described, {name: span for name, (_, span) in weights.spans.items()})
        for section in filter(None, (described, described.get("text_config"))) if layout.head else ():
            section["tie_word_embeddings"] = layout.tied
    replace(model, weight_files=[] if model.safetensors else model.weight_files).stage(staged, stream=False)
    (staged / "config.json").write_text(json.dumps(described))
    if model.task.pools:
        # What no server could serve is refused before anything is written.
        read_base_pooler(model, files)
        save_file(read_head_tensors(model, files), staged / HEAD_FILE)
    location = model.streamed_from.location if model.streamed_from else str(files)
    source = WeightsLocation(location=location, files=model.files_to_stream(files))
    env.weights_file.write_text(source.model_dump_json())
    return staged, layout, described, weights_hash


def _write_rank(
    storage: Storage, weights: "RankWeights", pp: int, tp: int, progress: Progress, task: TaskID
) -> RankManifest:
    from lorahost.engine.worker.weight_loaders import stored_tensors

    tensors: tuple[StoredTensor, ...] = stored_tensors(weights.state)
    memory = {name: bytes_of(tensor.contiguous()) for name, tensor in weights.state.items()}

    def chunks() -> Iterator[tuple[str, bytes]]:
        for index, segments in enumerate(cut_into_chunks(tensors, CHUNK_BYTES)):
            yield (
                chunk_name(pp, tp, index),
                b"".join(memory[name][at : at + size] for name, at, size in segments),
            )

    progress.update(task, total=sum(tensor.size for tensor in tensors))
    checksums = write_chunks(storage, chunks(), lambda size: progress.advance(task, size))
    return RankManifest(pp=pp, tp=tp, tensors=tensors, checksums=checksums, pieces=weights.pieces)
