"""llama.cpp's server, built for this CPU, on the same weights and adapters as the other servers."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import zlib
from collections.abc import Mapping
from pathlib import Path

import aiohttp

from benchmarks.material import made
from benchmarks.servers import Server
from benchmarks.traffic import AT_ONCE, prompt

# This source package holds all of llama.cpp. Ready-made builds are for the oldest CPUs, and much slower.
RELEASE = "llama-cpp-python==0.3.38"
_BUILD_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DBUILD_SHARED_LIBS=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
)
_CONTEXT = 256


def _run(*command: object) -> None:
    done = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if done.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{done.stdout[-4000:]}")


def _build(to: Path) -> None:
    if not (shutil.which("cmake") and shutil.which("c++")):
        raise SystemExit("This benchmark builds llama.cpp, and needs cmake and a C++ compiler.")
    with tempfile.TemporaryDirectory() as folder:
        source_only = ("--no-deps", "--no-binary=llama-cpp-python")
        _run(sys.executable, "-m", "pip", "download", *source_only, RELEASE, f"--dest={folder}")
        with tarfile.open(next(Path(folder).glob("*.tar.gz"))) as archive:
            archive.extractall(folder)
        shutil.move(next(Path(folder).glob("*/vendor/llama.cpp")), to)
    _run("cmake", "-S", to, "-B", to / "build", *_BUILD_OPTIONS)
    _run("cmake", "--build", to / "build", "--target=llama-server", f"--parallel={os.cpu_count()}")


def _source() -> Path:
    # A build is for one kind of processor.
    flags = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("flags"))
    return made(f"llama.cpp-{zlib.crc32(flags.encode()):x}", _build)


def _gguf(folder: Path, weight_type: str, base: Path | None = None) -> Path:
    """A model, or with its base an adapter, as llama.cpp's own scripts convert it."""

    def convert(to: Path) -> None:
        script = ["convert_lora_to_gguf.py", f"--base={base}"] if base else ["convert_hf_to_gguf.py"]
        options = (f"--outtype={weight_type}", f"--outfile={to}")
        _run(sys.executable, _source() / script[0], *script[1:], *options, folder)

    return made(f"gguf/{f'{base.name}-' if base else ''}{folder.name}-{weight_type}.gguf", convert)


class LlamaServer(Server):
    """`weight_type` is f16 or bf16. Flags are those of `llama-server`."""

    def __init__(self, model: Path, adapters: Mapping[str, Path], weight_type: str, *flags: str) -> None:
        super().__init__(model, adapters)
        self._weight_type, self._flags = weight_type, flags

    def program(self) -> list[str]:
        return [str(_source() / "build/bin/llama-server")]

    def command(self) -> tuple[list[str], dict[str, str]]:
        files = [str(_gguf(path, self._weight_type, self.model)) for path in self.adapters.values()]
        words = ["--model", _gguf(self.model, self._weight_type), "--lora", ",".join(files)]
        words += ["--threads", len(self.cores), "--parallel", AT_ONCE, "--ctx-size", AT_ONCE * _CONTEXT]
        # No prompt comes twice, so saving each one's state would only cost it time.
        words += ["--cache-ram", 0, "--offline", *self._flags]
        return list(map(str, words)), {}

    async def stream(
        self,
        session: aiohttp.ClientSession,
        adapter: str,
        tokens_in: int,
        tokens_out: int,
        arrivals: list[float],
    ) -> None:
        """As `traffic.stream`, on llama.cpp's own route."""
        scales = [
            {"id": number, "scale": float(name == adapter)} for number, name in enumerate(self.adapters)
        ]
        body = {"prompt": prompt(tokens_in), "n_predict": tokens_out, "lora": scales, "stream": True}
        # Its quickest way to the likeliest token.
        body |= {"ignore_eos": True, "temperature": 0, "samplers": ["top_k"], "top_k": 1}
        event = {}
        async with session.post(f"{self.url}/completion", json=body) as reply:
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    arrivals.append(time.perf_counter())
                    event = json.loads(line[6:])
        if event.get("tokens_predicted") != tokens_out:
            raise RuntimeError(f"{adapter} did not write {tokens_out} tokens: {event}")
