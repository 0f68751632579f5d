"""Where adapters are, learnt from listings alone: at start-up, in the store, and within allowed sources."""

import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from lorahost.adapters import file_names
from lorahost.adapters.records import UPLOAD, is_name
from lorahost.errors import Forbidden, MissingFile, SettingsError, StorageError, shown
from lorahost.settings import Settings
from lorahost.storage import Entry, Source, Store, open_source, open_store
from lorahost.storage.archive import MAX_ENTRIES, SUFFIXES, is_archive
from lorahost.storage.base import is_safe_name
from lorahost.storage.folder import FolderStore
from lorahost.storage.locations import is_hub_id, is_within, normalise, open_parent

FOLDER = "adapters"
_STORE_ARCHIVE = ".tar.gz"


class Found(NamedTuple):
    src: str
    # Equal for as long as the adapter is unchanged.
    files: tuple[Entry, ...]


def start_up_adapters(settings: Settings, model_source: Source) -> dict[str, str]:
    """Name -> src, from adapters/ in the model folder and beside the model, and option.lora_adapters."""
    stores = [FolderStore(settings.folder), *([model_source] if isinstance(model_source, Store) else [])]
    listed = []
    for store in {normalise(store.location): store.child(FOLDER) for store in stores}.values():
        archives = [entry.name for entry in store.entries(0) if is_archive(entry.name)]
        for entry in store.folders() + archives:
            if not entry.startswith((".", "__")):
                suffix = (
                    next(end for end in SUFFIXES if entry.lower().endswith(end)) if entry in archives else ""
                )
                listed.append((entry[: len(entry) - len(suffix)], f"{store.location}/{entry}"))
    for name, src in settings.lora_adapters:
        inside = settings.folder / src
        listed.append((name, str(inside) if "://" not in src and os.path.exists(inside) else src))
    sources: dict[str, str] = {}
    for name, src in listed:
        if not is_name(name) or name in base_names(settings):
            raise SettingsError(f"{shown(name)} cannot name the adapter at {src}. Rename it.")
        if normalise(sources.setdefault(name, src)) != normalise(src):
            raise SettingsError(
                f"Two adapters are named {shown(name)}: {sources[name]} and {src}. Rename one."
            )
    return sources


def base_names(settings: Settings) -> set[str]:
    named = {settings.served_model_name, settings.model_id or "", settings.model_source, str(settings.folder)}
    return {"", "lmi", "tgi", *named}


def find_in_store(location: str, name: str) -> Found | None:
    """`<name>/` with the adapter at its top, else `<name>.tar.gz`. A folder of other names is not a match."""
    hidden = any(part.startswith(".") or len(part.encode()) > 240 for part in name.split("/"))
    if hidden or is_archive(name) or not is_safe_name(name):
        return None
    store = open_store(location, "the adapter store")
    folder = store.child(name)
    if files := _adapter_files(folder, depth=0):
        return Found(folder.location, files)
    archive = store.stat(name + _STORE_ARCHIVE)
    return Found(folder.location + _STORE_ARCHIVE, (archive,)) if archive else None


def find_at(location: str) -> Found | None:
    """`location` is normalised."""
    with suppress(MissingFile):
        if is_archive(location) and not is_hub_id(location):
            parent, name = open_parent(location)
            archive = parent.stat(name)
            return Found(location, (archive,)) if archive else None
        if files := _adapter_files(open_source(location), depth=2):
            return Found(location, files)
    return None


def allowed_source(src: str, prefixes: Sequence[str] | None) -> str:
    """The spelling that was checked, which is the one to open."""
    if prefixes is None:
        return src
    if src == UPLOAD and UPLOAD in prefixes:
        return src
    with suppress(StorageError):
        if any(is_within(src, prefix) for prefix in prefixes if prefix != UPLOAD):
            return normalise(src)
    raise Forbidden(
        f"{shown(src)} is not within option.adapter_sources. Use a source that it lists, or add this one."
    )


def _adapter_files(source: Source, depth: int) -> tuple[Entry, ...]:
    entries = [(entry.name.rpartition("/")[2], entry) for entry in islice(source.entries(depth), MAX_ENTRIES)]
    if not any(name in file_names.MARKERS for name, _ in entries):
        return ()
    return tuple(sorted(entry for name, entry in entries if name in file_names.ALL))
