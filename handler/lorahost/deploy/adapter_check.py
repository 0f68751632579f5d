"""Judges an adapter by its config and its tensors' names and shapes, which needs no torch.

It refuses only what the server would. What depends on the values or on the base's layers is left to the
call that follows the upload.
"""

import re
from dataclasses import replace
from pathlib import Path

from lorahost.adapter_features import Feature
from lorahost.adapters.checksums import Checksums
from lorahost.adapters.limits import AdapterLimits, unsupported_by_settings
from lorahost.adapters.prepared import PreparedAdapter, Summary
from lorahost.adapters.reservation import reserve
from lorahost.adapters.sources import file_names
from lorahost.adapters.text_files import read_json
from lorahost.checkpoint.layout import Layout, ModuleSpec
from lorahost.checkpoint.safetensors_io import TensorSpan, read_header
from lorahost.deploy.deployed_server import DeployedServer
from lorahost.errors import AdapterRefused, safe_repr
from lorahost.preparer.convert.adapter_task import check_task
from lorahost.preparer.convert.base_name import other_base_warning
from lorahost.settings.schema import LARGEST_RANK
from lorahost.storage.folder import FolderStorage

_PEFT_TYPES = ("LORA", "ADALORA", "IA3")
# Part of a tensor's name -> the feature that it needs
_FEATURES = {
    ".lora_magnitude_vector": Feature.DORA,
    ".ia3_l": Feature.IA3,
    ".lora_B.bias": Feature.BIAS,
    ".trainable_tokens_delta": Feature.TOKENS,
}
# The A matrix of a projection in a plain text model. Other layouts name their modules in many ways.
_PROJECTION = re.compile(
    r"base_model\.model\.(?P<module>model\.layers\.(?P<layer>\d+)\.(?:self_attn|mlp)\.(?P<leaf>\w+_proj))"
    r"\.lora_A\.weight"
)
_HEADS = frozenset({"classifier", "score", "pooler", "head"})
_READ_THE_HIDDEN_STATE = ("q_proj", "k_proj", "v_proj", "qkv_proj", "gate_proj", "up_proj", "gate_up_proj")


def check_adapter(folder: Path, server: DeployedServer) -> list[str]:
    """Raises the refusal of a fetched adapter, or returns warnings."""
    present = sorted(path.name for path in folder.iterdir())
    pair = file_names.find_pair(present, "It")
    config = read_json(folder / pair.config) if pair.config.endswith(".json") else {}
    if config.get("peft_type", "LORA") not in _PEFT_TYPES:
        raise AdapterRefused(
            f"Its peft_type is {safe_repr(config['peft_type'])}, and only {', '.join(_PEFT_TYPES)} are "
            "served. Train one of those, or merge the adapter into the model."
        )
    storage, keys = FolderStorage(folder, "the adapter"), list[str]()
    for name in present:
        if name.endswith(".safetensors"):
            tensors = read_header(storage, name).tensors
            keys += tensors
            if server.task.pools:
                # Their pairs and scales are folded into plain layers, which take no slot.
                tensors = {key: span for key, span in tensors.items() if _HEADS.isdisjoint(key.split("."))}
            _check_shapes(tensors, server)
            _check_limits(folder / name, tensors, present, server)
    # The names of the tensors outweigh the config, and those in a pickle are not known here.
    about_task = check_task(folder, config, keys, server.task) if keys else None
    about_base = other_base_warning(config.get("base_model_name_or_path"), [server.settings.model_id or ""])
    return [warning for warning in (about_task, about_base) if warning]


def _check_shapes(tensors: dict[str, TensorSpan], server: DeployedServer) -> None:
    hidden = server.config.get("hidden_size")
    for key, span in tensors.items():
        match = _PROJECTION.fullmatch(key)
        if hidden and match and match["leaf"] in _READ_THE_HIDDEN_STATE and span.shape[1:] != (hidden,):
            raise AdapterRefused(
                f"{key} has the shape {list(span.shape)}, and the deployed base's hidden size is {hidden}. "
                "It was trained on another model: deploy that one."
            )


def _check_limits(
    weights: Path, tensors: dict[str, TensorSpan], files: list[str], server: DeployedServer
) -> None:
    """Has the server's own limits judge the least that this file can need once it is prepared."""
    settings = server.settings
    if server.may_allow_more:
        features = frozenset(Feature) if settings.adapter_features is None else settings.adapter_features
        rank = settings.max_lora_rank or LARGEST_RANK
        settings = settings.model_copy(update={"max_lora_rank": rank, "adapter_features": features})
    modules = {key: match["module"] for key in tensors if (match := _PROJECTION.fullmatch(key))}
    # The base as far as the adapter shows it. Its vocabulary is unknown, and so is left empty.
    known = dict.fromkeys(modules.values(), ModuleSpec("linear", ())) | {"": ModuleSpec("embedding", (0, 0))}
    layout = Layout("", known, embedding="", head="", tied=False, qkv_sizes=(0, 0, 0))
    # Stacked experts keep the ranks of all experts in one matrix.
    pairs = [span for key, span in tensors.items() if ".lora_A." in key and ".experts." not in key]
    summary = Summary(
        base=layout.fingerprint,
        rank=max((span.shape[0] for span in pairs if span.shape), default=0),
        features=tuple(feature for part, feature in _FEATURES.items() if any(part in key for key in tensors)),
        vocab_size=0,
        replaced_rows=0,
        peak=0,
        peak_tensor="",
    )
    limits = AdapterLimits(layout, reserve(settings, layout, []), "float32", settings.trust_adapter_code, {})
    reasons = unsupported_by_settings(settings, layout)
    unsupported = {key: reasons[module] for key, module in modules.items() if module in reasons}
    unprepared = PreparedAdapter(weights, "", 0, summary, tuple(files), Checksums("", ""))
    replace(limits, unsupported=unsupported).check(unprepared)
