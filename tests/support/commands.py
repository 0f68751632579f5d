"""Runs `lorahost` in processes of its own."""

import importlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from lorahost.engine.process_setup import on_cpu
from tests.gpu_path import RIG

_WARM = "tests.support.warm"
_preload = [_WARM]
_forking = multiprocessing.get_context("forkserver")
_forking.set_forkserver_preload(_preload)
# The fork server finds its modules by this alone.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parents[2]), os.getenv("PYTHONPATH")])
)


def use_rig():
    """Makes all the commands that this process forks run on the rig. Call it before the first."""
    _preload.insert(0, RIG)
    _forking.set_forkserver_preload(_preload)


def on_rig():
    return RIG in _preload


def _run(*arguments):
    importlib.import_module(_WARM).run(*arguments)


class Command:
    """`cold` starts the installed command as a user does. Otherwise it is forked with vLLM imported.

    `before` is code that such a fork runs first, to put a fault into lorahost or vLLM.
    """

    def __init__(self, *arguments, variables=None, cold=False, before=""):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        arguments, variables = [str(word) for word in arguments], dict(os.environ) | (variables or {})
        # The fork server imports vLLM's CPU worker, which disables CUDA.
        self._cold = cold or not on_cpu()
        if self._cold:
            variables.pop("OMP_NUM_THREADS", None)
            installed = [Path(sys.executable).with_name("lorahost")]
            command = [*(installed if cold else [sys.executable, "-m", "lorahost"]), *arguments]
            self._process = subprocess.Popen(command, env=variables, stdout=self._log, stderr=self._log)
        else:
            self._process = _forking.Process(target=_run, args=(arguments, variables, self._log.name, before))
            self._process.start()
        self.pid = self._process.pid

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    @property
    def last_line(self):
        return self.output.strip().splitlines()[-1]

    @property
    def status(self):
        return self._process.poll() if self._cold else self._process.exitcode

    def wait(self, seconds=300):
        (self._process.wait if self._cold else self._process.join)(seconds)
        assert self.status is not None, f"Still running:\n{self.output}"
        return self.status

    def kill(self):
        if self.status is None:
            self._process.kill()
            self.wait()


def lorahost(*arguments, status=0, **options):
    command = Command(*arguments, **options)
    try:
        assert command.wait() == status, command.output
    finally:
        command.kill()
    return command


def shard(source, dest, degree=1, *flags, dtype="float32"):
    lorahost("shard", source, dest, "--tensor-parallel-degree", degree, "--dtype", dtype, *flags)
    return dest
