"""The folder that vLLM is given for a model that embeds or classifies: that of its backbone alone."""

import json
from pathlib import Path

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_MAPPING_NAMES

from lorahost.checkpoint.layout import is_encoder
from lorahost.checkpoint.model_files import HEAD_FILE
from lorahost.checkpoint.model_task import CLASSIFIER_SUFFIX, MODULES_FILE, architecture_of
from lorahost.checkpoint.pooling.backbone import LIKE_ROBERTA
from lorahost.storage.interfaces import disk_errors
from lorahost.text import Json


def stage_backbone(staged: Path) -> Path:
    """Links the staged files into a folder beside them, but for those from which vLLM would build a pooler.

    vLLM would also take its length from them, where an adapter may have a longer one.
    """
    folder = staged.with_name("backbone")
    with disk_errors(f"The working folder {folder}"):
        folder.mkdir()
        for path in staged.iterdir():
            if path.is_file() and not _is_left_out(path.name):
                (folder / path.name).symlink_to(path)
        config = json.loads((staged / "config.json").read_bytes())
        (folder / "config.json").write_text(json.dumps(_without_head(config), indent=2))
    return folder


def _is_left_out(name: str) -> bool:
    return name in ("config.json", MODULES_FILE, HEAD_FILE) or "sentence_" in name


def _without_head(config: Json) -> Json:
    model_type, architecture = config["model_type"], architecture_of(config)
    if is_encoder(model_type):
        # The three are one architecture, and vLLM knows no CamemBERT by name.
        architecture = MODEL_MAPPING_NAMES["roberta" if model_type in LIKE_ROBERTA else model_type]
    elif architecture.endswith(CLASSIFIER_SUFFIX):
        # vLLM builds this class without its head.
        architecture = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type, architecture)
    # vLLM reads Gemma's name for this only under one of its architectures.
    attention = {"is_causal": False} if config.get("use_bidirectional_attention") is True else {}
    return config | attention | {"architectures": [architecture]}
