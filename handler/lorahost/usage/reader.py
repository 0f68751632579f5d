"""Reads the files of a usage log, from all of its replicas, and names whatever it cannot read."""

import codecs
import hashlib
import re
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import date

from lorahost.errors import MissingFile, StorageError, StorageUnavailable
from lorahost.storage import FileEntry, Storage, open_storage
from lorahost.usage.file_format import FORMAT, FORMAT_FOLDER, SUFFIX, day_of, parse_line
from lorahost.usage.record import UsageRecord

# Files that are fetched at once. With `MAX_READ_BYTES` it bounds the memory.
READ_AHEAD = 32
# Well above the size that a server writes, for a file that an editor has saved again.
MAX_READ_BYTES = 16 * 2**20
_ANY_DEPTH = 1000


class UsageReader:
    """The usage log at a location. `report` is given a message for each line or file that is left out."""

    def __init__(self, location: str, report: Callable[[str], None]) -> None:
        self._root = open_storage(location)
        self._report = report
        # Whether anything was left out that may hold usage. A copy of another file does not.
        self.damaged = False

    def days(self) -> list[date]:
        """The days that have a folder, in order. Raises if there is no log, or one in a newer format."""
        folders = self._root.folders()
        for name in folders:
            if re.fullmatch(r"v[0-9]{1,9}", name) and int(name[1:]) > FORMAT:
                raise StorageError(
                    f"{self._root.describe(name)} is in format {name[1:]}, and this lorahost reads up to "
                    f"{FORMAT}. Upgrade lorahost."
                )
        if FORMAT_FOLDER not in folders:
            raise MissingFile(
                f"{self._root.label} does not exist or holds no usage log. Name the folder or s3:// prefix "
                f"that option.usage_log names, which has {FORMAT_FOLDER}/ in it."
            )
        inner, days = self._root.child(FORMAT_FOLDER), []
        for storage in (self._root, inner):
            for entry in storage.entries(0):
                if entry.name.endswith(SUFFIX) and not _is_hidden(entry.name):
                    self._report_damage(f"{storage.describe(entry.name)} is not in a day's folder.")
        for name in inner.folders():
            if day := _parse_day(name):
                days.append(day)
            elif not _is_hidden(name):
                self._report_damage(f"{inner.describe(name)} is not named for a day, as YYYY-MM-DD.")
        return days

    def files(self, day: date) -> Iterator[list[UsageRecord]]:
        """The records of each of that day's files. Of files with equal records, only the first is given."""
        folder = self._root.child(f"{FORMAT_FOLDER}/{day}")
        names_by_digest: dict[bytes, str] = {}
        for name, download in _download_all(folder):
            subject = folder.describe(name)
            try:
                lines = download.result().removeprefix(codecs.BOM_UTF8).splitlines()
            except StorageUnavailable:
                raise
            except StorageError as error:
                self._report_damage(str(error))
                continue
            if not any(line.strip() for line in lines):
                self._report_damage(f"{subject} is empty, and a server writes no empty file.")
            elif records := list(self._parse(lines, subject, str(day))):
                first = names_by_digest.setdefault(hashlib.sha256(repr(records).encode()).digest(), name)
                if first == name:
                    yield records
                else:
                    self._report(f"{subject} has the same lines as {first}. They are counted once.")

    def _parse(self, lines: list[bytes], subject: str, day: str) -> Iterator[UsageRecord]:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                record = parse_line(line)
            except ValueError as error:
                self._report_damage(f"{subject}: line {number} {error}.")
                continue
            if day_of(record) == day:
                yield record
            else:
                self._report_damage(f"{subject}: line {number} belongs in the folder {day_of(record)}.")

    def _report_damage(self, message: str) -> None:
        self.damaged = True
        self._report(message)


def _download_all(folder: Storage) -> Iterator[tuple[str, Future[bytes]]]:
    """Each file's name and download. `Executor.map` would queue them all, and keep what is not yet read."""
    started: deque[tuple[str, Future[bytes]]] = deque()
    with ThreadPoolExecutor(READ_AHEAD) as pool:
        for entry in folder.entries(_ANY_DEPTH):
            if not _is_hidden(entry.name):
                started.append((entry.name, pool.submit(_download, folder, entry)))
            if len(started) == READ_AHEAD:
                yield started.popleft()
        yield from started


def _download(folder: Storage, entry: FileEntry) -> bytes:
    if not entry.name.endswith(SUFFIX):
        raise StorageError(f"{folder.describe(entry.name)} is not a {SUFFIX} file.")
    if entry.size > MAX_READ_BYTES:
        raise folder.too_large(entry.name, MAX_READ_BYTES)
    data = bytearray(entry.size)
    folder.read_into(entry.name, memoryview(data))
    return bytes(data)


def _is_hidden(name: str) -> bool:
    """Whether it is a write in progress, or what a file manager or an editor leaves behind."""
    return any(part.startswith(".") for part in name.split("/"))


def _parse_day(name: str) -> date | None:
    try:
        day = date.fromisoformat(name)
    except ValueError:
        return None
    return day if str(day) == name else None
