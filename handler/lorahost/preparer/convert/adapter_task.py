"""Which task an adapter was trained for, and what a server of another task tells its owner."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from lorahost.adapters.text_files import read_optional_json
from lorahost.checkpoint.model_task import CLASSIFIER_SUFFIX, MODULES_FILE
from lorahost.checkpoint.pooling.file_names import MODEL_FILE
from lorahost.errors import AdapterRefused, safe_repr
from lorahost.tasks import Task
from lorahost.text import Json

# The modules that PEFT takes for a classifier's head.
CLASSIFIER_MODULES = ("classifier", "score")
# Only wrappers come before them, and never the number of a layer.
_OF_CLASSIFIER = re.compile(r"(?:(?:0|_?[a-z_]*(?:model|module|mod))\.)*(?:classifier|score)\.")
_TASK_TYPES = {
    "CAUSAL_LM": Task.GENERATION,
    "FEATURE_EXTRACTION": Task.EMBEDDING,
    "SEQ_CLS": Task.CLASSIFICATION,
}


class _Purpose(NamedTuple):
    """An adapter's task, and a clause that says how it shows."""

    task: Task
    sign: str


def check_task(folder: Path, config: Json, keys: Collection[str], served: Task) -> str | None:
    """Refuses a PEFT adapter that needs another task than `served`, or returns a warning about it."""
    task_type = config.get("task_type")
    if task_type in ("TOKEN_CLS", "QUESTION_ANS") or (served.pools and task_type == "SEQ_2_SEQ_LM"):
        raise AdapterRefused(
            f"Its task_type is {task_type}, which no option.task serves. Use an adapter trained with "
            f"task_type {', '.join(_TASK_TYPES)}."
        )
    purpose = (served.pools and _by_files(folder)) or _by_config(config, keys) or _by_tensors(keys)
    if purpose is None or purpose.task is served:
        return None
    if served.pools or task_type == "SEQ_CLS" or has_classifier(keys):
        raise other_task(purpose.sign, purpose.task, served)
    # It changes only layers that this model has too, so it has one meaning here.
    return f"{purpose.sign}, and this server generates text. It is meant for option.task={purpose.task}."


def other_task(sign: str, needed: Task, served: Task) -> AdapterRefused:
    is_mislabelled = served is Task.EMBEDDING and sign.endswith("CAUSAL_LM")
    otherwise = (
        ", or if it was trained to embed, set task_type to FEATURE_EXTRACTION" if is_mislabelled else ""
    )
    return AdapterRefused(
        f"{sign}, so it needs option.task={needed}, and this server's task is {served}. Serve it on a "
        f"server with that option{otherwise}."
    )


def has_classifier(keys: Collection[str]) -> bool:
    return any(map(_OF_CLASSIFIER.match, keys))


def _by_files(folder: Path) -> _Purpose | None:
    """These outweigh task_type, as sentence-transformers trains alike whatever that is."""
    if not (folder / MODULES_FILE).exists():
        return None
    if read_optional_json(folder / MODEL_FILE).get("model_type") == "CrossEncoder":
        return _Purpose(Task.CLASSIFICATION, "It was saved by a CrossEncoder")
    return _Purpose(Task.EMBEDDING, "It was saved by a SentenceTransformer")


def _by_config(config: Json, keys: Collection[str]) -> _Purpose | None:
    task = _TASK_TYPES.get(str(config.get("task_type")))
    if task is not Task.CLASSIFICATION and has_classifier(keys):
        return _Purpose(Task.CLASSIFICATION, "It has a classification head")
    if task:
        return _Purpose(task, f"Its task_type is {config['task_type']}")
    # Without a task_type, PEFT notes the model's class.
    mapping = config.get("auto_mapping")
    trained = str(mapping.get("base_model_class")) if isinstance(mapping, dict) else ""
    for suffix, task in (("ForCausalLM", Task.GENERATION), (CLASSIFIER_SUFFIX, Task.CLASSIFICATION)):
        if trained.endswith(suffix):
            return _Purpose(task, f"It was trained on a {safe_repr(trained)}")
    return None


def _by_tensors(keys: Collection[str]) -> _Purpose | None:
    if any("lm_head" in key.split(".") for key in keys):
        return _Purpose(Task.GENERATION, "It has tensors for lm_head")
    return None
