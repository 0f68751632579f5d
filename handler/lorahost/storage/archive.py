"""Unpacks chosen files of a tar or zip archive, never outside the target and never past a size."""

import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from lorahost.errors import StorageError
from lorahost.storage.interfaces import disk_errors, safe_name

SUFFIXES = (".tar.gz", ".tgz", ".tar", ".zip")
MAX_ENTRIES = 10_000
# Skipped files, such as optimiser states, still have to be decompressed to get past them.
SKIPPED_FACTOR = 4
_MAX_TAR_HEADER = 2**16
_DAMAGED = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError)


class _Member(NamedTuple):
    """One entry of a tar or zip archive."""

    name: str
    size: int
    open: Callable[[], IO[bytes] | None] | None  # None for folders, links and devices
    is_link: bool = False


class _BoundedTarInfo(tarfile.TarInfo):
    """A tar entry that refuses a header too large to read into memory."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        # tarfile reads extended headers and sparse maps into memory, whatever size they claim.
        is_header = self.type in (b"x", b"g", b"X", b"L", b"K")
        if (is_header and self.size > _MAX_TAR_HEADER) or self.size < 0 or self.type == b"S":
            raise tarfile.TarError("oversized or sparse header")
        member: tarfile.TarInfo = super()._proc_member(archive)  # type: ignore[misc]
        return member


def is_archive(location: str) -> bool:
    return location.lower().endswith(SUFFIXES)


def unpack(archive: Path, target: Path, label: str, wanted: Callable[[str], bool], limit: int) -> None:
    kept = total = 0
    try:
        for count, member in enumerate(_members(archive)):
            name = "/".join(part for part in member.name.replace("\\", "/").split("/") if part != ".")
            total += member.size
            if count >= MAX_ENTRIES:
                raise StorageError(f"{label} has more than {MAX_ENTRIES:,} entries. Pack only the adapter.")
            keep = wanted(name)
            kept += member.size if keep else 0
            if kept > limit or total > SKIPPED_FACTOR * limit:
                raise StorageError(
                    f"{label} unpacks to more than option.max_adapter_size={limit} bytes allows. "
                    "Pack only the adapter, or raise that option."
                )
            if keep and member.is_link:
                raise StorageError(f"{label} holds a link in place of a file. Pack it with `tar -czh`.")
            if keep and member.open and (content := member.open()):
                _write(content, target, safe_name(name))
    except (*_DAMAGED, OSError, RuntimeError) as error:
        raise StorageError(
            f"{label} is cut off or is not a plain tar or zip archive ({type(error).__name__}). "
            "Pack and upload it again."
        ) from None


def _write(content: IO[bytes], target: Path, name: str) -> None:
    (target / name).parent.mkdir(parents=True, exist_ok=True)
    with content, (target / name).open("wb", buffering=0) as file:
        while piece := memoryview(content.read(2**20)):
            with disk_errors(f"The unpacked copy of {name}"):
                while piece:
                    piece = piece[file.write(piece) :]


def _members(archive: Path) -> Iterator[_Member]:
    with archive.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    if is_zip:
        with zipfile.ZipFile(archive) as zipped:
            for info in zipped.infolist():
                opener = None if info.filename.endswith("/") else partial(zipped.open, info)
                yield _Member(info.filename, info.file_size, opener, info.external_attr >> 28 == 0xA)
    else:
        with tarfile.open(archive, "r:*", tarinfo=_BoundedTarInfo) as tar:
            for item in tar:
                extract = partial(tar.extractfile, item) if item.isfile() else None
                yield _Member(item.name, item.size, extract, item.issym() or item.islnk())
