"""Where adapters are, learnt from listings alone: at start-up, in the store, and within allowed sources."""

import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from lorahost.adapters.records import UPLOAD, is_name
from lorahost.adapters.sources import file_names
from lorahost.adapters.sources.fetch import MAX_DEPTH, module_entries
from lorahost.checkpoint.model_task import MODULES_FILE
from lorahost.errors import Forbidden, MissingFile, SettingsError, StorageError, safe_repr
from lorahost.settings import Settings
from lorahost.storage import FileEntry, Source, Storage, open_source, open_storage
from lorahost.storage.archive import MAX_ENTRIES, SUFFIXES, is_archive
from lorahost.storage.folder import FolderStorage
from lorahost.storage.interfaces import is_safe_name
from lorahost.storage.locations import is_hub_id, is_within, normalise, open_parent

FOLDER = "adapters"
_STORE_ARCHIVE = ".tar.gz"
# Names with more slashes can be called but are not listed, so that a loop of links in a folder ends.
_DEEPEST_IN_STORE = 8


class AdapterListing(NamedTuple):
    """An adapter's location, and its files as a listing shows them."""

    src: str
    # Equal for as long as the adapter is unchanged.
    files: tuple[FileEntry, ...]


def start_up_adapters(settings: Settings, model_source: Source) -> dict[str, str]:
    """The source of each adapter in an adapters/ folder or in option.lora_adapters, by name."""
    storages = [
        FolderStorage(settings.folder),
        *([model_source] if isinstance(model_source, Storage) else []),
    ]
    listed = []
    for storage in {normalise(storage.location): storage.child(FOLDER) for storage in storages}.values():
        archives = [entry.name for entry in storage.entries(0) if is_archive(entry.name)]
        for entry in storage.folders() + archives:
            if not entry.startswith((".", "__")):
                suffix = (
                    next(end for end in SUFFIXES if entry.lower().endswith(end)) if entry in archives else ""
                )
                listed.append((entry[: len(entry) - len(suffix)], f"{storage.location}/{entry}"))
    for name, src in settings.lora_adapters:
        inside = settings.folder / src
        listed.append((name, str(inside) if "://" not in src and os.path.exists(inside) else src))
    sources: dict[str, str] = {}
    for name, src in listed:
        if not is_name(name) or name in base_names(settings):
            raise SettingsError(f"{safe_repr(name)} cannot name the adapter at {src}. Rename it.")
        if normalise(sources.setdefault(name, src)) != normalise(src):
            raise SettingsError(
                f"Two adapters are named {safe_repr(name)}: {sources[name]} and {src}. Rename one."
            )
    return sources


def base_names(settings: Settings) -> set[str]:
    named = {settings.served_model_name, settings.model_id or "", settings.model_source, str(settings.folder)}
    return {"", "lmi", "tgi", settings.folder_name or "", *settings.other_model_names, *named}


def find_in_store(location: str, name: str) -> AdapterListing | None:
    """Lists a name in the adapter store: `<name>/` with the files at its top, else `<name>.tar.gz`."""
    if not _may_be_in_store(name):
        return None
    storage = open_storage(location, "the adapter store")
    folder = storage.child(name)
    if files := _adapter_files(folder, depth=0):
        return AdapterListing(folder.location, files)
    archive = storage.stat(name + _STORE_ARCHIVE)
    return AdapterListing(folder.location + _STORE_ARCHIVE, (archive,)) if archive else None


def names_in_store(location: str) -> list[str]:
    """Every name that `find_in_store` finds, in order. It lists all of the store's files."""
    names = set()
    for entry in open_storage(location, "the adapter store").entries(_DEEPEST_IN_STORE):
        folder, _, file = entry.name.rpartition("/")
        if file in file_names.MARKERS:
            names.add(folder)
        elif file.endswith(_STORE_ARCHIVE):
            names.add(entry.name.removesuffix(_STORE_ARCHIVE))
    return sorted(name for name in names if is_name(name) and _may_be_in_store(name))


def _may_be_in_store(name: str) -> bool:
    hidden = any(part.startswith(".") or len(part.encode()) > 240 for part in name.split("/"))
    return not hidden and not is_archive(name) and is_safe_name(name)


def find_at(location: str, label: str | None = None) -> AdapterListing | None:
    """Lists the adapter at a normalised location, if there is one. Messages call it `label`."""
    with suppress(MissingFile):
        if is_archive(location) and not is_hub_id(location):
            parent, name = open_parent(location)
            parent.label = label or parent.label
            archive = parent.stat(name)
            return AdapterListing(location, (archive,)) if archive else None
        source = open_source(location)
        source.label = label or source.label
        if files := _adapter_files(source, depth=MAX_DEPTH):
            return AdapterListing(location, files)
    return None


def allowed_source(src: str, prefixes: Sequence[str] | None) -> str:
    """Refuses a source outside `prefixes`. Returns the spelling that was checked, to be opened."""
    if prefixes is None:
        return src
    if src == UPLOAD and UPLOAD in prefixes:
        return src
    with suppress(StorageError):
        if any(is_within(src, prefix) for prefix in prefixes if prefix != UPLOAD):
            return normalise(src)
    raise Forbidden(
        f"{safe_repr(src)} is not within option.adapter_sources. Use a source that it lists, or add this one."
    )


def _adapter_files(source: Source, depth: int) -> tuple[FileEntry, ...]:
    entries = [(entry.name.rpartition("/")[2], entry) for entry in islice(source.entries(depth), MAX_ENTRIES)]
    if not any(name in file_names.MARKERS for name, _ in entries):
        return ()
    known = file_names.ALL | file_names.POOLING
    files = [entry for name, entry in entries if name in known or file_names.is_indexed_file(name)]
    # The adapter is the uppermost, and any others are its checkpoints.
    folders = (entry.name.removesuffix(name) for name, entry in entries if name in file_names.MARKERS)
    top = min(folders, key=len)
    if any(entry.name == top + MODULES_FILE for entry in files):
        files += module_entries(source, top)
    return tuple(sorted(set(files)))
