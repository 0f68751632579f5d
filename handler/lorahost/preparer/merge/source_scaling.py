"""Finds the scaling of an adapter as it is prepared, while its config is still at hand."""

import math
import re
from pathlib import Path

from lorahost.adapters.prepared import Preparation
from lorahost.adapters.scaling import ScaledPreparation, Scaling
from lorahost.adapters.sources.file_names import PEFT, find_pair
from lorahost.adapters.text_files import read_json
from lorahost.tasks import Task

_TUNES_HEAD = re.compile(r"\b(\w*classifier|score|pooler|head)\.(\w+\.)?(lora|ia3)_")


def with_scaling(preparation: Preparation, folder: Path, max_size: int) -> ScaledPreparation:
    """`folder` has the fetched files that it was prepared from."""
    is_in_head = _tunes_head(preparation, folder, max_size)
    scaling: Scaling = "in_head" if is_in_head else _scaling(preparation.findings, folder)
    return ScaledPreparation(**vars(preparation), scaling=scaling)


def _tunes_head(preparation: Preparation, folder: Path, max_size: int) -> bool:
    # Deferred, because it imports torch.
    from lorahost.preparer.convert.tensor_io import read_weights

    is_unused = any(topic == "Dropped" and "`pooler`" in text for topic, text in preparation.findings)
    if preparation.prepared.summary.task is not Task.CLASSIFICATION or is_unused:
        return False
    weights = find_pair({path.name for path in folder.iterdir()}, "It").weights
    return any(map(_TUNES_HEAD.search, read_weights(folder / weights, max_size)))


def _scaling(findings: list[tuple[str, str]], folder: Path) -> Scaling:
    # Deferred, because it imports torch.
    from lorahost.preparer.formats.peft_config import PeftConfig

    if ("Format", "PEFT") not in findings or any(topic == "Converted" for topic, _ in findings):
        return "converted"
    if ("Dropped", "pairs that are all zero") in findings:
        return "zero_pairs"
    fields = read_json(folder / PEFT.config)
    config = PeftConfig.model_validate({name: value for name, value in fields.items() if value is not None})
    if config.peft_type != "LORA":
        return "converted"
    patterns = ((config.alpha_pattern, config.lora_alpha), (config.rank_pattern, config.r))
    if any(value != usual for pattern, usual in patterns for value in pattern.values()):
        return "several"
    return config.lora_alpha / (math.sqrt(config.r) if config.use_rslora else config.r)
