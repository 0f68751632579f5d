"""The registry that replicas share: one index, changed only by conditional writes, and the contents it names.

docs/registry-format.md is its specification.
"""

import uuid
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from lorahost.adapters.prepared import Prepared, open_prepared
from lorahost.adapters.records import Digest, Record
from lorahost.checkpoint.versioned import parse_versioned
from lorahost.errors import MissingFile, NoRoom, StorageError
from lorahost.storage import open_store

FORMAT = 1
INDEX = "index.json"
MAX_INDEX_BYTES = 64 * 2**20
_REMEMBERED_CHANGES = 64


class DamagedContent(StorageError):
    pass


class Index(BaseModel):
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

    def changed(self, change: str, adapters: dict[str, Record | None], uploaded: dict[str, str]) -> "Index":
        changes = (*self.changes, change)[-_REMEMBERED_CHANGES:]
        index, keys = (
            self.model_copy(update={"changes": changes, "adapters": adapters}),
            self.contents | uploaded,
        )
        return index.model_copy(
            update={"contents": {digest: keys[digest] for digest in sorted(index.digests())}}
        )


class Snapshot(NamedTuple):
    state: Index
    # The index file's version; None while there is no file.
    version: str | None


def parse_index(data: bytes) -> Index:
    return parse_versioned(
        data,
        Index,
        FORMAT,
        failure=StorageError,
        subject=f"{INDEX} of the adapter registry",
        mend="Restore it, or name another option.adapter_registry.",
        upgrade="Upgrade it.",
    )


class Registry:
    """Every method blocks."""

    def __init__(self, location: str) -> None:
        self._store = open_store(location, "the adapter registry")

    def read(self, known: Snapshot) -> Snapshot:
        """One request, which transfers nothing while the index is unchanged."""
        try:
            found = self._store.read_if_changed(INDEX, known.version, MAX_INDEX_BYTES)
        except MissingFile:
            return known if known.version is None else Snapshot(Index(), None)
        return Snapshot(parse_index(found[0]), found[1]) if found else known

    def write(self, index: Index, over: Snapshot) -> Snapshot | None:
        """None if another writer came first."""
        data = index.model_dump_json().encode()
        if len(data) > MAX_INDEX_BYTES:
            raise NoRoom(
                "The registry's index is full. Remove adapters, or serve them from option.adapter_store."
            )
        version = self._store.write_if(INDEX, data, over.version)
        return Snapshot(index, version) if version else None

    def upload(self, prepared: Prepared) -> str:
        # A new key each time, so that one writer's clean-up can never remove another's upload.
        key = f"content/{prepared.digest}-{uuid.uuid4().hex[:12]}.safetensors"
        self._store.upload(key, prepared.path)
        return key

    def download(self, digest: str, key: str, target: Path) -> Prepared:
        entry = self._store.stat(key)
        if entry is None:
            raise DamagedContent("The registry lacks this version of the adapter. Try again, or update it.")
        self._store.download(entry, target)
        with suppress(StorageError):
            if (prepared := open_prepared(target)).digest == digest:
                return prepared
        raise DamagedContent("The registry's copy of this adapter is damaged. Update it from its source.")

    def discard(self, keys: set[str]) -> None:
        for key in keys:
            # The change has been made; a file left behind costs only its space.
            with suppress(StorageError):
                self._store.delete(key)
