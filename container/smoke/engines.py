"""Builds and runs an image with Docker or, where no Docker engine answers, with buildah."""

import json
import os
import shutil
import signal
import subprocess
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

ROOT = Path(__file__).resolve().parents[2]
CPU_IMAGE = "localhost/lorahost:cpu"

_DOCKERFILE = ROOT / "container/Dockerfile.cpu"
_PULLED_BASE = "debian:bookworm-slim"
_OWN_BASE = "localhost/lorahost-base"


class SmokeFailure(Exception):
    pass


@dataclass(frozen=True)
class Launch:
    image: str
    arguments: list[str]
    user: int
    volumes: list[str]
    variables: dict[str, str]
    # In place of the image's own.
    entrypoint: str | None = None

    def flags(self) -> list[str]:
        # The host's network, so that the server and the S3 that it calls can both stay on loopback.
        return [
            "--network=host",
            f"--user={self.user}:{self.user}",
            *(f"--volume={volume}" for volume in self.volumes),
            *(f"--env={name}={value}" for name, value in self.variables.items()),
        ]


class Engine(ABC):
    name: str

    def __init__(self, log: IO[bytes], scratch: Path) -> None:
        self.log, self.scratch = log, scratch

    @abstractmethod
    def build(self) -> None: ...

    @abstractmethod
    def config(self, image: str) -> dict[str, Any]: ...

    @abstractmethod
    def start(self, launch: Launch) -> AbstractContextManager[subprocess.Popen[bytes]]:
        """The process ends with the container's status. Leaving the block kills and removes the container."""

    @abstractmethod
    def terminate(self) -> None:
        """Sends SIGTERM to the first process of the container started last."""

    def run(self, launch: Launch) -> None:
        with self.start(launch) as process:
            if process.wait():
                raise SmokeFailure(f"`{' '.join(launch.arguments)}` ended with status {process.returncode}.")

    def _succeeds(self, *command: str | Path) -> bool:
        return subprocess.run(command, stdout=self.log, stderr=self.log).returncode == 0

    def _output(self, *command: str | Path) -> str:
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=self.log, text=True)
        if done.returncode:
            raise SmokeFailure(f"`{' '.join(map(str, command))}` failed.")
        return done.stdout.strip()

    def _build(self, *command: str) -> None:
        if certificate := os.environ.get("PIP_CERT"):
            command += (f"--secret=id=pip_cert,src={certificate}",)
        if not self._succeeds(*command, f"--file={_DOCKERFILE}", f"--tag={CPU_IMAGE}", ROOT):
            raise SmokeFailure("The image did not build.")


class Docker(Engine):
    name = "Docker"

    def __init__(self, log: IO[bytes], scratch: Path, gpus: str | None) -> None:
        super().__init__(log, scratch)
        self._flags = ["--shm-size=2g", *([f"--gpus={gpus}"] if gpus else [])]
        self._container = ""

    def build(self) -> None:
        self._build("docker", "build", "--platform=linux/amd64")

    def config(self, image: str) -> dict[str, Any]:
        return dict(json.loads(self._output("docker", "image", "inspect", image))[0]["Config"])

    @contextmanager
    def start(self, launch: Launch) -> Iterator[subprocess.Popen[bytes]]:
        self._container = f"lorahost-smoke-{uuid.uuid4().hex[:8]}"
        entrypoint = [f"--entrypoint={launch.entrypoint}"] if launch.entrypoint else []
        flags = [f"--name={self._container}", *self._flags, *launch.flags(), *entrypoint]
        command = ["docker", "run", *flags, launch.image, *launch.arguments]
        with subprocess.Popen(command, stdout=self.log, stderr=self.log) as process:
            try:
                yield process
            finally:
                self._succeeds("docker", "rm", "--force", self._container)

    def terminate(self) -> None:
        self._output("docker", "kill", "--signal=TERM", self._container)


class Buildah(Engine):
    """Chroot isolation needs no container runtime, so it also works inside another container."""

    name = "buildah"

    def build(self) -> None:
        folders = [folder for folder in os.environ.get("PIP_FIND_LINKS", "").split() if os.path.isdir(folder)]
        wheels = [f"--volume={os.path.abspath(folder)}:/wheels:ro" for folder in folders[:1]]
        base = f"--build-arg=BASE={self._base()}"
        self._build("buildah", "build", "--isolation=chroot", "--layers", "--pull-never", base, *wheels)

    def config(self, image: str) -> dict[str, Any]:
        return dict(json.loads(self._output("buildah", "inspect", "--type=image", image))["OCIv1"]["config"])

    @contextmanager
    def start(self, launch: Launch) -> Iterator[subprocess.Popen[bytes]]:
        # `buildah run` ignores ENTRYPOINT and passes no signal on, so the process notes its own id.
        entrypoint = [launch.entrypoint] if launch.entrypoint else self.config(launch.image)["Entrypoint"]
        noting = ["sh", "-c", 'echo $$ > /run/smoke-pid && exec "$@"', "sh"]
        self._pid_file.write_text("")
        self._pid_file.chmod(0o666)
        container = self._output("buildah", "from", "--pull-never", launch.image)
        flags = ["--isolation=chroot", f"--volume={self._pid_file}:/run/smoke-pid", *launch.flags()]
        command = ["buildah", "run", *flags, container, "--", *noting, *entrypoint, *launch.arguments]
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=self.log, stderr=self.log, start_new_session=True
        )
        try:
            yield process
        finally:
            if process.poll() is None:
                _kill_tree(process.pid)
                process.wait()
            self._output("buildah", "rm", container)

    def terminate(self) -> None:
        os.kill(int(self._pid_file.read_text()), signal.SIGTERM)

    @property
    def _pid_file(self) -> Path:
        return self.scratch / "pid"

    def _base(self) -> str:
        if not self._succeeds("buildah", "images", "--quiet", _OWN_BASE):
            if self._succeeds("buildah", "pull", "--policy=missing", _PULLED_BASE):
                return _PULLED_BASE
            if not self._succeeds(ROOT / "container/make-base", _OWN_BASE):
                raise SmokeFailure("No base image can be pulled, and making one needs root and debootstrap.")
        return _OWN_BASE


def choose_engine(log: IO[bytes], scratch: Path, gpus: str | None) -> Engine:
    if shutil.which("docker") and subprocess.run(["docker", "info"], capture_output=True).returncode == 0:
        return Docker(log, scratch, gpus)
    if gpus:
        raise SmokeFailure("--gpus needs Docker, and no Docker engine answers.")
    if not shutil.which("buildah"):
        raise SmokeFailure("No Docker engine answers. Start one, or: apt-get install buildah debootstrap")
    return Buildah(log, scratch)


def _kill_tree(pid: int) -> None:
    """Without a process namespace, nothing else ends a container's processes with it."""
    for child in subprocess.run(["pgrep", "-P", str(pid)], capture_output=True).stdout.split():
        _kill_tree(int(child))
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
