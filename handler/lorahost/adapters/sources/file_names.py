"""The files that make up an adapter, in each format."""

import re
from collections.abc import Collection
from typing import NamedTuple

from lorahost.checkpoint.model_task import MODULES_FILE
from lorahost.checkpoint.pooling.file_names import (
    CONFIG_FILE,
    LABEL_FILES,
    MODEL_FILE,
    MODULE_WEIGHTS,
    TRANSFORMER_FILES,
)
from lorahost.errors import AdapterRefused


class FilePair(NamedTuple):
    """The names of an adapter's config file and weights file, in one format."""

    config: str
    weights: str


PEFT = FilePair("adapter_config.json", "adapter_model.safetensors")
PEFT_INDEXED = FilePair(PEFT.config, f"{PEFT.weights}.index.json")
MLX = FilePair("adapter_config.json", "adapters.safetensors")
MISTRAL = FilePair("params.json", "lora.safetensors")
TENSORRT = FilePair("model.lora_config.npy", "model.lora_weights.npy")
# In order of preference, for a folder that holds several.
PAIRS = (
    PEFT,
    PEFT_INDEXED,
    FilePair(PEFT.config, "adapter_model.bin"),
    MLX,
    MISTRAL,
    FilePair(PEFT.config, MISTRAL.weights),
    TENSORRT,
)

VOCABULARY = frozenset({"tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"})
TOKENIZER = VOCABULARY | {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"}
TEMPLATE = "chat_template.jinja"
GENERATION = "generation_config.json"
COMPANIONS = TOKENIZER | {TEMPLATE, GENERATION, "model.py"}
# The forms of encoders' vocabularies. A prepared adapter has them as tokenizer.json.
ENCODER_VOCABULARY = frozenset({"vocab.txt", "sentencepiece.bpe.model"})
# What only an adapter that embeds or classifies brings, besides the folders of its modules.
POOLING = ENCODER_VOCABULARY | {CONFIG_FILE, *LABEL_FILES, MODULES_FILE, MODEL_FILE, *TRANSFORMER_FILES}

WEIGHTS = frozenset(pair.weights for pair in PAIRS)
# A folder with one of these is meant to be an adapter. Whole Mistral models have a params.json too.
MARKERS = WEIGHTS | {PEFT.config, TENSORRT.config}
ALL = MARKERS | COMPANIONS | {MISTRAL.config}


def is_indexed_file(name: str) -> bool:
    """Whether it is named as the files are that an index lists."""
    return bool(re.fullmatch(r"adapter_model-[0-9]+-of-[0-9]+\.safetensors", name))


def is_module_folder(name: str) -> bool:
    """Whether it is named as sentence-transformers names the folder of a module, such as `1_Pooling`."""
    return bool(re.fullmatch(r"[0-9]{1,2}_[A-Z][A-Za-z]{0,60}", name))


def is_module_file(path: str) -> bool:
    """Whether it is the config or the weights of a module, by its path from the adapter's folder."""
    folder, _, name = path.partition("/")
    return is_module_folder(folder) and name in (CONFIG_FILE, *MODULE_WEIGHTS)


def size_limit(name: str) -> int | None:
    """The most bytes that a file may have, as it is parsed whole. None for the weights."""
    if is_indexed_file(name) or name in WEIGHTS - {PEFT_INDEXED.weights} or name in MODULE_WEIGHTS:
        return None
    return 128 * 2**20 if name in VOCABULARY | ENCODER_VOCABULARY else 16 * 2**20


def find_pair(names: Collection[str], label: str) -> FilePair:
    for pair in PAIRS:
        if pair.config in names and pair.weights in names:
            return pair
    present, absent = next(
        ((pair.weights, pair.config) for pair in PAIRS if pair.weights in names),
        TENSORRT if TENSORRT.config in names else PEFT,
    )
    raise AdapterRefused(f"{label} has {present} but no {absent} beside it. Copy both files.")
