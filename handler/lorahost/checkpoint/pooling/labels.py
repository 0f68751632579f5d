"""A classifier's label names and kind of problem, from config.json or from a file that lists the names."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, StrictInt

from lorahost.checkpoint.pooling.config_files import read_text, read_value, validated
from lorahost.checkpoint.pooling.file_names import CONFIG_FILE, LABEL_FILES
from lorahost.checkpoint.pooling.pooler import ProblemType
from lorahost.errors import CheckpointError, safe_repr

MAX_LABELS = 50_000
MAX_LABEL_LENGTH = 256

# JSON can hold half of a surrogate pair, and UTF-8 cannot.
_NAME = re.compile(rf"[^\ud800-\udfff]{{1,{MAX_LABEL_LENGTH}}}")


class _Activation(BaseModel):
    """What sentence-transformers 4 and 5 add to a CrossEncoder's config.json."""

    activation_fn: str | None = None


class ClassifierConfig(BaseModel):
    """The fields of config.json that bear on a classifier's results."""

    id2label: dict[str, Any] | None = None
    label2id: dict[str, int] | None = None
    problem_type: ProblemType | None = None
    # Some old configs have -1 for none.
    pad_token_id: StrictInt | None = None
    sentence_transformers: _Activation = _Activation()
    sbert_ce_default_activation_function: str | None = None

    @property
    def activation_fn(self) -> str | None:
        return self.sentence_transformers.activation_fn or self.sbert_ce_default_activation_function


class Labels(NamedTuple):
    """Label names in the order of a head's outputs, and the file that gave them."""

    names: tuple[str, ...]
    file: str
    # Where a file of labels is written as config.json is.
    problem_type: ProblemType | None = None

    def fitted(self, count: int) -> tuple[str, ...]:
        if len(self.names) != count:
            raise CheckpointError(
                f"{self.file} names {len(self.names)} labels, and the head has {count}. Correct the file, or "
                "use the one from the training run that saved the head."
            )
        return self.names


def numbered(count: int) -> tuple[str, ...]:
    """The names that transformers gives to labels that have none."""
    return tuple(f"LABEL_{number}" for number in range(count))


def labels_in(config: ClassifierConfig, file: str = CONFIG_FILE) -> Labels | None:
    """transformers reads `id2label` alone, so `label2id` counts only where that has no real names."""
    found = [_by_id(config.id2label, file)] if config.id2label else []
    if config.label2id and not any(map(_has_names, found)):
        found.append(_by_name(config.label2id, file))
    return next(filter(_has_names, found), found[0] if found else None)


def read_labels(folder: Path, config: ClassifierConfig) -> Labels | None:
    """The names in config.json and in `LABEL_FILES`, which must agree."""
    found = [_read_label_file(folder, name) for name in LABEL_FILES if (folder / name).exists()]
    found += filter(None, [labels_in(config)])
    named = list(filter(_has_names, found))
    for other in named[1:]:
        if other.names != named[0].names:
            raise CheckpointError(
                f"{named[0].file} and {other.file} name different labels. Correct one, or remove it."
            )
    return next(iter(named or found), None)


def _has_names(labels: Labels) -> bool:
    return labels.names != numbered(len(labels.names))


def _read_label_file(folder: Path, file: str) -> Labels:
    if file.endswith(".txt"):
        lines = read_text(folder, file).replace("\r\n", "\n").replace("\r", "\n").rstrip().split("\n")
        return _listed([line.strip() for line in lines], file)
    value = read_value(folder, file)
    if isinstance(value, list):
        return _listed(value, file)
    if not isinstance(value, dict):
        raise CheckpointError(f"{file} must hold a list of names, or an object from ids to names.")
    if any(isinstance(value.get(key), dict) for key in ("id2label", "label2id")):
        config = validated(value, ClassifierConfig, file)
        return (labels_in(config, file) or Labels((), file))._replace(problem_type=config.problem_type)
    if file != "id2label.json" and all(type(number) is int for number in value.values()):
        return _by_name(value, file)
    return _by_id(value, file)


def _by_name(ids: Mapping[str, int], file: str) -> Labels:
    names = {str(number): name for name, number in ids.items()}
    if len(names) != len(ids):
        raise CheckpointError(f"{file} gives two labels the same id. Correct it.")
    return _by_id(names, file)


def _by_id(names: Mapping[str, Any], file: str) -> Labels:
    ids = [str(number) for number in range(len(names))]
    if strays := names.keys() - set(ids):
        raise CheckpointError(
            f"{file} has {len(ids)} labels, so their ids must be 0 to {len(ids) - 1}, and one is "
            f"{safe_repr(min(strays))}. Correct it."
        )
    return _listed([names[number] for number in ids], file)


def _listed(names: list[Any], file: str) -> Labels:
    # Data sets often have numbers or truth values for names, and transformers saves them as they are.
    texts = [str(name) if isinstance(name, int | float) else name for name in names]
    if len(texts) > MAX_LABELS:
        raise CheckpointError(f"{file} names {len(texts):,} labels, and the limit is {MAX_LABELS:,}.")
    for number, text in enumerate(texts):
        if not isinstance(text, str) or not _NAME.fullmatch(text):
            raise CheckpointError(
                f"Label {number} in {file} is {safe_repr(text)}. Give it a name of 1 to {MAX_LABEL_LENGTH} "
                "characters."
            )
    return Labels(tuple(texts), file)
