"""The limit on open files, and the connections and requests that fit within it."""

import logging
import resource

from lorahost.settings import Settings

log = logging.getLogger(__name__)

_WANTED_FILES = 2**14


def raise_open_file_limit(settings: Settings) -> int:
    """Raises the soft limit as far as is needed and allowed. Returns how many connections may be open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = min(max(_WANTED_FILES, 4 * settings.job_queue_size), hard)
    if files > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    # The rest is for the engine's sockets, child processes, storage and adapters' files.
    return max(files * 3 // 4 - 64, 8)


def fit_job_queue(settings: Settings, max_connections: int) -> Settings:
    """The settings, with a queue so short that it leaves connections for /ping and for refusals."""
    most = max_connections * 3 // 4
    if settings.job_queue_size <= most:
        return settings
    log.warning(
        "The limit on open files lowers option.job_queue_size from %d to %d. Raise it with `ulimit -Hn`, or "
        "Docker's `--ulimit nofile`.",
        settings.job_queue_size,
        most,
    )
    return settings.model_copy(update={"job_queue_size": most})
