"""A fork server: a process that does slow imports once, and then forks a child whenever it is asked.

Work that a tenant can make large runs in such a child, which can be limited and killed. The server cannot
fork these children itself, as it has threads. Preparing adapters and rendering chat templates both use this.
"""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from typing import Generic, TypeVar

import psutil

from lorahost.errors import ChildFailed, EngineError, LorahostError
from lorahost.processes.lifetime import die_with_parent

Result = TypeVar("Result")

_RUN_FROM_STDIN = f"import {__name__} as server; server.run_from_stdin()"


@dataclass(frozen=True)
class Ready(Generic[Result]):
    """What a fork server's set-up function returns."""

    # Sent to the process that started the fork server.
    result: Result
    # Runs in each child, with its connection to the server. With None the fork server ends at once.
    serve: Callable[[Connection], None] | None
    # Runs once the result has been sent, so that no one waits for it.
    warm_up: Callable[[], None] = lambda: None


class ForkServer(Generic[Result]):
    """The server's handle on one fork server. Any thread may call it, and its calls block."""

    def __init__(self, purpose: str, set_up: Callable[[], Ready[Result]]) -> None:
        """`set_up` must be picklable. It runs in a new fork server whenever one is needed and none lives."""
        self._purpose, self._set_up = purpose, set_up
        self._process: psutil.Process | None = None
        self._lock = threading.RLock()

    def start(self, set_up: Callable[[], Ready[Result]], *, fork: bool) -> None:
        """Starts the process without waiting for it. `fork` is quicker, but needs a threadless caller."""
        self._pipe, theirs = Pipe()
        with theirs:
            if not fork:
                variables = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
                command = [sys.executable, "-P", "-c", _RUN_FROM_STDIN]
                self._process = psutil.Popen(command, stdin=theirs.fileno(), env=variables, process_group=0)
                self._pipe.send(set_up)
            elif pid := os.fork():
                self._process = psutil.Process(pid)
            else:
                self._pipe.close()
                _run_fork_server(theirs, set_up)

    def wait_until_ready(self) -> Result:
        """Returns the result of the set-up function, or raises what it raised. Call it once after `start`."""
        try:
            result: Result = receive(self._pipe)
        except (EOFError, ConnectionError):
            raise EngineError(
                f"The process that {self._purpose} ended. Its reason is in the log, or memory ran out."
            ) from None
        return result

    def new_child(self) -> Connection:
        """A connection to a new child. A child that is waiting for a job ends when this is closed."""
        with self._lock:
            self.check()
            if self._process is None:
                self.start(self._set_up, fork=False)
                self.wait_until_ready()
            ours, theirs = Pipe()
            # If it dies at this very moment, the caller finds the child's end closed.
            with theirs, suppress(ConnectionError):
                send_handle(self._pipe, theirs.fileno(), 0)
        return ours

    def check(self) -> None:
        """Notices if the fork server has ended, and raises its failure if it sent one.

        Call it when a child's connection closes early, as the child may never have been forked.
        """
        with self._lock:
            # Once ready, a fork server writes only as it fails. So a readable pipe means that it has ended.
            if self._process and self._pipe.poll():
                with closing(self), suppress(EOFError, ConnectionError):
                    receive(self._pipe)

    def close(self) -> None:
        """Kills the fork server, and with it its children."""
        if self._process:
            with suppress(psutil.NoSuchProcess):
                self._process.kill()
            self._process.wait()
            self._pipe.close()
            self._process = None


def receive(connection: Connection) -> Result:  # type: ignore[type-var]
    """The next reply of a fork server or of its child. Raises the failure, if that is what was sent."""
    reply: Result | Exception = connection.recv()
    if isinstance(reply, Exception):
        raise reply
    return reply


def run_from_stdin() -> None:
    """The whole program of a fork server that was started as a new interpreter."""
    to_server = Connection(sys.stdin.fileno())
    _run_fork_server(to_server, to_server.recv())


def _run_fork_server(to_server: Connection, set_up: Callable[[], Ready[Result]]) -> None:
    """Forks a child for each connection that the server sends, until the server ends. Never returns."""
    with _report_failure_and_exit(to_server):
        ready = set_up()
        to_server.send(ready.result)
        if ready.serve is None:
            return
        ready.warm_up()
        # The kernel then reaps the children.
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while True:
            connection = Connection(recv_handle(to_server))
            if os.fork() == 0:
                with _report_failure_and_exit(connection):
                    to_server.close()
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    die_with_parent()
                    ready.serve(connection)
            connection.close()


@contextmanager
def _report_failure_and_exit(to_server: Connection) -> Iterator[None]:
    """The error boundary of a whole process: the server gets the failure, and renders or logs it."""
    try:
        yield
    except LorahostError as error:
        to_server.send(error)
    except MemoryError:
        # No bug. The server sees the connection close, as when the kernel kills a process for its memory.
        pass
    except Exception:  # noqa: BLE001
        # If the failure is that the server has closed its end, this fails too, and nobody needs to know.
        to_server.send(ChildFailed(traceback.format_exc()))
    finally:
        # A fork must never return into the code that it was forked from.
        os._exit(0)
