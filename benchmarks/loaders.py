"""Ways to fill one built model with weights. Each runs in a new process, and returns its seconds."""

import mmap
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
from lorahost.checkpoint.safetensors_io import read_header
from lorahost.checkpoint.stream_plan import WeightsFile
from lorahost.engine.sharding.single_rank import as_rank
from lorahost.engine.vllm_config import create_config
from lorahost.engine.worker.weight_loaders import FilesLoader, ShardsLoader
from lorahost.engine.worker_env import WORKER_ENV_VARIABLE, WeightsLocation, WorkerEnv
from lorahost.storage import open_storage
from lorahost.storage.s3 import client

WEIGHTS = "model.safetensors"


def _timed(source: Path, load: Callable[[Any, Any], object]) -> float:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    config = create_config({"model": str(source), "enforce_eager": True, "use_tqdm_on_load": False})
    dtype = config.model_config.dtype
    with (
        as_rank(config.parallel_config, 0, 0),
        set_current_vllm_config(config),
        set_default_torch_dtype(dtype),
    ):
        with torch.device(current_platform.device_type):
            model = DefaultModelLoader(config.load_config).create_model(config, config.model_config)
        started = time.perf_counter()
        load(model, config)
        return time.perf_counter() - started


def ours(source: Path, location: str, *, sharded: bool = True, endpoint: str | None = None) -> float:
    """Without the head start that a server gets from fetching while it imports."""
    if endpoint:
        os.environ["AWS_ENDPOINT_URL"] = endpoint
    client()
    loader = ShardsLoader if sharded else FilesLoader
    with tempfile.TemporaryDirectory() as work:
        env = WorkerEnv(work=Path(work), server=os.getpid())
        files = [WeightsFile(WEIGHTS, None, read_header(open_storage(str(source)), WEIGHTS).tensors)]
        env.weights_file.write_text(WeightsLocation(location=location, files=files).model_dump_json())
        os.environ[WORKER_ENV_VARIABLE] = env.model_dump_json()
        return _timed(source, lambda model, c: loader(c.load_config).load_weights(model, c.model_config))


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

    started = time.perf_counter()
    with ThreadPoolExecutor(connections) as pool:
        list(pool.map(fetch, [jobs[start::connections] for start in range(connections)]))
    return time.perf_counter() - started
