"""Runs `lorahost` in processes of its own."""

import importlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_forking = multiprocessing.get_context("forkserver")
_forking.set_forkserver_preload(["tests.support.warm"])
# The fork server finds its modules by this alone.
os.environ["PYTHONPATH"] = str(Path(__file__).parents[2])


def _run(*arguments):
    importlib.import_module("tests.support.warm").run(*arguments)


class Command:
    """`cold` starts the installed command as a user does. Otherwise it is forked with vLLM imported.

    `before` is code that such a fork runs first, to put a fault into lorahost or vLLM.
    """

    def __init__(self, *arguments, variables=None, cold=False, before=""):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        arguments, variables = [str(word) for word in arguments], dict(os.environ) | (variables or {})
        self._cold = cold
        if cold:
            del variables["OMP_NUM_THREADS"]
            command = [Path(sys.executable).with_name("lorahost"), *arguments]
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
