"""Weights that are read from the user's folder, as a copy would cost as much as preparing them."""

from pathlib import Path

from lorahost.errors import StorageError
from lorahost.storage import FileEntry
from lorahost.storage.folder import FolderStorage
from lorahost.storage.interfaces import disk_errors


class LinkedFiles:
    """Links that stand in for copies during a block. The block fails if their files changed meanwhile.

    A reader must copy into its own memory whatever it checks, and so must never map such a file.
    """

    def __init__(self) -> None:
        self._linked: list[tuple[FolderStorage, FileEntry]] = []

    def __enter__(self) -> "LinkedFiles":
        return self

    def __exit__(self, *_failure: object) -> None:
        # Also after a failure, as a file that is being written looks damaged.
        for source, entry in self._linked:
            if source.stat(entry.name) != entry:
                raise StorageError(
                    f"{source.describe(entry.name)} changed while it was read. Try again."
                ).transient() from None

    def link(self, source: FolderStorage, entry: FileEntry, target: Path) -> None:
        file = source.local_file(entry)
        # So that a file which may not be read is reported under its own name.
        with disk_errors(source.describe(entry.name)):
            file.open("rb").close()
        with disk_errors("The scratch folder"):
            target.symlink_to(file)
        self._linked.append((source, entry))
