"""lorahost and stock `vllm serve`, started with the same engine options and threads."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Self

import psutil
import requests

from benchmarks.report import progress
from lorahost.api.connections import ConnectionLimits
from lorahost.engine.process_setup import on_cpu
from tests.support.server import free_port

BASE = "base"
_COMMON = {"served_model_name": BASE, "max_model_len": 2048, "max_num_seqs": 32}
_ON_CPU = {"kv_cache_memory_bytes": 2**30}
# Several servers share the card, and take turns.
_ON_GPU = {"kv_cache_memory_bytes": 2**30, "gpu_memory_utilization": 0.1}


def empty_caches(folder: Path) -> dict[str, str]:
    """Variables that move everything which a server compiles into this folder."""
    folder.mkdir(exist_ok=True)
    # torch keeps precompiled headers in the temporary folder, whatever it is told.
    names = ("TMPDIR", "XDG_CACHE_HOME", "TRITON_HOME", "FLASHINFER_WORKSPACE_BASE", "CUDA_CACHE_PATH")
    return dict.fromkeys(names, str(folder)) | {"VLLM_RPC_BASE_PATH": tempfile.gettempdir()}


class Server(ABC):
    """Keyword arguments are vLLM's engine options. `threads` defaults to every core.

    `launcher` is a module that runs the server's own.
    """

    def __init__(
        self,
        model: Path,
        adapters: Mapping[str, Path] | None = None,
        *,
        threads: int | None = None,
        variables: Mapping[str, str] | None = None,
        launcher: Sequence[str] = (),
        **options: object,
    ) -> None:
        self._launcher = launcher
        self.model, self.adapters = model, dict(adapters or {})
        self.options = _COMMON | (_ON_CPU if on_cpu() else _ON_GPU) | options
        self.cores = sorted(os.sched_getaffinity(0))[:threads]
        self._variables = dict(variables or {})
        self.http, self.port = requests.Session(), free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self) -> Self:
        self.start()
        try:
            self.wait_until_ready()
        except RuntimeError:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(self.process.pid, number)
                self.process.wait(15)
        shutil.rmtree(self.scratch, ignore_errors=True)

    def start(self) -> None:
        progress(f"starting {type(self).__name__}")
        self.scratch = Path(tempfile.mkdtemp(prefix="lorahost-benchmark-"))
        words, variables = self.command()
        binding = {"VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, self.cores))} if on_cpu() else {}
        self.started = time.perf_counter()
        with (self.scratch / "log").open("wb") as log:
            self.process = subprocess.Popen(
                [*self.program(), *words, "--host", "127.0.0.1", "--port", str(self.port)],
                env=os.environ | binding | variables | self._variables,
                stdout=log,
                stderr=log,
                cwd=self.scratch,
                start_new_session=True,
            )

    def wait_until_ready(self) -> None:
        while not self.is_ready():
            time.sleep(0.05)

    def is_ready(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(f"{type(self).__name__} ended:\n{self.log()[-4000:]}")
        with suppress(requests.ConnectionError):
            return self.http.get(f"{self.url}/health").ok
        return False

    def log(self) -> str:
        return (self.scratch / "log").read_text(errors="replace")

    def post(self, path: str, body: object = None) -> requests.Response:
        reply = self.http.post(self.url + path, json=body)
        if not reply.ok:
            raise RuntimeError(f"{type(self).__name__}: {path} gave {reply.status_code}: {reply.text}")
        return reply

    def first_token(self, adapter: str) -> None:
        self.post("/v1/completions", {"model": adapter, "prompt": [1, 2, 3], "max_tokens": 1})

    def seconds_to_first_token(self, adapter: str) -> float:
        """From the start of its process, so call it as soon as it is ready."""
        self.first_token(adapter)
        return time.perf_counter() - self.started

    def wait_for_log(self, words: str) -> None:
        deadline = time.monotonic() + 120
        while words not in self.log():
            if time.monotonic() > deadline:
                raise RuntimeError(f"{type(self).__name__} never logged {words!r}:\n{self.log()[-4000:]}")
            time.sleep(0.1)

    def processes(self) -> list[psutil.Process]:
        top = psutil.Process(self.process.pid)
        return [top, *top.children(recursive=True)]

    def memory(self) -> int:
        """Bytes of all its processes that no file backs, with shared pages counted once."""
        total = 0
        for process in self.processes():
            with suppress(OSError):
                lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
                total += sum(int(line.split()[1]) for line in lines if line.startswith("Pss_Anon:"))
        return total * 1024

    def program(self) -> list[str]:
        return [sys.executable, "-m", *self._launcher]

    @abstractmethod
    def command(self) -> tuple[list[str], dict[str, str]]:
        """The words after the program, and variables."""


class Lorahost(Server):
    def command(self) -> tuple[list[str], dict[str, str]]:
        adapters = ",".join(f"{name}={path}" for name, path in self.adapters.items())
        options = self.options | {"lora_adapters": adapters, "cache_dir": self.scratch / "cache"}
        variables = {f"OPTION_{name.upper()}": str(value) for name, value in options.items()}
        return ["lorahost", "serve", str(self.model)], variables

    def register(self, name: str, src: Path | str) -> None:
        self.post("/adapters", {"name": name, "src": str(src)})

    def unregister(self, name: str) -> None:
        self.http.delete(f"{self.url}/adapters/{name}").raise_for_status()


class Stock(Server):
    """On a CPU it runs eagerly unless told `enforce_eager=False`, as lorahost does."""

    def command(self) -> tuple[list[str], dict[str, str]]:
        options = {"enforce_eager": on_cpu(), "enable_lora": bool(self.adapters)} | self.options
        flags = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, value in options.items()
            if value is not False
        ]
        if self.adapters:
            flags += ["--lora-modules", *(f"{name}={path}" for name, path in self.adapters.items())]
        variables = {"VLLM_PLUGINS": "", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
        variables |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
        # After its usual 5 s, it may close a connection that a caller is reusing.
        variables["VLLM_HTTP_TIMEOUT_KEEP_ALIVE"] = str(ConnectionLimits.keep_alive_seconds)
        if on_cpu():
            # The CPU build's command looks for a distribution by the makers' name.
            version = metadata.version("vllm-cpu")
            described = self.scratch / f"vllm-{version}+cpu.dist-info/METADATA"
            described.parent.mkdir()
            described.write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}+cpu\n")
            variables["PYTHONPATH"] = os.pathsep.join([str(self.scratch), os.environ["PYTHONPATH"]])
        if on_cpu() and options["enforce_eager"]:
            # Spares its first request the compiling of helpers.
            variables["TORCHDYNAMO_DISABLE"] = "1"
        return ["vllm.entrypoints.cli.main", "serve", str(self.model), *flags], variables

    def register(self, name: str, src: Path | str) -> None:
        self.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(src)})

    def unregister(self, name: str) -> None:
        self.post("/v1/unload_lora_adapter", {"lora_name": name})
