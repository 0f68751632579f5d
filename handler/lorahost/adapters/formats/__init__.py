"""One reader for each trainer's files. All of them return a Draft."""

from pathlib import Path

from lorahost.adapters import file_names
from lorahost.adapters.base import Base
from lorahost.adapters.draft import Draft
from lorahost.adapters.formats.mistral import read_mistral, reorder_rotary_rows
from lorahost.adapters.formats.mlx import read_mlx
from lorahost.adapters.formats.peft import read_peft
from lorahost.adapters.formats.peft_config import parse_config
from lorahost.adapters.formats.tensorrt import read_tensorrt
from lorahost.adapters.names import Names
from lorahost.adapters.weights import read_json, read_weights


def read_draft(folder: Path, base: Base, max_size: int) -> Draft:
    pair = file_names.find_pair({path.name for path in folder.iterdir()}, "It")
    names = Names(base.layout)
    if pair == file_names.TENSORRT:
        return read_tensorrt(folder / pair.config, folder / pair.weights, names)
    config = read_json(folder / pair.config)
    if pair == file_names.MISTRAL:
        draft = read_mistral(config, read_weights(folder / pair.weights, max_size), names)
    elif "peft_type" not in config and (pair == file_names.MLX or "lora_parameters" in config):
        draft = read_mlx(config, read_weights(folder / pair.weights, max_size), names)
    else:
        draft = read_peft(parse_config(config), read_weights(folder / pair.weights, max_size), names)
    reorder_rotary_rows(draft, base)
    return draft
