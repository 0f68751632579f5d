"""The grammar fork server, its children that compile one grammar each, and theirs that follow one sequence.

No backend bounds both its compile and its masks, and no thread can be stopped inside either. A matcher
process is forked from the process that compiled its grammar, so it starts with nothing to compile or copy.
"""

import os
import resource
import select
import signal
import socket
import struct
import threading
import time
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import psutil
from vllm.config import VllmConfig
from vllm.sampling_params import StructuredOutputsParams

from lorahost.engine.grammar.compiler import GrammarCompiler, Matcher, TokenizerFolder, xgrammar_support
from lorahost.engine.grammar_protocol import LONGEST_MESSAGE, TOKEN_TYPE, new_socket
from lorahost.processes.fork_server import Ready
from lorahost.processes.lifetime import die_with_parent

# Times are CPU time, so a busy machine fails no grammar.
COMPILE_SECONDS, MASK_SECONDS = 60, 2
COMPILE_MEMORY, MATCHER_MEMORY = 2**30, 2**28
# A matcher is slow once it has used more than the first, and the second for each of its tokens.
_FREE_SECONDS, _FREE_SECONDS_PER_TOKEN = 0.1, 0.002
_COMPILE_NICENESS, _SLOW_NICENESS = 10, 19
_WATCH_MILLISECONDS = 100


class CompileJob(NamedTuple):
    """The message to a grammar process that compiles. The reply is `Compiled`, or an InvalidRequest."""

    grammar: StructuredOutputsParams
    stop_ids: set[int]
    compile_seconds: float
    mask_seconds: float
    # None is the base's.
    tokenizer: TokenizerFolder | None


class CheckJob(NamedTuple):
    """The message to a grammar process that only parses. It replies with `XgrammarSupport`, and ends."""

    grammar: StructuredOutputsParams
    compile_seconds: float


class Compiled(NamedTuple):
    """A grammar that is ready. Each connection to its address gets a matcher process."""

    # Of an abstract Unix socket, in hex.
    address: str
    memory_bytes: int


def set_up_compiler(config: VllmConfig, first_use: Connection | None = None) -> Ready[None]:
    """Waits for a message on `first_use`, so that start-up pays only for the fork."""
    if first_use:
        first_use.recv()
    # vLLM's own limit counts wall time, and leaves the work running.
    os.environ["VLLM_REGEX_COMPILATION_TIMEOUT_S"] = "0"
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    compiler = GrammarCompiler(config)
    compiler.warm_up()
    return Ready(None, partial(_serve_grammar, compiler))


def _serve_grammar(compiler: GrammarCompiler, server: Connection) -> None:
    # If the machine's memory runs out, the kernel kills these processes before the engine.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    memory_before = _private_memory()
    _limit_memory(COMPILE_MEMORY)
    job: CompileJob | CheckJob = server.recv()
    _exit_on_hang_up(server.fileno())
    # The signal ends the process.
    signal.setitimer(signal.ITIMER_PROF, job.compile_seconds)
    # Niceness belongs to a thread and cannot be lowered again, so the matchers must not inherit it.
    with ThreadPoolExecutor(1, initializer=os.nice, initargs=(_COMPILE_NICENESS,)) as thread:
        if isinstance(job, CheckJob):
            server.send(thread.submit(xgrammar_support, job.grammar).result())
            return
        if job.tokenizer:
            compiler = thread.submit(compiler.for_adapter, job.tokenizer).result()
        matcher = thread.submit(compiler.compile, job.grammar, job.stop_ids).result()
    signal.setitimer(signal.ITIMER_PROF, 0)
    with new_socket() as listener:
        # The kernel chooses an abstract address, which leaves no file behind.
        listener.bind("")
        listener.listen(socket.SOMAXCONN)
        server.send(Compiled(listener.getsockname().hex(), _private_memory() - memory_before))
        engine = _fork_for_each_connection(listener)
    # The server learns of the parent's death from this connection, which a matcher must not keep open.
    server.close()
    _MatcherProcess(matcher, engine).serve(job.mask_seconds)


def _fork_for_each_connection(listener: socket.socket) -> socket.socket:
    """Returns only in a child, with that child's connection."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        engine, _ = listener.accept()
        # An abstract socket has no permissions of its own.
        _, user, _ = struct.unpack("3I", engine.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if user == os.geteuid() and os.fork() == 0:
            die_with_parent()
            return engine
        engine.close()


class _MatcherProcess:
    """The loop that answers one sequence's tokens with masks."""

    def __init__(self, matcher: Matcher, engine: socket.socket) -> None:
        self._matcher, self._engine = matcher, engine
        self._tokens, self._is_slow = 0, False

    def serve(self, mask_seconds: float) -> None:
        _exit_on_hang_up(self._engine.fileno(), meanwhile=self._yield_cpu_if_slow)
        _limit_memory(MATCHER_MEMORY)
        # xgrammar raises RuntimeError when its memory runs out.
        with suppress(ConnectionError, ValueError, RuntimeError):
            while True:
                self._engine.send(bytes([self._is_slow]) + self._matcher.mask)
                if not (tokens := array(TOKEN_TYPE, self._engine.recv(LONGEST_MESSAGE))):
                    return
                self._tokens += len(tokens)
                signal.setitimer(signal.ITIMER_PROF, mask_seconds)
                self._matcher.advance(tokens.tolist())
                signal.setitimer(signal.ITIMER_PROF, 0)

    def _yield_cpu_if_slow(self) -> None:
        """Runs in the watching thread, whose own time does not count."""
        if time.process_time() - time.thread_time() > _FREE_SECONDS + _FREE_SECONDS_PER_TOKEN * self._tokens:
            os.setpriority(os.PRIO_PROCESS, os.getpid(), _SLOW_NICENESS)
            self._is_slow = True


def _exit_on_hang_up(descriptor: int, meanwhile: Callable[[], None] | None = None) -> None:
    """Starts a thread that ends this process when the peer closes, also in the middle of a backend's call."""

    def watch() -> None:
        peer = select.poll()
        peer.register(descriptor, select.POLLRDHUP)
        while not peer.poll(_WATCH_MILLISECONDS if meanwhile else None):
            if meanwhile:
                meanwhile()
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


def _limit_memory(further_bytes: int) -> None:
    most = psutil.Process().memory_info().data + further_bytes
    resource.setrlimit(resource.RLIMIT_DATA, (most, resource.getrlimit(resource.RLIMIT_DATA)[1]))


def _private_memory() -> int:
    memory = psutil.Process().memory_info()
    return int(memory.rss - memory.shared)
