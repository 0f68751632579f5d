"""From an adapter's location to its prepared form: fetch, read, fit to the base, write."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from lorahost.adapters.prepared import CODE_FILE, AdapterTensors, Preparation, write_prepared
from lorahost.adapters.sources.fetch import fetch_adapter
from lorahost.adapters.sources.file_names import GENERATION, POOLING, TEMPLATE, TOKENIZER
from lorahost.adapters.sources.linked_files import LinkedFiles
from lorahost.checkpoint.base_identity import BasePart
from lorahost.checkpoint.pooling.describe import describe_pooler
from lorahost.errors import about_adapter
from lorahost.preparer.convert.base_checkpoint import BaseCheckpoint
from lorahost.storage.folder import FolderStorage
from lorahost.storage.interfaces import disk_errors
from lorahost.tasks import Task

if TYPE_CHECKING:
    from torch import Tensor


def prepare_adapter(
    src: str, base: BaseCheckpoint, scratch: Path, *, max_size: int, label: str | None = None
) -> Preparation:
    """Fetches and prepares an adapter, inside `scratch`. Messages call it `label`, or else `src`."""
    with LinkedFiles() as links:
        folder = fetch_adapter(
            src, scratch, max_size=max_size, label=label, may_pool=base.task.pools, links=links
        )
        return prepare_fetched(folder, base, max_size=max_size, label=label or src)


def prepare_fetched(folder: Path, base: BaseCheckpoint, *, max_size: int, label: str) -> Preparation:
    """Prepares an adapter that `fetch_adapter` has copied, and writes it beside that folder."""
    depends_on: set[BasePart] = set()

    def read_weight(name: str) -> "Tensor | None":
        depends_on.add("weights")
        return base.read_weight(name)

    with about_adapter(label):
        preparation = _prepare(folder, replace(base, read_weight=read_weight), max_size)
    names = sorted(entry.name for entry in FolderStorage(folder).entries(1))
    # A server that generates never reads the other files, whether or not they were fetched.
    names = [name for name in names if base.task.pools or not (name in POOLING or "/" in name)]
    # These are kept only where they differ from the base's, so even their absence depends on it.
    if not (TOKENIZER | {TEMPLATE, GENERATION}).isdisjoint(names):
        depends_on.add("tokenizer")
    if base.task is Task.CLASSIFICATION or not POOLING.isdisjoint(names):
        depends_on.add("tokenizer")
        if base.pooler and base.pooler.tensors:
            depends_on.add("weights")
    source_hash = _hash_files(folder, names) if depends_on else None
    return replace(preparation, depends_on=tuple(sorted(depends_on)), source_hash=source_hash)


def _hash_files(folder: Path, names: list[str]) -> str:
    hasher = hashlib.sha256()
    for name in names:
        with disk_errors(f"The local copy of {name}"), (folder / name).open("rb") as file:
            hasher.update(name.encode() + hashlib.file_digest(file, "sha256").digest())
    return hasher.hexdigest()[:32]


def _prepare(folder: Path, base: BaseCheckpoint, max_size: int) -> Preparation:
    # Deferred, because they import torch and transformers.
    from lorahost.preparer.convert.adapter_pooler import adapter_pooler, pooler_files
    from lorahost.preparer.convert.fit_to_base import fit_to_base
    from lorahost.preparer.convert.tokenizer_files import tokenizer_files
    from lorahost.preparer.formats import read_adapter

    parsed = read_adapter(folder, base, max_size)
    parts, vocab_size = fit_to_base(parsed, base, max_size)
    files: dict[str, bytes] = {}
    if base.task.pools:
        pooler = adapter_pooler(folder, base, parsed)
        files = pooler_files(pooler, base)
        parsed.findings += describe_pooler(pooler.config) if files else [("Pooling", "the base's")]
    if not (parts or files):
        parsed.warnings.append(
            "Its weights are all zero or equal the base's, so they change nothing. Check that it was saved "
            "after training."
        )
    if not base.takes_images and (tower := [name for name in parts if not base.layout.modules[name].is_text]):
        parsed.warnings.append(
            f"Images are off, so its tensors for {len(tower)} layers outside the language model, such as "
            f"{min(tower)}, are dropped. Answers to text are exact. Set option.images=true to use them."
        )
    files |= tokenizer_files(folder, base.folder, vocab_size, parsed, pools=base.task.pools)
    if (folder / CODE_FILE).exists():
        with disk_errors(CODE_FILE):
            files[CODE_FILE] = (folder / CODE_FILE).read_bytes()
        parsed.note("Code", CODE_FILE)
    findings = [("Format", parsed.format), ("Kind", parsed.kind), *_describe(parts), *parsed.findings]
    prepared = write_prepared(
        folder.with_name("prepared.safetensors"),
        parts,
        base=base.layout.fingerprint,
        base_vocab_size=base.layout.vocab_size,
        vocab_size=vocab_size,
        files=files,
        task=base.task,
    )
    return Preparation(prepared, findings, parsed.warnings, scaling=parsed.scaling)


def _describe(parts: AdapterTensors) -> list[tuple[str, str]]:
    ranks = {own[part].shape[-2] for own in parts.values() for part in ("a", "gate_a") if part in own}
    leaves = sorted({name.rpartition(".")[2] for name in parts})
    rows = [("Ranks", ", ".join(map(str, sorted(ranks))))] if ranks else []
    return [*rows, ("Modules", f"{len(parts)}: {', '.join(leaves)}" if parts else "none")]
