"""Embeddings and logits as transformers and sentence-transformers give them, in float32 on the CPU."""

import importlib.util
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from torch import Tensor

from lorahost.adapters.sources.file_names import ENCODER_VOCABULARY, PEFT, VOCABULARY
from lorahost.adapters.text_files import read_json, read_optional_json
from lorahost.checkpoint.model_task import MODULES_FILE
from lorahost.checkpoint.pooling.file_names import CONFIG_FILE, MODEL_FILE
from lorahost.errors import SettingsError
from lorahost.tasks import Task

TextInput = str | tuple[str, str]


class Reference(torch.nn.Module, ABC):
    """A model from text to results. PEFT puts its layers into `backbone`, which is transformers' model."""

    backbone: Any

    @abstractmethod
    def results(self, inputs: Sequence[TextInput]) -> Tensor: ...


class _Transformers(Reference):
    """A class with a head, or a bare one pooled as sentence-transformers does without files of its own."""

    def __init__(self, backbone: Any, tokenizer: Any) -> None:
        super().__init__()
        self.backbone, self.tokenizer = backbone, tokenizer

    def results(self, inputs: Sequence[TextInput]) -> Tensor:
        return torch.stack([self._result([one] if isinstance(one, str) else one) for one in inputs])

    def _result(self, texts: Sequence[str]) -> Tensor:
        output, config = self.backbone(**self.tokenizer(*texts, return_tensors="pt")), self.backbone.config
        if "logits" in output:
            return cast(Tensor, output.logits[0])
        states: Tensor = output.last_hidden_state[0]
        is_causal = config.architectures[0].endswith("ForCausalLM") and getattr(config, "is_causal", True)
        return states[-1] if is_causal else states.mean(0)


class _SentenceTransformers(Reference):
    """A SentenceTransformer or a CrossEncoder."""

    def __init__(self, folder: Path, task: Task, *, trust_remote_code: bool) -> None:
        if not importlib.util.find_spec("sentence_transformers"):
            raise SettingsError(
                "This model has sentence-transformers' files, so --against-peft needs that too: "
                "pip install sentence-transformers"
            )
        super().__init__()
        library = importlib.import_module("sentence_transformers")
        kind = library.SentenceTransformer if task is Task.EMBEDDING else library.CrossEncoder
        options = {"device": "cpu", "model_kwargs": {"dtype": torch.float32}}
        self.model, self.task = kind(str(folder), trust_remote_code=trust_remote_code, **options), task
        self.backbone = self.model[0].auto_model

    def results(self, inputs: Sequence[TextInput]) -> Tensor:
        options = {"batch_size": 1, "convert_to_tensor": True, "show_progress_bar": False}
        if self.task is Task.EMBEDDING:
            found = self.model.encode(list(inputs), **options)
        else:
            found = self.model.predict(list(inputs), activation_fn=torch.nn.Identity(), **options)
        return cast(Tensor, found).reshape(len(inputs), -1)


def has_sentence_files(folder: Path, task: Task) -> bool:
    """Whether it has those of a model for this task. sentence-transformers ignores any others."""
    kind = read_optional_json(folder / MODEL_FILE).get("model_type")
    return (folder / MODULES_FILE).exists() and (kind == "CrossEncoder") == (task is Task.CLASSIFICATION)


def load_base(
    folder: Path,
    task: Task,
    *,
    trust_remote_code: bool,
    labels: int | None = None,
    adapter: Path | None = None,
) -> Reference:
    """The base, with a new head if it has none of `labels` outputs, and with the adapter's tokenizer."""
    transformers.logging.disable_progress_bar()
    # It would report the head that it drops or adds.
    transformers.logging.set_verbosity_error()
    names = VOCABULARY | ENCODER_VOCABULARY
    tokenizer_folder = adapter if adapter and any((adapter / name).exists() for name in names) else folder
    if has_sentence_files(folder, task):
        reference = _SentenceTransformers(folder, task, trust_remote_code=trust_remote_code)
        if labels in (None, getattr(reference.model, "num_labels", None)):
            if tokenizer_folder != folder:
                reference.model[0].processor = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
            return reference
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    kind: Any = transformers.AutoModel
    if task is Task.CLASSIFICATION:
        kind, config.num_labels = transformers.AutoModelForSequenceClassification, labels or config.num_labels
    options = {"dtype": torch.float32, "attn_implementation": "eager", "ignore_mismatched_sizes": True}
    model = kind.from_pretrained(folder, config=config, trust_remote_code=trust_remote_code, **options)
    # Only now, as it may be a token that the adapter adds, for which the embedding has no row yet.
    if adapter and (pad := read_optional_json(adapter / CONFIG_FILE).get("pad_token_id")) is not None:
        model.config.get_text_config().pad_token_id = pad
    trusted = trust_remote_code and tokenizer_folder == folder
    return _Transformers(
        model, transformers.AutoTokenizer.from_pretrained(tokenizer_folder, trust_remote_code=trusted)
    ).eval()


def load_saved(adapter: Path, base: Path, task: Task) -> Reference:
    """An adapter that sentence-transformers saved, as that loads it. `adapter` is a copy, and is changed."""
    config = read_json(adapter / PEFT.config) | {"base_model_name_or_path": str(base), "revision": None}
    (adapter / PEFT.config).write_text(json.dumps(config))
    return _SentenceTransformers(adapter, task, trust_remote_code=False)


def distance(found: Tensor, expected: Tensor, task: Task) -> float:
    """An embedding's entries shrink with its length, so they are taken relative to their root mean square."""
    scale = expected.square().mean(1, keepdim=True).sqrt() if task is Task.EMBEDDING else 1
    return ((found - expected) / scale).abs().max().item()
