"""The folder or prefix that `lorahost shard` writes to."""

import json
import re
from pathlib import Path
from typing import Any

from lorahost.adapters.finding import FOLDER
from lorahost.checkpoint.manifest import MANIFEST, Manifest
from lorahost.checkpoint.model_files import UNFINISHED, ModelFiles
from lorahost.errors import StorageError
from lorahost.settings import FAST_LOADER, Settings
from lorahost.settings.loading import ALIASES
from lorahost.settings.properties import FILE_NAME, MAX_BYTES, format_properties, parse_properties
from lorahost.storage import Entry, Store, open_store
from lorahost.storage.folder import FolderStore
from lorahost.storage.locations import is_within

_CHUNK = re.compile(r"pp\d+-tp\d+/\d+\.chunk")
_DEEPEST_ADAPTER_FILE = 5
# They describe the source, and would contradict the chunks.
_OF_THE_SOURCE = {"model_id", "revision", "chunks_uri", "load_format", "dtype", "quantize"}
_DEGREES = {"tensor_parallel_degree", "pipeline_parallel_degree"}


class Output:
    def __init__(self, dest: str, model: ModelFiles, *, overwrite: bool) -> None:
        # A bare relative name is a folder here, never a hub id.
        self.store = open_store(dest if "://" in dest else str(Path(dest).expanduser().absolute()), dest)
        self._model = model
        source = model.source
        if isinstance(source, Store) and is_within(source.location, self.store.location):
            raise StorageError(f"{dest} holds the source model. Name another DEST.")
        occupied = any(self.store.entries(0)) or self.store.folders()
        is_rerun = self.store.stat(UNFINISHED) and not self.store.stat(MANIFEST)
        if occupied and not (overwrite or is_rerun or _holds_only_leftovers(self.store)):
            raise StorageError(f"{dest} is not empty. Name a new DEST, or add --overwrite to write into it.")

    def begin(self) -> None:
        self.store.write(UNFINISHED, b'{"note": "lorahost shard is writing here, or was interrupted"}\n')
        self.store.delete(MANIFEST)
        for entry in list(self.store.child("shards").entries(1)):
            if _CHUNK.fullmatch(entry.name) or entry.name.endswith(".partial"):
                self.store.delete(f"shards/{entry.name}")

    def finish(self, settings: Settings, staged: Path, config: dict[str, Any], manifest: Manifest) -> None:
        for entry in self._model.small_files:
            if entry.name.lower() != FILE_NAME:
                self.store.upload(entry.name, staged / entry.name)
        self.store.write("config.json", json.dumps(config, indent=2).encode())
        homes = [self._model.source, FolderStore(settings.folder)]
        for home in {home.location: home for home in homes if isinstance(home, Store)}.values():
            for entry in list(home.child(FOLDER).entries(_DEEPEST_ADAPTER_FILE)):
                self._copy(home.child(FOLDER), entry, f"{FOLDER}/{entry.name}", staged.parent)
        self.store.write(FILE_NAME, self._properties(homes, manifest))
        self.store.write(MANIFEST, manifest.model_dump_json().encode())
        self.store.delete(UNFINISHED)

    def _copy(self, source: Store, entry: Entry, name: str, scratch: Path) -> None:
        local = source.local_file(entry)
        if local is None:
            source.download(entry, local := scratch / "copy")
        self.store.upload(name, local)

    def _properties(self, homes: list[Any], manifest: Manifest) -> bytes:
        """The source's own settings carry over."""
        given: dict[str, str] = {}
        for home in homes:
            if isinstance(home, Store):
                given |= parse_properties(home.read(FILE_NAME, MAX_BYTES) or b"")
        names = {key: key.removeprefix("option.").removeprefix("serving.") for key in given}
        kept = {
            key: given[key]
            for key, name in names.items()
            if ALIASES.get(name, name) not in _OF_THE_SOURCE | _DEGREES
        }
        ours = {
            "option.load_format": FAST_LOADER,
            "option.tensor_parallel_degree": str(manifest.tensor_parallel),
            "option.pipeline_parallel_degree": str(manifest.pipeline_parallel),
        }
        # DJL reads this one key in its own case.
        return format_properties(
            ours | {key.replace("entrypoint", "entryPoint"): text for key, text in kept.items()}
        )


def _holds_only_leftovers(store: Store) -> bool:
    """Of a run that was killed during its very first write."""
    return all(entry.name.endswith(".partial") for entry in store.entries(8))
