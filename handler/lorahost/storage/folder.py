"""A folder on this machine, or on a shared file system."""

import fcntl
import os
import shutil
import stat
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from lorahost.errors import StorageError
from lorahost.storage.interfaces import FileEntry, Storage, disk_errors, is_safe_name, safe_name


class FolderStorage(Storage):
    """Storage in a folder. A write is a rename, and a conditional one takes a lock first."""

    def __init__(self, path: Path, label: str | None = None) -> None:
        self.path = path.absolute()
        self.location = str(self.path)
        self.label = label or str(path)

    def child(self, name: str, label: str | None = None) -> "FolderStorage":
        return FolderStorage(self._file(name), label or self.describe(name))

    def entries(self, depth: int) -> Iterator[FileEntry]:
        pending = [""] if os.path.isdir(self.path) else []
        for prefix in pending:
            # A folder may be removed between its parent's listing and its own.
            with (
                disk_errors(self.describe(prefix)),
                suppress(FileNotFoundError),
                os.scandir(self.path / prefix) as listing,
            ):
                for item in listing:
                    name = prefix + item.name
                    if item.is_dir():
                        if name.count("/") < depth:
                            pending.append(f"{name}/")
                    elif is_safe_name(name) and (entry := self.stat(name)):
                        yield entry

    def folders(self) -> list[str]:
        if not os.path.isdir(self.path):
            return []
        with disk_errors(self.label), os.scandir(self.path) as listing:
            return sorted(item.name for item in listing if item.is_dir())

    def stat(self, name: str) -> FileEntry | None:
        if not os.path.exists(self._file(name)):
            return None
        with disk_errors(self.describe(name)):
            status = self._file(name).stat()
        return FileEntry(name, status.st_size, _version(status)) if stat.S_ISREG(status.st_mode) else None

    def download(self, entry: FileEntry, target: Path) -> None:
        with disk_errors(self.describe(entry.name)):
            shutil.copyfile(self._file(entry.name), target)
        if self.stat(entry.name) != entry:
            raise self._changed(entry.name)

    def local_file(self, entry: FileEntry) -> Path:
        return self._file(entry.name)

    def read_scattered(
        self, name: str, targets: Sequence[memoryview], offset: int = 0, version: str | None = None
    ) -> None:
        with disk_errors(self.describe(name)), self._file(name).open("rb", buffering=0) as file:
            if version and _version(os.fstat(file.fileno())) != version:
                raise self._changed(name)
            file.seek(offset)
            for target in targets:
                while target:
                    count = file.readinto(target)
                    if not count:
                        raise StorageError(f"{self.describe(name)} is cut short.")
                    target = target[count:]

    def read_if_changed(self, name: str, version: str | None, limit: int) -> tuple[bytes, str] | None:
        with disk_errors(self.describe(name)), self._file(name).open("rb") as file:
            status = os.fstat(file.fileno())
            if _version(status) == version:
                return None
            if status.st_size > limit:
                raise self.too_large(name, limit)
            return file.read(status.st_size), _version(status)

    def write(self, name: str, data: bytes | memoryview) -> None:
        with self._replacing(name) as partial:
            partial.write_bytes(data)

    def write_if(self, name: str, data: bytes, version: str | None) -> str | None:
        with disk_errors(self.describe(name)):
            self.path.mkdir(parents=True, exist_ok=True)
            with self._file(f"{name}.lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                current = self.stat(name)
                if (current.version if current else None) != version:
                    return None
                before = self._file(name).stat().st_mtime_ns if current else 0
                with self._replacing(name) as partial:
                    partial.write_bytes(data)
                    # Inodes are reused and clocks are coarse; a rising time keeps versions distinct.
                    later = max(partial.stat().st_mtime_ns, before + 1000)
                    os.utime(partial, ns=(later, later))
                return _version(self._file(name).stat())

    def upload(self, name: str, file: Path) -> None:
        with self._replacing(name) as partial:
            shutil.copyfile(file, partial)

    def delete(self, name: str) -> None:
        with disk_errors(self.describe(name)):
            self._file(name).unlink(missing_ok=True)

    def _file(self, name: str) -> Path:
        return self.path / safe_name(name)

    def _changed(self, name: str) -> StorageError:
        return StorageError(f"{self.describe(name)} changed while it was read. Try again.").transient()

    @contextmanager
    def _replacing(self, name: str) -> Iterator[Path]:
        final = self._file(name)
        partial = final.with_name(f".{uuid.uuid4().hex}.partial")
        with disk_errors(self.describe(name)):
            final.parent.mkdir(parents=True, exist_ok=True)
            try:
                yield partial
                _sync(partial)
                partial.replace(final)
                _sync(final.parent)
            finally:
                partial.unlink(missing_ok=True)


def _version(status: os.stat_result) -> str:
    return f"{status.st_ino}-{status.st_mtime_ns}-{status.st_size}"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
