"""The folder or prefix that `lorahost shard` writes to."""

import json
import logging
import re
from pathlib import Path
from typing import Any

from lorahost.adapters.sources.discovery import FOLDER
from lorahost.checkpoint.manifest import MANIFEST, Manifest
from lorahost.checkpoint.model_files import HEAD_FILE, UNFINISHED, ModelFiles
from lorahost.commands.shard_carry_over import CODE_FILES, carried_over, is_code, may_copy, may_hold_keys
from lorahost.errors import StorageError
from lorahost.settings import FAST_LOADER, Settings
from lorahost.settings.loading import read_properties_file
from lorahost.settings.properties import FILE_NAME, MAX_BYTES, format_properties
from lorahost.storage import Storage, open_storage
from lorahost.storage.folder import FolderStorage
from lorahost.storage.locations import is_within

log = logging.getLogger(__name__)

_CHUNK = re.compile(r"pp\d+-tp\d+/\d+\.chunk")
_DEEPEST_ADAPTER_FILE = 5


class ShardWriter:
    """A writer of the sharded model's folder, which looks unfinished from `begin` until `finish`."""

    def __init__(self, dest: str, model: ModelFiles, *, overwrite: bool) -> None:
        # A bare relative name is a folder here, never a hub id.
        self.storage = open_storage(dest if "://" in dest else str(Path(dest).expanduser().absolute()), dest)
        self._model = model
        source = model.source
        if isinstance(source, Storage) and is_within(source.location, self.storage.location):
            raise StorageError(f"{dest} holds the source model. Name another DEST.")
        occupied = any(self.storage.entries(0)) or self.storage.folders()
        is_rerun = self.storage.stat(UNFINISHED) and not self.storage.stat(MANIFEST)
        if occupied and not (overwrite or is_rerun or _holds_only_leftovers(self.storage)):
            raise StorageError(f"{dest} is not empty. Name a new DEST, or add --overwrite to write into it.")

    def begin(self) -> None:
        self.storage.write(UNFINISHED, b'{"note": "lorahost shard is writing here, or was interrupted"}\n')
        self.storage.delete(MANIFEST)
        for entry in list(self.storage.child("shards").entries(1)):
            if _CHUNK.fullmatch(entry.name) or entry.name.endswith(".partial"):
                self.storage.delete(f"shards/{entry.name}")

    def finish(self, settings: Settings, staged: Path, config: dict[str, Any], manifest: Manifest) -> None:
        """Writes all that goes beside the chunks, and then the manifest."""
        own_folder, source = FolderStorage(settings.folder), self._model.source
        is_trusted = settings.trust_remote_code or settings.model_id is None
        names = (entry.name for entry in self._model.small_files)
        files = {name: staged / name for name in names if may_copy(name, is_trusted=is_trusted)}
        files |= {name: settings.folder / name for name in CODE_FILES if own_folder.stat(name)}
        if self._model.task.pools:
            files[HEAD_FILE] = staged / HEAD_FILE
        for name, path in files.items():
            self.storage.upload(name, path)
        for entry in self.storage.entries(0):
            if is_code(entry.name) and entry.name not in files:
                log.warning(
                    "%s was there before, and stays. Remove it unless you trust it.",
                    self.storage.describe(entry.name),
                )
        self.storage.write("config.json", json.dumps(config, indent=2).encode())

        properties = carried_over(read_properties_file(settings.folder), is_trusted=True)
        if isinstance(source, Storage) and settings.model_id is not None:
            self._copy_adapters(source, staged.parent)
            properties = carried_over(source.read(FILE_NAME, MAX_BYTES), is_trusted=is_trusted) | properties
        self._copy_adapters(own_folder, staged.parent)
        if settings.images:
            properties["option.images"] = "true"
        if settings.task or self._model.task.pools:
            properties["option.task"] = self._model.task
        self.storage.write(FILE_NAME, format_properties(_properties_of(manifest) | properties))
        self.storage.write(MANIFEST, manifest.model_dump_json().encode())
        self.storage.delete(UNFINISHED)

    def _copy_adapters(self, home: Storage, scratch: Path) -> None:
        adapters = home.child(FOLDER)
        for entry in list(adapters.entries(_DEEPEST_ADAPTER_FILE)):
            if not may_hold_keys(entry.name):
                local = adapters.local_file(entry)
                if local is None:
                    adapters.download(entry, local := scratch / "copy")
                self.storage.upload(f"{FOLDER}/{entry.name}", local)


def _properties_of(manifest: Manifest) -> dict[str, str]:
    return {
        "option.load_format": FAST_LOADER,
        "option.tensor_parallel_degree": str(manifest.tensor_parallel),
        "option.pipeline_parallel_degree": str(manifest.pipeline_parallel),
    }


def _holds_only_leftovers(storage: Storage) -> bool:
    """Whether all that is there was left by a run that was killed during its very first write."""
    return all(entry.name.endswith(".partial") for entry in storage.entries(8))
