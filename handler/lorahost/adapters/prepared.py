"""The prepared form: one safetensors file, fitted to a base model and named by its SHA-256.

A tensor is named `<module of the base>:<part>`. With W and c the base's weight and bias:

linear      y = output_scale * (W (x * input_scale) + b a x + c) + bias
            With `magnitude`: y = magnitude / row_norms(W + b a) * (W x + b a x) + c + bias
            a [r, in] and b [out, r], with the adapter's scaling multiplied into b.
embedding   row(t) = W[t] + b a[:, t]; a [r, base vocabulary], b [hidden, r]
head        logit(t) = W[t] x + b[t] a x; a [r, hidden], b [base vocabulary, r]
            Both: `rows` [k, hidden] at the ascending `row_ids` [k], or a whole `weight`
            [the adapter's vocabulary, hidden], are final: no low-rank term is added to them.
norm        `weight` and `norm_bias` replace the base's, in transformers' convention.
experts     gate_a and up_a [experts, r, hidden], gate_b and up_b [experts, intermediate, r],
            down_a [experts, r, intermediate], down_b [experts, hidden, r]
            Gate and up are the two halves of the outputs of `gate_up_proj`, whatever a model does with them.

Files that travel with the adapter, its own pooler among them, are byte tensors named `:<file name>`. Each
float tensor has the narrowest type that holds it exactly, so the file does not depend on the engine's type.
"""

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lorahost.adapter_features import Feature, feature_of
from lorahost.adapters.checksums import Checksums, FileHasher
from lorahost.adapters.prepared_file import write_hashed
from lorahost.adapters.scaling import Scaling
from lorahost.checkpoint.base_identity import BasePart
from lorahost.checkpoint.safetensors_io import SafetensorsHeader, read_header
from lorahost.errors import AdapterRefused, StorageError
from lorahost.storage.folder import FolderStorage
from lorahost.storage.interfaces import disk_errors
from lorahost.tasks import Task

if TYPE_CHECKING:
    from torch import Tensor

# Format 2 has `norm_bias`, and format 3 a `task`. A file is written in the oldest format that holds it, so
# that its digest stays the same.
FORMAT = 3
CODE_FILE = "model.py"
_PIECE_BYTES = 2**18

# module -> part -> tensor
AdapterTensors = dict[str, dict[str, "Tensor"]]


class Summary(BaseModel):
    """A prepared adapter's metadata: all that is needed to tell whether a server can run it."""

    model_config = ConfigDict(frozen=True)

    format: int = 1
    base: str
    rank: int
    features: tuple[Feature, ...]
    vocab_size: int
    replaced_rows: int
    peak: float
    peak_tensor: str
    # The task of the servers that it was prepared for.
    task: Task = Field(default=Task.GENERATION, exclude_if=lambda task: task is Task.GENERATION)


@dataclass(frozen=True)
class PreparedAdapter:
    """A prepared adapter's file on the local disk, with what its header says."""

    path: Path
    digest: str
    size: int
    summary: Summary
    files: tuple[str, ...]
    checksums: Checksums

    def header(self) -> SafetensorsHeader:
        return read_header(FolderStorage(self.path.parent, "the adapter cache"), self.path.name)

    def is_intact(self) -> bool:
        try:
            return open_prepared(self.path).digest == self.digest
        except StorageError:
            return False

    def read_file(self, name: str) -> bytes:
        span = self.header().tensors[f":{name}"]
        with disk_errors("The prepared adapter"), self.path.open("rb") as file:
            file.seek(span.offset)
            return file.read(span.size)


@dataclass(frozen=True)
class Preparation:
    """A newly prepared adapter, with what its owner should be told about it."""

    prepared: PreparedAdapter
    # What was found, converted and dropped, as rows of a table
    findings: list[tuple[str, str]]
    warnings: list[str]
    # As in `records.Version`.
    depends_on: tuple[BasePart, ...] = ()
    source_hash: str | None = None
    scaling: Scaling = None


def peak_of(tensor: "Tensor") -> float:
    """The largest magnitude, or NaN if there is one. A single pass, where `isfinite` alone takes four."""
    lowest, highest = tensor.aminmax() if tensor.numel() else (0, 0)
    return max(-float(lowest), float(highest))


def is_zero(tensor: "Tensor") -> bool:
    """Whether all its values are zero. It must have some, and the first nearly always tells."""
    return not (tensor.as_strided((), ()).item() or peak_of(tensor))


def write_prepared(
    path: Path,
    parts: AdapterTensors,
    *,
    base: str,
    base_vocab_size: int,
    vocab_size: int,
    files: Mapping[str, bytes],
    task: Task = Task.GENERATION,
) -> PreparedAdapter:
    """Writes the file. `base` is the layout's fingerprint. Empties `parts`, so that memory holds one copy."""
    import torch

    tensors: dict[str, Tensor] = {}
    features: set[Feature] = {Feature.TOKENS} if vocab_size != base_vocab_size else set()
    rank, rows, peak = 0, 0, (0.0, "")
    while parts:
        module, own = parts.popitem()
        for part, tensor in own.items():
            key = f"{module}:{part}"
            if tensor.is_floating_point():
                if not math.isfinite(largest := peak_of(tensor)):
                    raise AdapterRefused(
                        f"Once scaled, its values for {module} are not finite in float32. Check the scaling "
                        "in its config, or use an earlier checkpoint."
                    )
                tensor, peak = _narrowest(tensor, largest), max(peak, (largest, key))
            tensors[key] = tensor
            if part == "a" or part.endswith("_a"):
                rank = max(rank, tensor.shape[-2])
            elif feature := feature_of(part, tensor.ndim):
                features.add(feature)
                rows = max(rows, len(tensor) if part == "rows" else 0)
    for name, content in files.items():
        tensors[f":{name}"] = torch.frombuffer(bytearray(content or b"\n"), dtype=torch.uint8)
    summary = Summary(
        format=3 if task.pools else 2 if any(key.endswith(":norm_bias") for key in tensors) else 1,
        base=base,
        rank=rank,
        features=tuple(sorted(features)),
        vocab_size=vocab_size,
        replaced_rows=rows,
        peak=peak[0],
        peak_tensor=peak[1],
        task=task,
    )
    with disk_errors("The prepared adapter"):
        hasher = write_hashed(path, tensors, {"lorahost": summary.model_dump_json()})
        size = path.stat().st_size
    return PreparedAdapter(path, hasher.digest, size, summary, tuple(sorted(files)), hasher.checksums)


def open_prepared(path: Path) -> PreparedAdapter:
    header = read_header(FolderStorage(path.parent, "the adapter cache"), path.name)
    hasher = FileHasher(header.raw)
    with disk_errors("The prepared adapter"), path.open("rb") as file:
        file.seek(len(header.raw))
        hasher.update(iter(lambda: file.read(_PIECE_BYTES), b""))
        size = file.tell()
    try:
        summary = Summary.model_validate_json(header.metadata.get("lorahost", ""))
    except ValidationError:
        raise StorageError("The prepared adapter has no readable summary.") from None
    if summary.format > FORMAT:
        raise AdapterRefused(f"The adapter is stored in format {summary.format}. Upgrade lorahost.")
    files = tuple(sorted(key[1:] for key in header.tensors if key.startswith(":")))
    return PreparedAdapter(path, hasher.digest, size, summary, files, hasher.checksums)


def _narrowest(tensor: "Tensor", peak: float) -> "Tensor":
    import torch

    if tensor.dtype == torch.bfloat16:
        return tensor
    # The peak is one of its values, and nearly always has bits that the narrower types lack.
    bits = int.from_bytes(struct.pack("<f", peak), "little")
    for dtype, lacking in ((torch.bfloat16, 0xFFFF), (torch.float16, 0x1FFF)):
        if dtype == tensor.dtype:
            return tensor
        if not bits & lacking:
            wide = tensor.float()
            # Failing that, the first row nearly always tells.
            if all(torch.equal(part.to(dtype).float(), part) for part in (wide[:1], wide)):
                return wide.to(dtype)
    return tensor.float()
