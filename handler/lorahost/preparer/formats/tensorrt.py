"""TensorRT-LLM's numpy pair: a table of (module, layer, rank), and a padded row of A and B for each."""

import tokenize
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from lorahost.errors import AdapterRefused
from lorahost.preparer.convert.module_names import ModuleResolver
from lorahost.preparer.convert.parsed_adapter import ParsedAdapter, ParsedLayer
from lorahost.preparer.convert.tensor_io import MAX_TENSORS, checked

# As the converter numbers them. NVIDIA's table has 5 and 7 the other way round.
_MODULES = {
    0: "self_attn.qkv_proj", 1: "self_attn.q_proj", 2: "self_attn.k_proj", 3: "self_attn.v_proj",
    4: "self_attn.o_proj", 5: "mlp.gate_proj", 6: "mlp.down_proj", 7: "mlp.up_proj",
}  # fmt: skip
_GATE, _UP = 5, 7
_USE_PEFT = "Bring the PEFT folder that it was converted from"


def read_tensorrt(config_file: Path, weights_file: Path, resolver: ModuleResolver) -> ParsedAdapter:
    table, weights = _read_table(config_file), _read_rows(weights_file)
    if len(table) != len(weights):
        raise AdapterRefused(
            f"{config_file.name} has {len(table)} rows and {weights_file.name} has {len(weights)}. "
            "Use the two files of one conversion."
        )
    parsed = ParsedAdapter("TensorRT-LLM", "LoRA")
    with_up = {number for module, number, _ in table if module == _UP}
    longest = 0
    for (module, number, rank), row in zip(table, weights, strict=True):
        path = f"layers.{number}.{_MODULES[module]}"
        fused = resolver.find(f"layers.{number}.mlp.gate_up_proj")
        if module == _GATE and number not in with_up and fused and fused.name in resolver.layout.modules:
            path = fused.name
        layer = parsed.add(ParsedLayer(resolver.resolve(path, path), path))
        longest = max(longest, _read_pair(layer, row, rank))
    if longest != weights.shape[1]:
        raise _other_model(f"Its rows hold {weights.shape[1]:,} values, and the longest pair has {longest:,}")
    parsed.note_conversion("TensorRT-LLM's packed rows")
    return parsed


def _read_pair(layer: ParsedLayer, row: Tensor, rank: int) -> int:
    """Returns how much of the row the pair takes up. The files hold no shapes, so this is their check."""
    rows, columns = (size or 0 for size in layer.sizes)
    middle, end = rank * columns, rank * (columns + rows)
    if end > len(row) or row[end:].any():
        raise _other_model(f"The row for {layer.path} does not hold a pair of rank {rank} for that layer")
    b = row[middle:end].reshape(rows, rank)
    if layer.path.endswith("gate_up_proj"):
        b = b.roll(rows // 2, 0)
    # The converter has multiplied the scaling into B.
    layer.set_pair(row[:middle].reshape(rank, columns), b, 1.0)
    return end


def _read_table(path: Path) -> list[tuple[int, int, int]]:
    array = _read_array(path)
    if array.dtype.kind not in "iu" or array.shape[1] not in (3, 4) or len(array) > MAX_TENSORS:
        raise AdapterRefused(
            f"{path.name} must hold rows of three integers: module, layer, rank. {_USE_PEFT}."
        )
    if array[:, 3:].any():
        raise AdapterRefused(f"{path.name} marks layers as DoRA in its fourth column. {_USE_PEFT}.")
    table = [(module, number, rank) for module, number, rank in array[:, :3].tolist()]
    for module, _, rank in table:
        if module not in _MODULES or rank < 1:
            raise AdapterRefused(
                f"{path.name} has module id {module} at rank {rank}. Ids 0 to 7 are read, at ranks from 1. "
                f"{_USE_PEFT}."
            )
    return table


def _read_rows(path: Path) -> Tensor:
    array = _read_array(path)
    # numpy has no bfloat16, so TensorRT-LLM saves it as two opaque bytes.
    if array.dtype == numpy.dtype("V2"):
        return checked(path.name, torch.from_numpy(numpy.array(array).view(numpy.int16)).view(torch.bfloat16))
    if array.dtype.kind != "f" or array.dtype.itemsize > 8:
        raise AdapterRefused(f"{path.name} must hold floats. Convert the adapter again.")
    return checked(path.name, torch.from_numpy(numpy.array(array, dtype=array.dtype.newbyteorder("="))))


def _read_array(path: Path) -> Any:
    try:
        # Mapped, so that a header cannot claim more memory than the file has bytes.
        array: Any = numpy.lib.format.open_memmap(path, mode="r")  # type: ignore[no-untyped-call]
    except (ValueError, OSError, EOFError, TypeError, OverflowError, SyntaxError, tokenize.TokenError):
        raise AdapterRefused(
            f"{path.name} is empty, cut off or not a plain numpy array. Copy it again."
        ) from None
    if array.ndim == 3 and len(array) == 1:
        array = array[0]
    if array.ndim != 2 or not array.size:
        raise AdapterRefused(
            f"{path.name} has the shape {list(array.shape)}, not [1, rows, width]. {_USE_PEFT}."
        )
    return array


def _other_model(fault: str) -> AdapterRefused:
    return AdapterRefused(f"{fault}. Serve the adapter on the base model that it was trained on.")
