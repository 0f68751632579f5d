"""Finds a model's files wherever they are, and lays out the local folder that vLLM is given."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from lorahost.checkpoint.manifest import MANIFEST, MAX_MANIFEST_BYTES, Manifest, parse_manifest
from lorahost.checkpoint.model_config import normalize_config, parse_config
from lorahost.checkpoint.model_task import MODULES_FILE, task_of
from lorahost.checkpoint.safetensors_io import SafetensorsHeader, read_header
from lorahost.checkpoint.stream_plan import WeightsFile
from lorahost.errors import CheckpointError, SettingsError, StorageError, safe_repr
from lorahost.settings import FAST_LOADER, Settings
from lorahost.storage import FileEntry, Source, Storage, open_source, open_storage
from lorahost.storage.folder import FolderStorage
from lorahost.storage.interfaces import disk_errors
from lorahost.tasks import Task
from lorahost.text import decode, json_object

# The formats that lorahost chooses a loader for. Any other goes to vLLM with all the model's files.
OWN_FORMATS = ("auto", "hf", "safetensors", "runai_streamer", FAST_LOADER)
UNFINISHED = "shards/unfinished.json"
# Beside the chunks of a model that embeds or classifies: the tensors that the engine does not hold.
HEAD_FILE = "head.safetensors"

_MAX_SMALL_FILE = 128 * 2**20
_WEIGHTS = (
    ".safetensors",
    ".bin",
    ".pt",
    ".pth",
    ".gguf",
    ".h5",
    ".msgpack",
    ".onnx",
    ".ckpt",
    ".index.json",
)
_AWS_FOLDER = "sagemaker-fast-model-loader"


@dataclass(frozen=True)
class ModelFiles:
    """A base model's config and the list of its files, which may still be in S3 or on the hub."""

    source: Source
    config: dict[str, Any]
    small_files: list[FileEntry]
    weight_files: list[FileEntry]
    manifest: Manifest | None = None
    chunks: Storage | None = None
    # AWS's own sharded artifact, which only AWS's loader reads.
    made_by_aws: bool = False
    task: Task = Task.GENERATION

    @property
    def weight_bytes(self) -> int:
        return self.manifest.size if self.manifest else sum(entry.size for entry in self.weight_files)

    @property
    def safetensors(self) -> list[str]:
        return [entry.name for entry in self.weight_files if entry.name.endswith(".safetensors")]

    @property
    def streamed_from(self) -> Storage | None:
        """The S3 prefix, if the weights are safetensors files there."""
        if (
            isinstance(self.source, Storage)
            and not isinstance(self.source, FolderStorage)
            and self.safetensors
        ):
            return self.source
        return None

    @cached_property
    def headers(self) -> dict[str, SafetensorsHeader]:
        """The header of each safetensors file, for a model in a folder or in S3."""
        storage = self.source
        if not isinstance(storage, Storage):
            return {}
        with ThreadPoolExecutor(16) as pool:
            headers = pool.map(lambda name: read_header(storage, name), self.safetensors)
            return dict(zip(self.safetensors, headers, strict=True))

    def files_to_stream(self, staged: Path) -> list[WeightsFile]:
        """The safetensors files. Those in S3 are held to the versions that were listed."""
        versions = {entry.name: entry.version for entry in self.weight_files if self.streamed_from}
        headers = self.headers or {
            name: read_header(FolderStorage(staged), name) for name in self.safetensors
        }
        return [WeightsFile(name, versions.get(name), header.tensors) for name, header in headers.items()]

    def stage(self, folder: Path, *, stream: bool = True) -> None:
        """Links or downloads into `folder`. Streamed files are represented by their headers alone."""
        with disk_errors(f"The working folder {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
            streamed = self.headers if stream and self.streamed_from else {}
            for name, header in streamed.items():
                (folder / name).write_bytes(header.raw)
            entries = [entry for entry in self.small_files + self.weight_files if entry.name not in streamed]
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(lambda entry: self._place(entry, folder / entry.name), entries))
            (folder / "config.json").write_text(json.dumps(normalize_config(self.config), indent=2))

    def _place(self, entry: FileEntry, target: Path) -> None:
        target.parent.mkdir(exist_ok=True)
        if local := self.source.local_file(entry):
            target.symlink_to(local)
        else:
            self.source.download(entry, target)
        if target.suffix in (".json", ".jinja"):
            _save_as_plain_utf8(target)


def _save_as_plain_utf8(path: Path) -> None:
    """Replaces a staged file that has a byte-order mark or is UTF-16, as transformers reads neither."""
    data = path.read_bytes()
    if json.detect_encoding(data) != "utf-8":
        # It may be a link to the user's file, which must stay as it is.
        path.unlink()
        try:
            path.write_text(decode(data), encoding="utf-8")
        except UnicodeDecodeError as error:
            raise CheckpointError(f"{path.name} is not Unicode text ({error}). Save it as UTF-8.") from None


def open_model(settings: Settings) -> ModelFiles:
    try:
        source = open_source(settings.model_source, settings.revision, at_start_up=True)
        entries = {entry.name: entry for entry in source.entries(0) if not entry.name.startswith(".")}
    except StorageError as error:
        if settings.model_id is None:
            raise SettingsError(f"{error} Name a model folder, or set option.model_id.") from None
        raise SettingsError(f"option.model_id: {error}") from None
    if "config.json" not in entries:
        _refuse_unfinished(source)
        kind = " It holds an adapter, which belongs in adapters/." if "adapter_config.json" in entries else ""
        raise CheckpointError(
            f"{source.label} has no config.json.{kind} Point option.model_id at a Hugging Face model: "
            "a folder, an s3:// prefix or a hub id."
        )
    config = parse_config(_read(source, entries.pop("config.json")))
    task = task_of(settings, config, entries)
    if task.pools and settings.load_format not in OWN_FORMATS:
        raise SettingsError(f"option.load_format={settings.load_format} cannot serve {task}. Remove it.")
    model = _with_weights(settings, source, config, entries)
    pooling_files = _pooling_files(model, entries) if task.pools else []
    return replace(model, task=task, small_files=model.small_files + pooling_files)


def _pooling_files(model: ModelFiles, entries: dict[str, FileEntry]) -> list[FileEntry]:
    """The files in the folders of sentence-transformers' modules, and a sharded model's head."""
    files = [entries[HEAD_FILE]] if model.manifest and HEAD_FILE in entries else []
    if MODULES_FILE not in entries:
        return files
    try:
        folders = {module["path"] for module in json.loads(_read(model.source, entries[MODULES_FILE]))}
    except (ValueError, KeyError, TypeError, RecursionError):
        raise CheckpointError(f"{MODULES_FILE} in {model.source.label} is damaged. Copy it again.") from None
    in_folders = (entry for entry in model.source.entries(1) if "/" in entry.name)
    return files + [entry for entry in in_folders if entry.name.partition("/")[0] in folders]


def _with_weights(
    settings: Settings, source: Source, config: dict[str, Any], entries: dict[str, FileEntry]
) -> ModelFiles:
    if settings.load_format not in OWN_FORMATS:
        return ModelFiles(source, config, list(entries.values()), [])

    # With Mistral's params.json beside it, vLLM would read that in place of config.json.
    small = [
        entry
        for name, entry in entries.items()
        if not name.endswith(_WEIGHTS) and name != "params.json" and entry.size <= _MAX_SMALL_FILE
    ]
    storage = source if isinstance(source, Storage) else None
    chunks = open_storage(settings.chunks_uri) if settings.chunks_uri else storage
    if chunks and (data := chunks.read(MANIFEST, MAX_MANIFEST_BYTES)) is not None:
        return ModelFiles(source, config, small, [], parse_manifest(data), chunks)
    _refuse_unfinished(chunks or source)
    weights = _choose_weights(source, entries)
    if weights and settings.load_format != FAST_LOADER:
        return ModelFiles(source, config, small, weights)
    if chunks and any(name.startswith(_AWS_FOLDER) for name in [*entries, *chunks.folders()]):
        return ModelFiles(source, config, small, [], made_by_aws=True)
    raise _no_weights(settings, chunks or source, has_plain_weights=bool(weights))


def _refuse_unfinished(where: Source) -> None:
    if isinstance(where, Storage) and where.stat(UNFINISHED):
        raise CheckpointError(f"Sharding into {where.label} did not finish. Run `lorahost shard` again.")


def _no_weights(settings: Settings, where: Source, *, has_plain_weights: bool) -> CheckpointError:
    if settings.load_format != FAST_LOADER and not settings.chunks_uri:
        return CheckpointError(f"{where.label} has no weights: no .safetensors, .bin or {MANIFEST}.")
    otherwise = (
        "or remove option.load_format to load the model unsharded"
        if has_plain_weights
        else "or set SM_FAST_MODEL_LOADER_S3_URI to the prefix that holds shards/"
    )
    return CheckpointError(
        f"option.load_format={FAST_LOADER} needs {MANIFEST}, and {where.label} has none. "
        f"Run `lorahost shard SOURCE DEST --tensor-parallel-degree N`, {otherwise}."
    )


def _choose_weights(source: Source, entries: dict[str, FileEntry]) -> list[FileEntry]:
    for stem, suffix in (("model", ".safetensors"), ("pytorch_model", ".bin")):
        index = entries.get(f"{stem}{suffix}.index.json")
        present = [name for name in sorted(entries) if name.startswith(stem) and name.endswith(suffix)]
        if f"{stem}{suffix}" in entries:
            return [entries[f"{stem}{suffix}"]]
        if index and (present or suffix == ".bin"):
            try:
                names = sorted(set(json_object(_read(source, index))["weight_map"].values()))
            except (ValueError, KeyError, AttributeError, TypeError):
                raise CheckpointError(f"{index.name} is damaged. Copy it again.") from None
            for name in names:
                if name not in entries:
                    raise CheckpointError(
                        f"{index.name} lists {safe_repr(name)}, which {source.label} lacks."
                    )
            return [entries[name] for name in names]
        if present:
            return [entries[name] for name in present]
    others = (name for name in sorted(entries) if not name.startswith(("adapter", "consolidated")))
    return [entries[name] for name in others if name.endswith(".safetensors")]


def _read(source: Source, entry: FileEntry) -> bytes:
    if entry.size > _MAX_SMALL_FILE:
        raise CheckpointError(f"{entry.name} in {source.label} is over 128 MiB, so it is not that file.")
    if local := source.local_file(entry):
        with disk_errors(f"{entry.name} in {source.label}"):
            return local.read_bytes()
    with tempfile.NamedTemporaryFile() as copy:
        source.download(entry, Path(copy.name))
        return copy.read()
