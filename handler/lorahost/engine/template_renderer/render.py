"""Compiles and renders chat templates in child processes, each under a limit of time and memory.

Jinja's sandbox bounds neither, and no thread can be stopped inside one huge operation. A small process
that has imported transformers without torch forks the children, so that a lost one costs little.
"""

import os
import resource
import signal
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

import psutil
from jinja2 import TemplateError

from lorahost.processes.lifetime import die_with_parent

COMPILE_SECONDS, RENDER_SECONDS = 1, 2
MEMORY = 256 * 2**20
LONGEST_TEXT = 32_000_000

_KEPT_IDLE = 4
_RAISED_BY_TEMPLATES = (
    TemplateError, ArithmeticError, AttributeError, LookupError, RecursionError, SyntaxError, TypeError,
    ValueError,
)  # fmt: skip


class TemplateProcesses:
    """Its calls block, and raise TemplateError. Any thread may make them."""

    def __init__(self) -> None:
        self._idle: deque[Connection] = deque(maxlen=_KEPT_IDLE)
        self._parent: subprocess.Popen[bytes] | None = None
        self._forking = threading.Lock()

    def compile(self, template: str) -> None:
        """Jinja works out constants here, so even this can take any time."""
        self._run(COMPILE_SECONDS, {"conversations": [], "chat_template": template})

    def render(self, **arguments: Any) -> Any:
        """As transformers' `render_jinja_template`."""
        return self._run(RENDER_SECONDS, arguments)

    def _run(self, seconds: int, arguments: dict[str, Any]) -> Any:
        child = self._take_child()
        try:
            child.send((seconds, arguments))
            outcome = child.recv()
        except (EOFError, ConnectionError):
            child.close()
            raise TemplateError(f"The chat template ran for over {seconds} s. Mend its loops.") from None
        # One that falls off the other end is closed, and so ends.
        self._idle.append(child)
        if isinstance(outcome, str):
            raise TemplateError(outcome)
        return outcome

    def _take_child(self) -> Connection:
        with suppress(IndexError):
            while (child := self._idle.pop()).poll():
                # It has nothing to say, so it was killed.
                child.close()
            return child
        ours, theirs = Pipe()
        with theirs, self._forking:
            if self._parent is None or self._parent.poll() is not None:
                self._start_parent()
            send_handle(self._to_parent, theirs.fileno(), 0)
        return ours

    def _start_parent(self) -> None:
        self._to_parent, theirs = Pipe()
        variables = os.environ | {"OMP_NUM_THREADS": "1", "TRANSFORMERS_VERBOSITY": "error"}
        with theirs:
            self._parent = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__], stdin=theirs.fileno(), env=variables, process_group=0
            )


def _fork_children(server: Connection) -> None:
    """Until the server ends, however it ends."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    from transformers.utils.chat_template_utils import render_jinja_template

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):
        while True:
            with Connection(recv_handle(server)) as jobs:
                if os.fork() == 0:
                    server.close()
                    _serve(jobs, render_jinja_template)


def _serve(jobs: Connection, render: Any) -> None:
    die_with_parent()
    most = psutil.Process().memory_info().vms + MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
    while True:
        seconds, arguments = jobs.recv()
        # The signal ends the process. It counts CPU time, so a busy machine fails no template.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        outcome = _outcome(render, arguments)
        signal.setitimer(signal.ITIMER_PROF, 0)
        jobs.send(outcome)


def _outcome(render: Any, arguments: dict[str, Any]) -> Any:
    """What `render` returns, or as a string why it failed."""
    try:
        texts, marks = render(**arguments)
    except MemoryError:
        return f"The chat template needs over {MEMORY >> 20} MiB. Mend what it builds."
    except _RAISED_BY_TEMPLATES as error:
        return str(error)[:1000]
    if sum(map(len, texts)) > LONGEST_TEXT:
        return f"The chat template wrote over {LONGEST_TEXT:,} characters. Mend what it builds."
    return texts, marks


if __name__ == "__main__":
    _fork_children(Connection(sys.stdin.fileno()))
