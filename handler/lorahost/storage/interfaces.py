"""What every kind of storage offers. Names are relative, with forward slashes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from lorahost.errors import MissingFile, StorageError, StorageUnavailable, safe_repr

_FILES_AT_ONCE = 16


class FileEntry(NamedTuple):
    """A file in a listing. Its `version` changes whenever its content does."""

    name: str
    size: int
    version: str


class Source(ABC):
    """Files that can be listed and copied."""

    # How messages name it. It differs from the location where callers must not learn that.
    label: str

    @abstractmethod
    def entries(self, depth: int) -> Iterator[FileEntry]:
        """The files at most `depth` folders down. Every name is safe to join to a local folder."""

    @abstractmethod
    def download(self, entry: FileEntry, target: Path) -> None:
        """Fails if the file is no longer the version that was listed."""

    def local_file(self, entry: FileEntry) -> Path | None:
        """Where the file lies on this machine, if it needs no copy of its own."""
        return None


class Storage(Source):
    """A source that also reads ranges and writes: a folder or an S3 prefix."""

    location: str

    @abstractmethod
    def child(self, name: str, label: str | None = None) -> "Storage": ...

    @abstractmethod
    def folders(self) -> list[str]:
        """The names of the folders directly inside."""

    @abstractmethod
    def stat(self, name: str) -> FileEntry | None: ...

    @abstractmethod
    def read_scattered(
        self, name: str, targets: Sequence[memoryview], offset: int = 0, version: str | None = None
    ) -> None:
        """Fills each of `targets` in turn with consecutive bytes, of that `version` if given, or raises."""

    @abstractmethod
    def read_if_changed(self, name: str, version: str | None, limit: int) -> tuple[bytes, str] | None:
        """The content and its version, or None while the file is still at `version`."""

    @abstractmethod
    def write(self, name: str, data: bytes | memoryview) -> None:
        """Readers see the whole file or none of it."""

    @abstractmethod
    def write_if(self, name: str, data: bytes, version: str | None) -> str | None:
        """Writes only over `version` (None: only if absent). Returns the new version, or None if it lost."""

    @abstractmethod
    def upload(self, name: str, file: Path) -> None: ...

    @abstractmethod
    def delete(self, name: str) -> None: ...

    def write_many(self, files: Mapping[str, bytes]) -> None:
        in_threads(lambda name: self.write(name, files[name]), files)

    def delete_many(self, names: Collection[str]) -> None:
        in_threads(self.delete, names)

    def read_into(self, name: str, target: memoryview, offset: int = 0) -> None:
        self.read_scattered(name, [target], offset)

    def read(self, name: str, limit: int) -> bytes | None:
        """The whole file, or None if there is none."""
        try:
            found = self.read_if_changed(name, None, limit)
        except MissingFile:
            return None
        return found[0] if found else None

    def describe(self, name: str) -> str:
        return f"{self.label.rstrip('/')}/{name}" if name else self.label

    def too_large(self, name: str, limit: int) -> StorageError:
        return StorageError(f"{self.describe(name)} is larger than the limit of {limit:,} bytes.")


def in_threads(action: Callable[[str], object], names: Collection[str]) -> None:
    with ThreadPoolExecutor(_FILES_AT_ONCE, "storage") as pool:
        list(pool.map(action, names))


def is_safe_name(name: str) -> bool:
    """Whether joining it to a folder stays inside that folder."""
    return "\0" not in name and "\\" not in name and not {"", ".", ".."} & set(name.split("/"))


def safe_name(name: str) -> str:
    if not is_safe_name(name):
        raise StorageError(
            f"The name {safe_repr(name)} points outside its folder. Use a plain relative path."
        )
    return name


@contextmanager
def disk_errors(subject: str) -> Iterator[None]:
    """Turns an OSError into a message that holds `subject` and no other path."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise MissingFile(f"{subject} does not exist.") from None
    except (PermissionError, IsADirectoryError) as error:
        raise StorageError(f"{subject}: {error.strerror}.").transient() from None
    except OSError as error:
        raise StorageUnavailable(f"{subject}: {error.strerror or 'input/output error'}.") from None
