"""Finds the one adapter at a location and copies the files that serving it needs."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import islice
from pathlib import Path, PurePosixPath

from lorahost.adapters.sources import file_names
from lorahost.adapters.sources.linked_files import LinkedFiles
from lorahost.checkpoint.pooling.file_names import MAX_MODULES
from lorahost.errors import AdapterRefused, MissingFile, StorageError, safe_repr
from lorahost.storage import FileEntry, Source, Storage, open_source
from lorahost.storage.archive import MAX_ENTRIES, SKIPPED_FACTOR, is_archive, unpack
from lorahost.storage.folder import FolderStorage
from lorahost.storage.interfaces import disk_errors
from lorahost.storage.locations import is_hub_id, normalise, open_parent
from lorahost.text import json_object

# mistral-finetune saves to checkpoints/checkpoint_N/consolidated.
MAX_DEPTH = 3

# The end of a file's name -> what to bring instead
_OTHER_ARTIFACTS = {
    ".gguf": "It holds a GGUF file: bring the PEFT folder that it was converted from.",
    ".engine": "It holds a TensorRT-LLM engine: bring the PEFT folder, or the two model.lora_*.npy files.",
    "rank0.safetensors": "It holds a TensorRT-LLM checkpoint: bring the PEFT folder.",
    ".nemo": "It holds a NeMo checkpoint: export it as a PEFT folder.",
    "adapters.npz": "It holds MLX's .npz form: save it as adapters.safetensors with a current mlx-lm.",
    "config.json": "It looks like a whole model: bring the adapter as PEFT saved it, before merging.",
}


def fetch_adapter(
    src: str,
    scratch: Path,
    *,
    max_size: int,
    label: str | None = None,
    fill_hub_cache: bool = False,
    may_pool: bool = True,
    links: LinkedFiles | None = None,
) -> Path:
    """A new folder inside `scratch` that holds the adapter's files and nothing else.

    `may_pool` is false for a server that generates, which has no use for labels or pooling files.
    With `links`, a local folder's safetensors are linked rather than copied.
    """
    label = label or src
    with disk_errors("The scratch folder"):
        work = Path(tempfile.mkdtemp(dir=scratch))
        target = work / "adapter"
        target.mkdir()
    try:
        location = normalise(src)
        is_packed = is_archive(location) and not os.path.isdir(location)
        source = None if is_packed else open_source(src, at_start_up=fill_hub_cache)
    except StorageError as error:
        raise type(error)(str(error).replace(safe_repr(src), safe_repr(label))) from None

    if source is None:
        _copy_from_archive(_local_archive(location, work, label, max_size), target, label, max_size, may_pool)
    else:
        source.label = label
        _copy_from_source(source, target, max_size, may_pool, fill_hub_cache, links)
    # Again, because the hub may list a file without its size.
    copied = sorted(FolderStorage(target, label).entries(1))
    _check_sizes(copied, label, max_size)
    _refuse_pointers(target, copied, label)
    return target


def module_entries(source: Source, top: str) -> list[FileEntry]:
    """The files of sentence-transformers' modules in the folder `top`, which is empty or ends in a slash."""
    if isinstance(source, Storage):
        # By folder, as listing S3 one level down would list all the checkpoints of a training run.
        inside = source.child(top.removesuffix("/"), source.label) if top else source
        found: Iterable[FileEntry] = (
            entry._replace(name=f"{top}{folder}/{entry.name}")
            for folder in islice(filter(file_names.is_module_folder, inside.folders()), MAX_MODULES)
            for entry in islice(inside.child(folder, source.label).entries(0), MAX_ENTRIES)
        )
    else:
        found = source.entries(top.count("/") + 1)
    return [entry for entry in found if _is_module_file(entry.name, top)]


def _is_module_file(name: str, top: str) -> bool:
    return name.startswith(top) and file_names.is_module_file(name.removeprefix(top))


def _copy_from_source(
    source: Source,
    target: Path,
    max_size: int,
    may_pool: bool,
    fill_hub_cache: bool,
    links: LinkedFiles | None,
) -> None:
    listed = _list(source)
    top, names = _choose(listed, source.label)

    def copy(entries: list[FileEntry]) -> None:
        for entry in entries:
            if fill_hub_cache:
                source.local_file(entry)
            place = _place_of(entry.name, top, target)
            if links and isinstance(source, FolderStorage) and place.suffix == ".safetensors":
                links.link(source, entry, place)
            else:
                source.download(entry, place)

    chosen = [listed[name] for name in names]
    _check_sizes(chosen, source.label, max_size)
    copy(chosen)
    if may_pool and not _generates(target):
        further = [listed[top + name] for name in sorted(file_names.POOLING) if top + name in listed]
        further += module_entries(source, top)
        _check_sizes(chosen + further, source.label, max_size)
        copy(further)


def _copy_from_archive(archive: Path, target: Path, label: str, max_size: int, may_pool: bool) -> None:
    unpacked, members = target.with_name("unpacked"), []

    def wanted(member: str) -> bool:
        members.append(member)
        name = PurePosixPath(member).name
        return _is_visible(member) and (name in file_names.ALL or file_names.is_indexed_file(name))

    def move(names: Collection[str]) -> None:
        with disk_errors(f"The unpacked copy of {label}"):
            for name in names:
                (unpacked / name).rename(_place_of(name, top, target))

    unpack(archive, unpacked, label, wanted, max_size)
    top, names = _choose(members, label)
    move(names)
    beside = {top + name for name in file_names.POOLING}
    further = {name for name in members if name in beside or _is_module_file(name, top)}
    if further and may_pool and not _generates(target):
        unpack(archive, unpacked, label, further.__contains__, max_size)
        move(further)


def _place_of(name: str, top: str, target: Path) -> Path:
    path = target / name.removeprefix(top)
    with disk_errors("The scratch folder"):
        path.parent.mkdir(exist_ok=True)
    return path


def _generates(folder: Path) -> bool:
    """Whether the adapter is surely for generating text. A damaged config is refused where it is parsed."""
    path = folder / file_names.PEFT.config
    if not path.exists():
        return True
    with disk_errors(f"The local copy of {path.name}"), path.open("rb") as file:
        try:
            return json_object(file.read(file_names.size_limit(path.name))).get("task_type") == "CAUSAL_LM"
        except ValueError:
            return True


def _list(source: Source) -> dict[str, FileEntry]:
    """Looks further down only if the top holds no adapter, as a training run's folder can be huge."""
    for depth in (0, MAX_DEPTH):
        listed = {entry.name: entry for entry in islice(source.entries(depth), MAX_ENTRIES + 1)}
        if len(listed) > MAX_ENTRIES:
            raise StorageError(
                f"{source.label} holds more than {MAX_ENTRIES:,} files. Name the adapter's own folder."
            )
        if listed.keys() & file_names.MARKERS:
            break
    return listed


def _local_archive(location: str, work: Path, label: str, max_size: int) -> Path:
    storage, name = open_parent(location)
    storage.label = label
    entry = None if is_hub_id(location) else storage.stat(name)
    if entry is None:
        raise MissingFile(f"{label} does not exist.")
    if entry.size > SKIPPED_FACTOR * max_size:
        raise _too_large(label, entry.size, max_size)
    archive = Path(location)
    if not isinstance(storage, FolderStorage):
        archive = work / "archive"
        storage.download(entry, archive)
    return archive


def _is_visible(name: str) -> bool:
    """Whether a file is neither hidden nor too deep. `..` passes, so that unpacking refuses it by name."""
    parts = name.split("/")
    is_litter = any(part == "__MACOSX" or (part.startswith(".") and part != "..") for part in parts)
    return len(parts) <= MAX_DEPTH + 1 and not is_litter


def _choose(names: Collection[str], label: str) -> tuple[str, list[str]]:
    """The adapter's folder, as the start of its files' names, and the files that any task needs."""
    folders: dict[PurePosixPath, set[str]] = defaultdict(set)
    for path in map(PurePosixPath, filter(_is_visible, names)):
        folders[path.parent].add(path.name)
    candidates = sorted(folder for folder, files in folders.items() if files & file_names.MARKERS)
    if not candidates:
        hints = (hint for end, hint in _OTHER_ARTIFACTS.items() if any(n.endswith(end) for n in names))
        usual = "Name the folder that holds adapter_config.json and adapter_model.safetensors."
        raise AdapterRefused(f"{label} holds no adapter. {next(hints, usual)}")
    top = candidates[0]
    if not all(folder.is_relative_to(top) for folder in candidates):
        listing = ", ".join(safe_repr(str(folder)) for folder in candidates[:10])
        raise AdapterRefused(
            f"{label} holds {len(candidates)} adapters: {listing}. Name one of them, or pack only one."
        )
    pair = file_names.find_pair(folders[top], label)
    others = folders[top] & file_names.COMPANIONS
    if pair == file_names.PEFT_INDEXED:
        others |= set(filter(file_names.is_indexed_file, folders[top]))
    prefix = f"{top}/" if top.parts else ""
    return prefix, [prefix + name for name in (*pair, *sorted(others))]


def _check_sizes(entries: list[FileEntry], label: str, max_size: int) -> None:
    if (total := sum(entry.size for entry in entries)) > max_size:
        raise _too_large(label, total, max_size)
    for entry in entries:
        name = PurePosixPath(entry.name).name
        if entry.size > (limit := file_names.size_limit(name) or max_size):
            raise AdapterRefused(
                f"{name} in {label} has {entry.size:,} bytes, and such a file may have {limit:,}. "
                "Check that it is the right file."
            )


def _too_large(label: str, size: int, max_size: int) -> AdapterRefused:
    return AdapterRefused(
        f"{label} has {size:,} bytes, more than option.max_adapter_size={max_size} allows. Raise that option."
    )


def _refuse_pointers(folder: Path, entries: list[FileEntry], label: str) -> None:
    for name in (entry.name for entry in entries):
        with disk_errors(f"The local copy of {name}"), (folder / name).open("rb") as file:
            if b"version https://git-lfs" in file.read(32):
                raise AdapterRefused(
                    f"{name} in {label} is a Git LFS pointer, not the file itself. Run `git lfs pull`."
                )
