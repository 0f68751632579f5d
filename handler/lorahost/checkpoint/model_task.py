"""The task of a base model, from option.task or else from its files."""

from collections.abc import Collection, Mapping
from typing import Any

from lorahost.settings import Settings
from lorahost.tasks import Task

# sentence-transformers lists a model's modules here.
MODULES_FILE = "modules.json"
CLASSIFIER_SUFFIX = "ForSequenceClassification"
_GENERATOR_SUFFIXES = ("LMHeadModel", "ChatModel", "VLModel")


def architecture_of(config: Mapping[str, Any]) -> str:
    named = config.get("architectures") or ""
    return str(named[0] if isinstance(named, list) else named)


def task_of(settings: Settings, config: Mapping[str, Any], file_names: Collection[str]) -> Task:
    if settings.task:
        return settings.task
    architecture, runner = architecture_of(config), settings.engine_options.get("runner", "").lower()
    if runner == "generate":
        return Task.GENERATION
    if architecture.endswith(CLASSIFIER_SUFFIX):
        return Task.CLASSIFICATION
    # A class of the model's own code may have any name.
    has_no_head = (
        architecture.endswith(("Model", "ForMaskedLM"))
        and not architecture.endswith(_GENERATOR_SUFFIXES)
        and not config.get("auto_map")
    )
    pools = has_no_head or MODULES_FILE in file_names or runner == "pooling"
    return Task.EMBEDDING if pools else Task.GENERATION
