"""Works out the identity of the base that a server or a command has staged."""

from pathlib import Path

import xxhash

from lorahost.adapters.sources.file_names import ENCODER_VOCABULARY, GENERATION, TEMPLATE, TOKENIZER
from lorahost.adapters.text_files import read_optional_json
from lorahost.checkpoint.base_identity import BaseIdentity
from lorahost.checkpoint.layout import Layout
from lorahost.checkpoint.model_files import ModelFiles
from lorahost.checkpoint.pooling.base_pooler import read_base_pooler
from lorahost.checkpoint.pooling.head_tensors import read_head_tensors
from lorahost.checkpoint.safetensors_io import bytes_of
from lorahost.storage.interfaces import disk_errors
from lorahost.tasks import Task


def identify_base(model: ModelFiles, staged: Path, layout: Layout) -> BaseIdentity:
    # Deferred, because they import torch.
    from lorahost.checkpoint.base_weights import BaseWeights
    from lorahost.checkpoint.weights_hash import hash_weights

    # Chunks may lack a row that the files had, so `lorahost shard` notes the files' hash.
    noted = model.manifest and model.manifest.weights_hash
    weights = noted or hash_weights(BaseWeights(model, staged, layout), layout)
    identity = BaseIdentity(weights=weights, tokenizer=_hash_tokenizer(model, staged))
    return _with_pooler(identity, model, staged) if model.task.pools else identity


def _with_pooler(identity: BaseIdentity, model: ModelFiles, staged: Path) -> BaseIdentity:
    """Adds what an adapter's pooler is built from and compared with: its config counts as the tokenizer."""
    pooler = read_base_pooler(model, staged)
    tensors = read_head_tensors(model, staged) if model.task is Task.CLASSIFICATION else {}
    tensors |= pooler.tensors if pooler else {}
    weights, tokenizer = (
        xxhash.xxh3_64(str(part).encode()) for part in (identity.weights, identity.tokenizer)
    )
    for name, tensor in sorted(tensors.items()):
        weights.update(name.encode() + bytes_of(tensor.contiguous()))
    tokenizer.update(pooler.config.model_dump_json(exclude_defaults=True).encode() if pooler else b"")
    for path in (staged / name for name in sorted(ENCODER_VOCABULARY)):
        with disk_errors(f"The base's {path.name}"):
            tokenizer.update(path.read_bytes().replace(b"\r\n", b"\n") if path.exists() else b"")
    return BaseIdentity(weights=identity.weights and weights.hexdigest(), tokenizer=tokenizer.hexdigest())


def _hash_tokenizer(model: ModelFiles, staged: Path) -> str:
    """Covers all that an adapter's own files are compared with: vocabulary, templates and stop tokens."""
    stop = read_optional_json(staged / GENERATION).get("eos_token_id", model.config.get("eos_token_id"))
    hasher = xxhash.xxh3_64(repr(stop).encode())
    for name in sorted(TOKENIZER | {TEMPLATE}):
        if (staged / name).exists():
            with disk_errors(f"The base's {name}"):
                hasher.update(name.encode() + (staged / name).read_bytes().replace(b"\r\n", b"\n"))
    return hasher.hexdigest()
