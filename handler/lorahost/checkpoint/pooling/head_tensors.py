"""The tensors of a checkpoint that lie outside its backbone, and so outside the engine."""

import zipfile
from pathlib import Path
from typing import TYPE_CHECKING

from lorahost.checkpoint.model_files import HEAD_FILE, ModelFiles
from lorahost.checkpoint.safetensors_io import read_header, read_tensor
from lorahost.storage.folder import FolderStorage

if TYPE_CHECKING:
    from torch import Tensor

# What transformers' classes with a head call their backbone, where that is an encoder.
ENCODER_PREFIXES = ("bert", "roberta", "model")
# The outermost modules of the heads that classify.
_HEADS = ("pooler", "classifier", "score", "head")


def head_name(stored: str) -> str | None:
    """A tensor's name without the backbone's prefix, such as `pooler.dense.bias`, if it is of a head."""
    first, _, rest = stored.partition(".")
    name = rest if first in ENCODER_PREFIXES else stored
    return name if name.partition(".")[0] in _HEADS else None


def read_head_tensors(model: ModelFiles, staged: Path) -> dict[str, "Tensor"]:
    """By `head_name`, in their stored type. A sharded model has them in a file beside its chunks."""
    import torch

    storage = model.streamed_from or FolderStorage(staged, "the base model")
    files = [HEAD_FILE] if model.manifest and (staged / HEAD_FILE).exists() else model.safetensors
    tensors = {}
    for file in files:
        for stored, span in (model.headers.get(file) or read_header(storage, file)).tensors.items():
            if name := head_name(stored):
                tensors[name] = read_tensor(storage, file, span)
    for entry in () if files else model.weight_files:
        path = staged / entry.name
        # Mapped, so that only these tensors are read. torch cannot do that for its oldest format.
        loaded = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        tensors |= {name: tensor.clone() for key, tensor in loaded.items() if (name := head_name(key))}
    return tensors
