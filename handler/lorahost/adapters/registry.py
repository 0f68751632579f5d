"""The registry that replicas share: one index, changed only by conditional writes, and the contents it names.

docs/registry-format.md is its specification.
"""

import uuid
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from lorahost.adapters.prepared import PreparedAdapter, open_prepared
from lorahost.adapters.records import Digest, Record
from lorahost.checkpoint.versioned_json import parse_versioned
from lorahost.errors import DamagedIndex, MissingFile, NoRoom, StorageError, StorageUnavailable
from lorahost.storage import open_storage

FORMAT = 1
INDEX = "index.json"
# An empty file that says there has been an index, so that a lost index is not taken for a new registry.
CREATED = "index.json.created"
MAX_INDEX_BYTES = 64 * 2**20
_REMEMBERED_CHANGES = 64


class DamagedContent(StorageError):
    """The registry's copy of a prepared adapter is missing, or is not what its digest says."""


class Index(BaseModel):
    """The registry's index.json: every registration, and the file of each version."""

    model_config = ConfigDict(frozen=True)

    format: int = FORMAT
    # The ids of the latest changes: a writer whose reply was lost finds its own here.
    changes: tuple[str, ...] = ()
    # None hides a start-up adapter of that name.
    adapters: dict[str, Record | None] = {}
    contents: dict[Digest, Annotated[str, Field(pattern=r"^content/[0-9a-f-]+\.safetensors$")]] = {}

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.digests() - self.contents.keys():
            raise ValueError("an adapter's content is not listed")
        return self

    def digests(self) -> set[str]:
        return {version.digest for record in self.adapters.values() if record for version in record.versions}


class Snapshot(NamedTuple):
    """The index as it was read or written at one moment."""

    state: Index
    # The index file's version; None while there is no file.
    version: str | None


class Change:
    """One change to the index, through all its attempts to be written.

    A write that seems to have lost a race may have landed, with only its reply lost. So what became of a
    write, and which content may be deleted, is judged from an index that was read afterwards.
    """

    def __init__(self) -> None:
        self._id = uuid.uuid4().hex
        # Digest -> the key of the content that was uploaded for this change.
        self.uploaded: dict[str, str] = {}
        # The index that the latest write was to replace.
        self._over: Snapshot | None = None

    def next_index(self, over: Snapshot, adapters: dict[str, Record | None], stored: dict[str, str]) -> Index:
        """The index that is to replace `over`. `stored` has the keys of its content that is intact."""
        self._over = over
        changes = (*over.state.changes, self._id)[-_REMEMBERED_CHANGES:]
        index = over.state.model_copy(update={"changes": changes, "adapters": adapters})
        keys = over.state.contents | self.uploaded | stored
        return index.model_copy(
            update={"contents": {digest: keys[digest] for digest in sorted(index.digests())}}
        )

    def outcome(self, now: Snapshot) -> Literal["stored", "not stored", "unknown"]:
        """The outcome is unknown if the index no longer lists its changes as far back as our write."""
        if self._over is None:
            return "not stored"
        earlier, listed = self._over.state.changes, now.state.changes
        if self._id in listed:
            return "stored"
        reaches_back = earlier[-1] in listed if earlier else len(listed) < _REMEMBERED_CHANGES
        return "not stored" if reaches_back else "unknown"

    def unreferenced(self, now: Snapshot) -> set[str]:
        """The keys that this change uploaded or replaced, and that no index can name again."""
        if self._over is None:
            return set(self.uploaded.values())
        if self._over.version == now.version:
            # The write may yet land, for as long as the index that it was to replace is there.
            return set()
        return {*self.uploaded.values(), *self._over.state.contents.values()} - set(
            now.state.contents.values()
        )


def parse_index(data: bytes) -> Index:
    return parse_versioned(
        data,
        Index,
        FORMAT,
        failure=DamagedIndex,
        subject=f"{INDEX} of the adapter registry",
        remedy="Restore it, or name another option.adapter_registry.",
        upgrade="Upgrade it.",
    )


class Registry:
    """The registry's files in a folder or in S3. Every method blocks."""

    def __init__(self, location: str) -> None:
        self._storage = open_storage(location, "the adapter registry")
        self._is_marked = False

    def read(self, known: Snapshot) -> Snapshot:
        """One request, which transfers nothing while the index is unchanged."""
        with suppress(MissingFile):
            return self._read(known)
        if known.version is None and not self._storage.stat(CREATED):
            return known
        # Once more, as the first index may have been written just now.
        with suppress(MissingFile):
            return self._read(known)
        raise StorageUnavailable(
            f"{INDEX} of the adapter registry is gone. Restore it or its mount. To start an empty registry, "
            f"delete {CREATED} too and restart every replica."
        )

    def _read(self, known: Snapshot) -> Snapshot:
        found = self._storage.read_if_changed(INDEX, known.version, MAX_INDEX_BYTES)
        return Snapshot(parse_index(found[0]), found[1]) if found else known

    def write(self, index: Index, over: Snapshot) -> Snapshot | None:
        """Replaces the index `over`. None if it is there no more: another write, or this one, has landed."""
        data = index.model_dump_json().encode()
        if len(data) > MAX_INDEX_BYTES:
            raise NoRoom(
                "The registry's index is full. Remove adapters, or serve them from option.adapter_store."
            )
        version = self._storage.write_if(INDEX, data, over.version)
        if version and not self._is_marked:
            # The change has been made, and the next one tries this again.
            with suppress(StorageError):
                self._storage.write(CREATED, b"")
                self._is_marked = True
        return Snapshot(index, version) if version else None

    def upload(self, prepared: PreparedAdapter) -> str:
        # A new key each time, so that one writer's clean-up can never remove another's upload.
        key = f"content/{prepared.digest}-{uuid.uuid4().hex[:12]}.safetensors"
        self._storage.upload(key, prepared.path)
        return key

    def download(self, digest: str, key: str, target: Path) -> PreparedAdapter:
        entry = self._storage.stat(key)
        if entry is None:
            raise DamagedContent("The registry lacks this version of the adapter. Try again, or update it.")
        self._storage.download(entry, target)
        with suppress(StorageError):
            if (prepared := open_prepared(target)).digest == digest:
                return prepared
        raise DamagedContent("The registry's copy of this adapter is damaged. Update it from its source.")

    def discard(self, keys: set[str]) -> None:
        for key in keys:
            # The change has been made; a file left behind costs only its space.
            with suppress(StorageError):
                self._storage.delete(key)
