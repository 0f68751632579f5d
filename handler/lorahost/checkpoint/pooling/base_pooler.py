"""The base model's own pooler, from its sentence-transformers files or its classification head."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from lorahost.checkpoint.layout import is_encoder
from lorahost.checkpoint.model_files import ModelFiles
from lorahost.checkpoint.model_task import CLASSIFIER_SUFFIX, architecture_of
from lorahost.checkpoint.pooling.backbone import ENCODERS, Backbone, read_backbone
from lorahost.checkpoint.pooling.config_files import validated
from lorahost.checkpoint.pooling.head_tensors import read_head_tensors
from lorahost.checkpoint.pooling.heads import head_of
from lorahost.checkpoint.pooling.labels import ClassifierConfig, labels_in, numbered
from lorahost.checkpoint.pooling.pooler import Pooler, PoolingMode
from lorahost.checkpoint.pooling.sentence_config import (
    SentenceConfig,
    activation_named,
    default_prompts,
    read_sentence_config,
    tokenizer_limit,
)
from lorahost.checkpoint.pooling.sentence_modules import WeightsReader, read_modules
from lorahost.checkpoint.pooling.stack import LayerStack
from lorahost.checkpoint.safetensors_io import read_header, read_tensor
from lorahost.errors import CheckpointError, StorageError, StorageUnavailable
from lorahost.storage.folder import FolderStorage
from lorahost.tasks import Task

if TYPE_CHECKING:
    from torch import Tensor


def read_base_pooler(model: ModelFiles, staged: Path) -> Pooler | None:
    """None for a model that generates, and for one that is to classify but has no head of its own."""
    if not model.task.pools:
        return None
    import torch

    backbone, threads = read_backbone(staged), torch.get_num_threads()
    # The engine is forked after this, and a child hangs on the OpenMP team of its parent.
    torch.set_num_threads(1)
    try:
        if model.task is Task.EMBEDDING:
            return _embedder(model, backbone)
        return _classifier(model, backbone)
    except StorageUnavailable:
        raise
    except StorageError as error:
        raise CheckpointError(str(error)) from None
    finally:
        torch.set_num_threads(threads)


def sentence_embedder(sentence: SentenceConfig, backbone: Backbone, read_weights: WeightsReader) -> Pooler:
    """The pooler of a SentenceTransformer's folder."""
    fields = sentence.input_fields(backbone)
    stack, pooling = read_modules(sentence, backbone.hidden_size, read_weights)
    size = min(stack.size, sentence.model.truncate_dim or stack.size)
    return stack.pooler(Task.EMBEDDING, size=size, **fields, **pooling)


def cross_encoder(folder: Path) -> SentenceConfig | None:
    """The folder's sentence-transformers files, if they are a CrossEncoder's. It ignores any others."""
    sentence = read_sentence_config(folder)
    if sentence is None or not sentence.is_cross_encoder:
        return None
    if sentence.uses_transformers_head and sentence.modules:
        raise CheckpointError(
            "modules.json lists modules after a Transformer that has a classification head, which is not "
            "implemented. Save the model without them."
        )
    return sentence


def padding_to_skip(stack: LayerStack, pad_token_id: int | None) -> int | None:
    is_token = pad_token_id is not None and pad_token_id >= 0
    return pad_token_id if is_token and stack.modes == ("lasttoken",) else None


def _embedder(model: ModelFiles, backbone: Backbone) -> Pooler:
    if is_encoder(model_type := model.config["model_type"]) and model_type not in ENCODERS:
        raise CheckpointError(
            f"An encoder of model_type {model_type} cannot be served. "
            f"Use one of {', '.join(ENCODERS)}, or a decoder."
        )
    sentence, architecture = read_sentence_config(backbone.folder), architecture_of(model.config)
    if sentence and not sentence.is_cross_encoder:
        return sentence_embedder(sentence, backbone, _read_weights)
    if sentence and not architecture.endswith(CLASSIFIER_SUFFIX):
        raise CheckpointError(f"The model is a CrossEncoder. Set option.task={Task.CLASSIFICATION}.")
    # What sentence-transformers makes of a model that has none of its files.
    is_causal = architecture.endswith("ForCausalLM") and model.config.get("is_causal", True)
    mode: PoolingMode = "lasttoken" if is_causal else "mean"
    return LayerStack((mode,), backbone.hidden_size).pooler(
        Task.EMBEDDING, max_tokens=tokenizer_limit(backbone.folder, backbone), prompts=default_prompts()
    )


def _classifier(model: ModelFiles, backbone: Backbone) -> Pooler | None:
    sentence = cross_encoder(backbone.folder)
    config = validated(model.config, ClassifierConfig, "config.json")
    fields: dict[str, Any] = {"max_tokens": tokenizer_limit(backbone.folder, backbone)}
    fields |= sentence.input_fields(backbone) if sentence else {}
    if sentence and not sentence.uses_transformers_head:
        stack, pooling = read_modules(sentence, backbone.hidden_size, _read_weights)
        fields |= pooling | {"labels": numbered(stack.size)}
    else:
        # Also without a head of its own, since no adapter could then bring one.
        head = head_of(backbone)
        if not architecture_of(model.config).endswith(CLASSIFIER_SUFFIX):
            return None
        tensors = read_head_tensors(model, backbone.folder)
        if missing := [name for name in head.parameters if name not in tensors]:
            raise CheckpointError(
                f"The weights lack {missing[0]}, which transformers would fill at random. Use a trained "
                "classifier, or name a class without a head in `architectures` and serve adapters on it."
            )
        stack = head.stack({name: tensors[name] for name in head.parameters}, backbone.hidden_size)
        labels = labels_in(config)
        fields["labels"] = labels.fitted(stack.size) if labels else numbered(stack.size)
        fields["pad_token_id"] = padding_to_skip(stack, backbone.text_config.get("pad_token_id"))
    activation = activation_named((sentence and sentence.model.activation_fn) or config.activation_fn)
    return stack.pooler(
        Task.CLASSIFICATION, problem_type=config.problem_type, activation=activation, **fields
    )


def _read_weights(path: Path) -> dict[str, "Tensor"]:
    import torch

    if path.suffix == ".bin":
        loaded: dict[str, Tensor] = torch.load(path, "cpu", weights_only=True)
        return loaded
    storage = FolderStorage(path.parent, path.parent.name)
    spans = read_header(storage, path.name).tensors
    return {key: read_tensor(storage, path.name, span) for key, span in spans.items()}
