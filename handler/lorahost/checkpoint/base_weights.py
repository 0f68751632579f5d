"""Single parameters of the base model by their transformers names, from files or from chunks."""

import zipfile
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path

import torch

from lorahost.checkpoint.chunks import read_chunk
from lorahost.checkpoint.layout import Layout
from lorahost.checkpoint.manifest import Manifest, RankManifest, chunk_name
from lorahost.checkpoint.model_files import ModelFiles
from lorahost.checkpoint.safetensors_io import TensorSpan, bytes_of, read_header, read_tensor
from lorahost.storage import Storage
from lorahost.storage.folder import FolderStorage

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class BaseWeights:
    """A reader of the base's parameters, one at a time."""

    def __init__(self, model: ModelFiles, staged: Path, layout: Layout) -> None:
        self._model = model
        self._staged = staged
        self._layout = layout
        self._storage: Storage = model.streamed_from or FolderStorage(staged, "the base model")

    def read(self, name: str) -> torch.Tensor | None:
        """One parameter by its transformers name, a matrix as (out, in). None if it is not kept in floats."""
        if self._model.manifest and self._model.chunks:
            tensor = self._from_chunks(self._model.chunks, self._model.manifest, name)
        else:
            tensor = self._from_files(name)
            if tensor is not None and self._layout.modules[name.rpartition(".")[0]].is_transposed:
                tensor = tensor.t()
        if tensor is None and self._layout.tied and name == f"{self._layout.head}.weight":
            return self.read(f"{self._layout.embedding}.weight")
        return tensor if tensor is not None and tensor.dtype in _FLOATS else None

    def middle_row(self, module: str) -> torch.Tensor | None:
        """The middle row of what `read` gives for a module, reading little else. A vector is one row."""
        spec, name, model = self._layout.modules[module], f"{module}.weight", self._model
        if self._layout.tied and module == self._layout.head:
            return None
        row, width = (spec.shape[0] // 2, spec.shape[1]) if len(spec.shape) == 2 else (0, spec.shape[0])
        stored = None if model.manifest else self._stored_names.get(_without_wrappers(name))
        if model.manifest and model.chunks and not spec.is_transposed:
            return _row_from_chunks(model.chunks, model.manifest, name, row, width)
        if stored and not spec.is_transposed:
            file, span = self.spans[stored]
            if getattr(torch, span.dtype) not in _FLOATS or span.shape != spec.shape:
                return None
            size = width * getattr(torch, span.dtype).itemsize
            return read_tensor(
                self._storage, file, TensorSpan(span.dtype, (width,), span.offset + row * size, size)
            )
        # Each look into torch's oldest format would load all of the weights.
        if not self.spans and not all(
            zipfile.is_zipfile(self._staged / one.name) for one in model.weight_files
        ):
            return None
        whole = self.read(name)
        return None if whole is None else whole.reshape(-1, width)[row]

    def resolved_layout(self) -> Layout:
        """The layout, untied if the checkpoint ships a head unlike its embedding, as transformers does."""
        layout = self._layout
        if not layout.tied or self._model.manifest:
            return layout
        head = self._from_files(f"{layout.head}.weight")
        embedding = None if head is None else self._from_files(f"{layout.embedding}.weight")
        return replace(layout, tied=head is None or embedding is None or torch.equal(head, embedding))

    @cached_property
    def spans(self) -> dict[str, tuple[str, TensorSpan]]:
        """Every tensor of the safetensors files: its file and its place there."""
        headers = self._model.headers or {
            file: read_header(self._storage, file) for file in self._model.safetensors
        }
        return {
            name: (file, span) for file, header in headers.items() for name, span in header.tensors.items()
        }

    @cached_property
    def _stored_names(self) -> dict[str, str]:
        return {_without_wrappers(self._layout.current_name(stored)): stored for stored in self.spans}

    def _from_files(self, name: str) -> torch.Tensor | None:
        if stored := self._stored_names.get(_without_wrappers(name)):
            return read_tensor(self._storage, *self.spans[stored])
        for entry in self._model.weight_files if not self.spans else ():
            path = self._staged / entry.name
            # Mapped, so that only this tensor is read. torch cannot do that for its oldest format.
            tensors: dict[str, torch.Tensor] = torch.load(
                path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)
            )
            if name in tensors:
                return tensors[name]
            for key in tensors if self._model.task.pools else ():
                if _without_wrappers(self._layout.current_name(key)) == _without_wrappers(name):
                    return tensors[key]
        return None

    def _from_chunks(self, storage: Storage, manifest: Manifest, name: str) -> torch.Tensor | None:
        module, _, leaf = name.rpartition(".")
        shape = self._layout.modules[module].shape[: 1 if leaf == "bias" else None]
        whole, places = None, set()
        for rank in manifest.ranks:
            read = cache(partial(_stored_tensor, storage, manifest, rank))
            for piece in rank.pieces.get(name, ()):
                if (piece.row, piece.column) in places:
                    continue
                places.add((piece.row, piece.column))
                block = read(piece.tensor)[piece.start : piece.stop].reshape(piece.stop - piece.start, -1)
                if block.dtype not in _FLOATS:
                    return None
                whole = block.new_full(shape, torch.nan) if whole is None else whole
                rows = whole.view(shape[0], -1).narrow(0, piece.row, len(block))
                rows.narrow(1, piece.column, block.shape[1]).copy_(block)
        # A NaN that is left is in a part that no piece holds.
        return None if whole is None or whole.isnan().any() else whole


def _without_wrappers(name: str) -> str:
    """The name without the prefixes that differ between a whole model and one saved without its head."""
    return ".".join(
        part
        for part in name.split(".")
        if part not in ("model", "language_model", "transformer", "bert", "roberta")
    )


def _stored_tensor(storage: Storage, manifest: Manifest, rank: RankManifest, name: str) -> torch.Tensor:
    described = next(tensor for tensor in rank.tensors if tensor.name == name)
    tensor = torch.empty(described.shape, dtype=getattr(torch, described.dtype))
    memory = bytes_of(tensor)
    for chunk in manifest.chunks(rank):
        if any(segment.tensor == name for segment in chunk.segments):
            targets = [
                memory[start : start + size] if owner == name else memoryview(bytearray(size))
                for owner, start, size in chunk.segments
            ]
            read_chunk(storage, manifest, chunk, targets)
    return tensor


def _row_from_chunks(
    storage: Storage, manifest: Manifest, name: str, row: int, width: int
) -> torch.Tensor | None:
    """One row of a matrix, or a whole vector, from the pieces that hold parts of it."""
    whole = torch.full((width,), torch.nan)
    for rank in manifest.ranks:
        for piece in rank.pieces.get(name, ()):
            stored = next(tensor for tensor in rank.tensors if tensor.name == piece.tensor)
            dtype = getattr(torch, stored.dtype)
            if len(stored.shape) == 1:
                first, count, column = piece.start, piece.stop - piece.start, piece.row
            elif 0 <= row - piece.row < piece.stop - piece.start:
                count, column = stored.shape[1], piece.column
                first = (piece.start + row - piece.row) * count
            else:
                continue
            if dtype in _FLOATS and whole[column : column + count].isnan().any():
                block = torch.empty(count, dtype=dtype)
                before = sum(tensor.size for tensor in rank.tensors[: rank.tensors.index(stored)])
                _read_rank(storage, manifest, rank, bytes_of(block), before + first * dtype.itemsize)
                whole[column : column + count] = block
    return None if whole.isnan().any() else whole


def _read_rank(storage: Storage, manifest: Manifest, rank: RankManifest, target: memoryview, at: int) -> None:
    """Fills `target` from a place in the rank's joined chunks."""
    while target:
        index, offset = divmod(at, manifest.chunk_size)
        part = target[: manifest.chunk_size - offset]
        storage.read_into(chunk_name(rank.pp, rank.tp, index), part, offset)
        target, at = target[len(part) :], at + len(part)
