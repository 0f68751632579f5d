"""The entry point that vLLM calls in each of its processes: adds lorahost's loaders and patches."""

import logging
import os
import traceback

from lorahost.engine.worker_env import WorkerEnv, current_worker_env
from lorahost.logs import configure_logging
from lorahost.processes.lifetime import die_with_parent

# How vLLM's log lines begin when an exception ends the engine. It logs others too, and goes on.
FATAL_MESSAGES = ("EngineCore failed to start", "EngineCore encountered a fatal error", "WorkerProc ")


def register() -> None:
    """Changes nothing unless lorahost started this process, so a stock vLLM beside it stays stock."""
    env = current_worker_env()
    if env is None:
        return
    from lorahost.engine.worker import hooks

    if hooks.are_installed():
        return
    if os.getpid() != env.server:
        # This process was spawned rather than forked, so it has inherited neither of these.
        die_with_parent()
        configure_logging(env.log_format)
    logging.getLogger("vllm").addHandler(_FailureRecorder(env))
    hooks.install()


class _FailureRecorder(logging.Handler):
    """A handler that saves a child process's first fatal exception, for the server to give as the cause."""

    def __init__(self, env: WorkerEnv) -> None:
        super().__init__(logging.ERROR)
        self._path, self._server = env.failure_file, env.server

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        is_fatal = str(record.msg).startswith(FATAL_MESSAGES)
        if error and is_fatal and os.getpid() != self._server and not self._path.exists():
            self._path.write_text(str(error) or _describe_silent(error))


def _describe_silent(error: BaseException) -> str:
    """For an exception with no message, such as a bare assertion: the line that raised it."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {os.path.basename(frame.filename)}, at `{frame.line}`"
