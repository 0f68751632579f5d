"""One cache as one file: a gzipped tar, and then the SHA-256 of the file's name and that tar.

As it is one file, written whole or not at all, racing writers cannot mix their caches.
"""

import hashlib
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

from lorahost.errors import StorageError
from lorahost.storage import Storage
from lorahost.storage.interfaces import safe_name

MAX_BYTES = 4 * 2**30
_CHECKSUM_BYTES = 32


def save(storage: Storage, name: str, folder: Path) -> None:
    with tempfile.NamedTemporaryFile(dir=folder.parent) as file:
        with tarfile.open(fileobj=file, mode="w:gz", compresslevel=1, dereference=True) as tar:
            for path in sorted(folder.rglob("*")):
                # A lock that was restored would stop the tool that it belongs to.
                if path.is_file() and path.suffix not in (".lock", ".tmp"):
                    tar.add(path, path.relative_to(folder))
        if file.tell() + _CHECKSUM_BYTES > MAX_BYTES:
            raise storage.too_large(name, MAX_BYTES)
        file.flush()
        file.write(_checksum(name, file.name))
        file.flush()
        storage.upload(name, Path(file.name))


def restore(storage: Storage, name: str, folder: Path) -> bool:
    """Makes `folder`, whole or not at all. False if there is no such cache."""
    if (entry := storage.stat(name)) is None:
        return False
    if entry.size > MAX_BYTES:
        raise storage.too_large(name, MAX_BYTES)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        download, unpacked = Path(scratch, name), Path(scratch, "unpacked")
        storage.download(entry, download)
        with download.open("r+b") as file:
            size = file.seek(max(0, entry.size - _CHECKSUM_BYTES))
            stored = file.read()
            file.truncate(size)
        if stored != _checksum(name, download):
            raise StorageError(f"{storage.describe(name)} does not match its checksum.")
        _unpack(download, unpacked)
        unpacked.rename(folder)
    return True


def _checksum(name: str, path: str | Path) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha256(name.encode())).digest()


def _unpack(archive: Path, folder: Path) -> None:
    """Writes the plain files, with their times, by which ninja tells that a kernel is built."""
    folder.mkdir()
    with tarfile.open(archive, "r|gz") as tar:
        for member in tar:
            if member.isfile() and (content := tar.extractfile(member)):
                path = folder / safe_name(member.name)
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    shutil.copyfileobj(content, file)
                path.chmod(0o700)
                os.utime(path, (member.mtime, member.mtime))
