"""Finds the scaling of an adapter as it is prepared, while its config is still at hand."""

import math
from pathlib import Path

from lorahost.adapters.prepared import Preparation
from lorahost.adapters.scaling import ScaledPreparation, Scaling
from lorahost.adapters.sources.file_names import PEFT
from lorahost.adapters.text_files import read_json


def with_scaling(preparation: Preparation, folder: Path) -> ScaledPreparation:
    """`folder` has the fetched files that it was prepared from."""
    return ScaledPreparation(**vars(preparation), scaling=_scaling(preparation.findings, folder))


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
