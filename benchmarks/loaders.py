"""Ways to fill one built model with weights. Each runs in a new process, and returns its seconds."""

import mmap
import multiprocessing
import os
import socket
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import boto3
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import DefaultModelLoader, RunaiModelStreamerLoader
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

from benchmarks.s3_server import BUCKET
from lorahost.checkpoint.model_files import open_model
from lorahost.engine.sharding.single_rank import as_rank
from lorahost.engine.vllm_config import create_config
from lorahost.engine.worker.weight_loaders import FilesLoader, ShardsLoader
from lorahost.engine.worker_env import WORKER_ENV_VARIABLE, WorkerEnv
from lorahost.settings import Settings
from lorahost.startup.weights_location import publish_weights
from lorahost.storage.s3 import client

WEIGHTS = "model.safetensors"


def _timed(source: Path, load: Callable[[Any, Any], object], degree: int = 1) -> float:
    """Each rank has its share of the cores, as in a server. They start together, and the slowest counts."""
    context, cores = multiprocessing.get_context("fork"), sorted(os.sched_getaffinity(0))
    built, seconds = context.Barrier(degree, timeout=120), context.Array("d", degree)

    def run(rank: int) -> None:
        os.sched_setaffinity(0, own := cores[rank::degree] or cores)
        torch.set_num_threads(len(own))
        values = {"model": str(source), "enforce_eager": True, "use_tqdm_on_load": False}
        config = create_config(
            values | {"tensor_parallel_size": degree, "distributed_executor_backend": "mp"}
        )
        with (
            as_rank(config.parallel_config, 0, rank),
            set_current_vllm_config(config),
            set_default_torch_dtype(config.model_config.dtype),
        ):
            with torch.device(current_platform.device_type):
                model = DefaultModelLoader(config.load_config).create_model(config, config.model_config)
            client()
            _back_free_memory((source / WEIGHTS).stat().st_size // degree)
            built.wait()
            started = time.perf_counter()
            load(model, config)
            seconds[rank] = time.perf_counter() - started

    ranks = [context.Process(target=run, args=(rank,)) for rank in range(degree)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    if any(process.exitcode for process in ranks):
        raise RuntimeError("A rank could not load its weights")
    return max(seconds)


def _back_free_memory(size: int) -> None:
    """A virtual machine's host takes free memory back, and refilling it would be timed at random."""
    with mmap.mmap(-1, size * 9 // 8, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(len(range(0, len(memory), mmap.PAGESIZE)))


def ours(source: Path, location: str, degree: int = 1, endpoint: str | None = None) -> float:
    """Chunks or unsharded files, without the head start that a server gets from fetching while it imports."""
    if endpoint:
        os.environ["AWS_ENDPOINT_URL"] = endpoint
    model = open_model(Settings(folder=source, model_id=location))
    loader = ShardsLoader if model.manifest else FilesLoader
    with tempfile.TemporaryDirectory() as work:
        env = WorkerEnv(work=Path(work), server=os.getpid())
        os.environ[WORKER_ENV_VARIABLE] = env.model_dump_json()
        with publish_weights(model, source, env, None, degree):
            return _timed(source, lambda m, c: loader(c.load_config).load_weights(m, c.model_config), degree)


def default(source: Path) -> float:
    return _timed(
        source, lambda model, c: DefaultModelLoader(c.load_config).load_weights(model, c.model_config)
    )


def download_then_load(source: Path) -> float:
    s3 = boto3.client("s3")
    with tempfile.TemporaryDirectory() as folder:

        def load(model: Any, config: Any) -> None:
            s3.download_file(BUCKET, f"plain/{WEIGHTS}", f"{folder}/{WEIGHTS}")
            config.model_config.model = folder
            DefaultModelLoader(config.load_config).load_weights(model, config.model_config)

        return _timed(source, load)


def runai(source: Path, concurrency: int) -> float:
    os.environ["RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING"] = "0"

    def load(model: Any, config: Any) -> None:
        config.model_config.model_weights = f"s3://{BUCKET}/plain"
        loading = replace(config.load_config, model_loader_extra_config={"concurrency": concurrency})
        RunaiModelStreamerLoader(loading).load_weights(model, config.model_config)

    return _timed(source, load)


def bare_sockets(shards: Path, connections: int) -> float:
    """The same chunks into fresh huge pages: no checksum, no retry, and signed beforehand."""
    s3, jobs = boto3.client("s3"), []
    for chunk in shards.rglob("*.chunk"):
        place = {"Bucket": BUCKET, "Key": f"sharded/{chunk.relative_to(shards)}"}
        memory = mmap.mmap(-1, chunk.stat().st_size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        memory.madvise(mmap.MADV_HUGEPAGE)
        jobs.append((urlsplit(s3.generate_presigned_url("get_object", place)), memory))

    def fetch(own: list[Any]) -> None:
        with socket.create_connection(("127.0.0.1", own[0][0].port)) as link, link.makefile("rb") as replies:
            for url, memory in own:
                link.sendall(f"GET {url.path}?{url.query} HTTP/1.1\r\nHost: {url.netloc}\r\n\r\n".encode())
                status, *_ = iter(replies.readline, b"\r\n")
                if b" 200 " not in status or replies.readinto(memory) != len(memory):
                    raise RuntimeError(f"S3 answered {status!r}")

    _back_free_memory(sum(len(memory) for _, memory in jobs))
    started = time.perf_counter()
    with ThreadPoolExecutor(connections) as pool:
        list(pool.map(fetch, [jobs[start::connections] for start in range(connections)]))
    return time.perf_counter() - started
