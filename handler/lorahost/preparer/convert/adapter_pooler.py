"""An adapter's own pooler, from its head, the label files beside it and its sentence-transformers files."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lorahost.adapters.sources.file_names import is_module_file
from lorahost.checkpoint.model_task import MODULES_FILE
from lorahost.checkpoint.pooling.backbone import Backbone, read_backbone
from lorahost.checkpoint.pooling.base_pooler import cross_encoder, padding_to_skip, sentence_embedder
from lorahost.checkpoint.pooling.config_files import read_config
from lorahost.checkpoint.pooling.file_names import CONFIG_FILE, MODEL_FILE, TRANSFORMER_FILES
from lorahost.checkpoint.pooling.heads import Head, head_of
from lorahost.checkpoint.pooling.labels import ClassifierConfig, numbered, read_labels
from lorahost.checkpoint.pooling.pooler import POOLER_FILE, Pooler, PoolerConfig
from lorahost.checkpoint.pooling.sentence_config import (
    activation_named,
    read_sentence_config,
    tokenizer_limit,
)
from lorahost.checkpoint.pooling.sentence_modules import read_modules
from lorahost.checkpoint.pooling.stack import LayerStack
from lorahost.errors import AdapterRefused, CheckpointError, safe_repr
from lorahost.preparer.convert.base_checkpoint import BaseCheckpoint
from lorahost.preparer.convert.parsed_adapter import ParsedAdapter
from lorahost.preparer.convert.saved_copies import is_same
from lorahost.preparer.convert.tensor_io import read_weights
from lorahost.tasks import Task

# The server keeps one in its own memory for each adapter in host memory.
MAX_POOLER_BYTES = 64 * 2**20
_INPUT_FIELDS = {"max_tokens", "lower_case", "prompts", "default_prompt", "include_prompt"}


@contextmanager
def _as_refusal() -> Iterator[None]:
    """The readers of a pooler's files serve the base too, and raise its kind of error."""
    try:
        yield
    except CheckpointError as error:
        raise AdapterRefused(str(error)) from None


@_as_refusal()
def transformers_head(folder: Path, base: BaseCheckpoint, *, has_head_tensors: bool) -> Head | None:
    """None for embedding, and for a CrossEncoder whose scores come from its Pooling and Dense modules."""
    if base.task is not Task.CLASSIFICATION:
        return None
    sentence = cross_encoder(folder) or (None if has_head_tensors else cross_encoder(base.folder))
    return None if sentence and not sentence.uses_transformers_head else head_of(read_backbone(base.folder))


@_as_refusal()
def adapter_pooler(folder: Path, base: BaseCheckpoint, parsed: ParsedAdapter) -> Pooler:
    """The pooler that the adapter is served with. It may equal the base's."""
    backbone = read_backbone(base.folder)
    _check_sentence_files(folder)
    if base.task is Task.CLASSIFICATION:
        return _classifier(folder, base, backbone, parsed)
    sentence = read_sentence_config(folder)
    assert base.pooler, "every base can embed"
    return sentence_embedder(sentence, backbone, _read_module_weights) if sentence else base.pooler


def pooler_files(pooler: Pooler, base: BaseCheckpoint) -> dict[str, bytes]:
    """What the prepared adapter carries of it: nothing, if it is the base's."""
    data = pooler.dump()
    if base.pooler and data == base.pooler.dump():
        return {}
    if len(data) > MAX_POOLER_BYTES:
        raise AdapterRefused(
            f"Its layers after pooling have {len(data):,} bytes in float32, and the limit is "
            f"{MAX_POOLER_BYTES:,}. Make them smaller, or merge the adapter into the model."
        )
    return {POOLER_FILE: data}


def _read_module_weights(path: Path) -> Mapping[str, Tensor]:
    if path.stat().st_size > 2 * MAX_POOLER_BYTES:
        raise AdapterRefused(
            f"{path.parent.name}/{path.name} is larger than the {MAX_POOLER_BYTES:,} bytes that the layers "
            "after pooling may have. Make them smaller, or merge the adapter into the model."
        )
    return read_weights(path, 2 * MAX_POOLER_BYTES)


def _check_sentence_files(folder: Path) -> None:
    if sentence := read_sentence_config(folder):
        for module in sentence.modules:
            if not is_module_file(f"{module.path}/{CONFIG_FILE}"):
                raise AdapterRefused(
                    f"{MODULES_FILE} puts {safe_repr(module.kind)} in {safe_repr(module.path)}. Name its "
                    "folder as sentence-transformers does, such as 1_Pooling, as no others are fetched."
                )
        return
    for path in sorted(folder.iterdir()):
        if path.is_dir() or path.name in (MODEL_FILE, *TRANSFORMER_FILES):
            raise AdapterRefused(
                f"It has {path.name} but no {MODULES_FILE}, without which that would go unused. Copy all "
                "that sentence-transformers saved, or remove it to pool as the base does."
            )


def _classifier(folder: Path, base: BaseCheckpoint, backbone: Backbone, parsed: ParsedAdapter) -> Pooler:
    sentence, config = cross_encoder(folder), read_config(folder, CONFIG_FILE, ClassifierConfig)
    original = base.pooler.config if base.pooler else None
    fields: dict[str, Any] = original.model_dump(include=_INPUT_FIELDS) if original else {}
    if sentence:
        fields = sentence.input_fields(backbone)
    elif not original or (folder / "tokenizer_config.json").exists():
        fields["max_tokens"] = tokenizer_limit(folder, backbone)
    if parsed.head is not None:
        stack = head_of(backbone).stack(parsed.head, backbone.hidden_size)
        pad = backbone.text_config.get("pad_token_id") if config.pad_token_id is None else config.pad_token_id
        fields["pad_token_id"] = padding_to_skip(stack, pad)
    elif sentence:
        stack, pooling = read_modules(sentence, backbone.hidden_size, _read_module_weights)
        fields |= pooling
    else:
        assert base.pooler, "the base is a CrossEncoder"
        stack = LayerStack.of(base.pooler)

    # The base's way of scoring holds for a head of its size, as it does when PEFT loads the adapter.
    like = original if original and original.size == stack.size else None
    labels = read_labels(folder, config)
    problem_type = config.problem_type or (labels and labels.problem_type) or (like and like.problem_type)
    if problem_type == "single_label_classification" and stack.size == 1:
        raise AdapterRefused(
            "Its head has one output, and problem_type single_label_classification needs two. Set it to "
            "regression for the plain output, or remove it for a sigmoid."
        )
    activation = activation_named((sentence and sentence.model.activation_fn) or config.activation_fn)
    if like and like.problem_type == problem_type:
        activation = activation or like.activation
    names = labels.fitted(stack.size) if labels else numbered(stack.size)
    if names == numbered(stack.size):
        if like and base.pooler and _has_same_last_layer(stack, base.pooler):
            names = like.labels
        elif stack.size > 1 or not (problem_type or activation):
            parsed.warnings.append(
                _no_names(stack.size, like, is_kind_known=bool(problem_type or activation))
            )
    return stack.pooler(
        Task.CLASSIFICATION, labels=names, problem_type=problem_type, activation=activation, **fields
    )


def _has_same_last_layer(stack: LayerStack, original: Pooler) -> bool:
    """Only then do the outputs surely mean what the base's do. A trained head may have other classes."""
    key = f"{len(stack.layers) - 1}.weight"
    own, theirs = stack.tensors.get(key), original.tensors.get(key)
    if own is None or theirs is None or own.shape != theirs.shape:
        return False
    narrowed = (own.to(dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32))
    return is_same(next(one for one in narrowed if torch.equal(one.float(), own)), theirs)


def _no_names(count: int, like: PoolerConfig | None, *, is_kind_known: bool) -> str:
    shown = "LABEL_0" if count == 1 else f"LABEL_0 to LABEL_{count - 1}"
    not_bases = ", as its head is not the base's" if like and like.labels != numbered(count) else ""
    scores = (
        ""
        if is_kind_known
        else f" With no problem_type, its scores are a {'softmax' if count > 1 else 'sigmoid'}."
    )
    return (
        f"No file beside it names its labels, so they are called {shown}{not_bases}.{scores} Save them with "
        "model.config.save_pretrained(FOLDER), or list them in labels.txt."
    )
