"""Stores one replica's usage records, from a thread of its own."""

import asyncio
import logging
import os
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime
from typing import NamedTuple

from lorahost.errors import SettingsError, StorageError, StorageUnavailable
from lorahost.storage import Storage, open_storage
from lorahost.storage.folder import FolderStorage
from lorahost.usage.file_format import FORMAT_FOLDER, SUFFIX, day_of, encode_line
from lorahost.usage.record import UsageRecord

log = logging.getLogger(__name__)

FLUSH_SECONDS = 5.0
RETRY_SECONDS = 0.5
# How long start-up waits to learn whether the location can be written.
OPEN_SECONDS = 10.0
MAX_SPOOL_BYTES = 64 * 2**20
MAX_FILE_BYTES = 2**20
_DROP_LOG_SECONDS = 60.0


class _Batch(NamedTuple):
    """The name and content of one file. Neither ever changes, so a repeated write adds no line twice."""

    name: str
    data: bytes


class UsageLog:
    """A bounded spool of lines, and the thread that writes them to a folder or an S3 prefix.

    The thread is a daemon, so a stalled write holds up neither the event loop nor the process's exit.
    """

    def __init__(self, location: str) -> None:
        # Lines that are not stored yet, and lines that never will be.
        self.spooled = 0
        self.dropped = 0
        self._location = location
        # The day and the bytes of each line that is in no batch yet.
        self._spool: deque[tuple[str, bytes]] = deque()
        self._spooled_bytes = 0
        self._next_drop_log = 0.0
        self._lock = threading.Lock()
        self._refusal: StorageError | None = None
        self._probed, self._due, self._closing, self._closed = (threading.Event() for _ in range(4))

    async def open(self) -> None:
        """Starts the thread. Raises SettingsError if waiting cannot make the location work."""
        threading.Thread(target=self._run, name="usage-log", daemon=True).start()
        await _wait_until(self._probed.is_set, OPEN_SECONDS)
        if self._refusal:
            self._closed.set()
            raise SettingsError(f"option.usage_log cannot be written: {self._refusal}")

    def add(self, record: UsageRecord) -> None:
        """Add the lines of one request in a row, or `lorahost usage` may count it as several."""
        line, closed = encode_line(record), self._closed.is_set()
        # Refused requests cost their caller nothing, so they must not crowd out the lines that are billed.
        room = MAX_SPOOL_BYTES if record.prompt_tokens or record.generated_tokens else MAX_SPOOL_BYTES // 2
        if self._spooled_bytes >= MAX_FILE_BYTES:
            self._due.set()
        with self._lock:
            if not closed and self._spooled_bytes + len(line) <= room:
                self._spool.append((day_of(record), line))
                self._spooled_bytes += len(line)
                self.spooled += 1
                return
        self.dropped += 1
        if closed or time.monotonic() >= self._next_drop_log:
            self._next_drop_log = time.monotonic() + _DROP_LOG_SECONDS
            log.error(
                "The usage log is %s, so lines are being lost: %d since the start. The request log has the "
                "same fields.",
                "closed" if closed else "full, as its storage is failing",
                self.dropped,
            )

    async def close(self, seconds: float) -> None:
        """Stores the rest, giving up after `seconds`. Lines added after it returns are dropped."""
        self._closing.set()
        self._due.set()
        await _wait_until(self._is_finished, seconds)
        self._stop()

    def flush_at_exit(self, seconds: float) -> None:
        """`close`, for where no event loop runs."""
        self._closing.set()
        self._due.set()
        deadline = time.monotonic() + seconds
        while not self._is_finished() and time.monotonic() < deadline:
            time.sleep(0.01)
        self._stop()

    def _is_finished(self) -> bool:
        return not self.spooled or self._closed.is_set()

    def _stop(self) -> None:
        if (self.spooled or self.dropped) and not self._closed.is_set():
            log.error(
                "The usage log has lost lines: %d that were not stored before the exit, and %d that did not "
                "fit in its spool. The request log has the same fields.",
                self.spooled,
                self.dropped,
            )
        self._closed.set()

    def _run(self) -> None:
        self._probe()
        while not self._closed.is_set():
            self._due.wait(0.01 if self._closing.is_set() else FLUSH_SECONDS)
            self._due.clear()
            # Later lines wait for the next round, or steady traffic would make a file of each.
            left = len(self._spool)
            while left and not self._closed.is_set():
                batch = self._take_batch(left)
                self._store(batch)
                left -= batch.data.count(b"\n")

    def _probe(self) -> None:
        """Writes an empty file, which also tells `lorahost usage` an unused log from a mistyped location."""
        try:
            storage = open_storage(self._location)
            _check_folder(storage)
            storage.write(f"{FORMAT_FOLDER}/_created", b"")
        except StorageUnavailable as error:
            log.warning("The usage log is unavailable, so its lines will wait in memory", exc_info=error)
        except StorageError as error:
            self._refusal = error
        finally:
            self._probed.set()

    def _take_batch(self, most: int) -> _Batch:
        """Takes the oldest lines, as many as are of one day and fit in a file."""
        day, data = self._spool[0][0], bytearray()
        for _ in range(most):
            if self._spool[0][0] != day or len(data) >= MAX_FILE_BYTES:
                break
            data += self._spool.popleft()[1]
        name = f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{uuid.uuid4().hex}{SUFFIX}"
        return _Batch(f"{FORMAT_FOLDER}/{day}/{name}", bytes(data))

    def _store(self, batch: _Batch) -> None:
        """Writes it again and again, until that succeeds or the log is closed."""
        failure = None
        while True:
            try:
                open_storage(self._location).write(batch.name, batch.data)
                break
            except Exception as error:
                if type(error) is not failure:
                    log.exception("The usage log cannot be written, so its lines wait in memory")
                failure = type(error)
            if self._closed.wait(RETRY_SECONDS):
                return
        with self._lock:
            self._spooled_bytes -= len(batch.data)
            self.spooled -= batch.data.count(b"\n")
        if failure:
            log.info("The usage log is being written again")


def _check_folder(storage: Storage) -> None:
    """Refuses a file in the folder's place and a read-only disk, which a failed write would not name."""
    if not isinstance(storage, FolderStorage):
        return
    path = storage.path / FORMAT_FOLDER
    nearest = next(one for one in (path, *path.parents) if os.path.exists(one))
    if not nearest.is_dir():
        raise StorageError(f"{nearest} is a file. Name a folder or an s3:// prefix.")
    if not os.access(nearest, os.W_OK):
        raise StorageError(f"{nearest} is read-only for the server. Name a folder that it may write to.")


async def _wait_until(condition: Callable[[], bool], seconds: float) -> None:
    """Polls, since a blocking wait would need one of the event loop's threads."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
