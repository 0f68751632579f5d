"""Reads a PEFT adapter for a model that embeds or classifies, whose file may reach beyond the backbone."""

import re
from dataclasses import replace

import torch
from torch import Tensor

from lorahost.checkpoint.layout import ModuleSpec
from lorahost.checkpoint.pooling.backbone import read_backbone
from lorahost.checkpoint.pooling.heads import Head
from lorahost.checkpoint.pooling.labels import MAX_LABELS
from lorahost.errors import AdapterRefused, safe_repr
from lorahost.preparer.convert.adapter_task import CLASSIFIER_MODULES, has_classifier
from lorahost.preparer.convert.base_checkpoint import BaseCheckpoint
from lorahost.preparer.convert.module_names import ModuleResolver
from lorahost.preparer.convert.parsed_adapter import ParsedAdapter, ParsedLayer
from lorahost.preparer.convert.pissa_olora import subtract_initial_pairs
from lorahost.preparer.formats.peft import read_peft
from lorahost.preparer.formats.peft_config import PeftConfig

# With `bias`, PEFT also writes the parameters of a saved module under its wrapper's own names.
_WRAPPED = re.compile(
    r"(?P<module>.*\b(?:classifier|score|pooler|head)(?:\.dense|\.norm|\.out_proj)?)"
    r"\.(?:(?P<unused>original_module)|modules_to_save(?:\.(?!(?:dense|norm|out_proj)\.)[^.]+)?)"
    r"(?P<rest>(?:\.dense|\.norm|\.out_proj)?\.(?:weight|bias))"
)


def read_backbone_only(config: PeftConfig, tensors: dict[str, Tensor], base: BaseCheckpoint) -> ParsedAdapter:
    """For a model that sentence-transformers pools, which never calls BERT's own pooler."""
    unused = [key for key in tensors if "pooler" in key.split(".")]
    for key in unused:
        del tensors[key]
    parsed = read_peft(config, tensors, ModuleResolver(base.layout))
    if unused:
        parsed.note("Dropped", "its tensors for the model's own `pooler`, which pooling does not use")
    return parsed


def read_with_head(
    config: PeftConfig, tensors: dict[str, Tensor], base: BaseCheckpoint, head: Head
) -> ParsedAdapter:
    """Reads the head's layers as any others, and leaves their final parameters in `ParsedAdapter.head`."""
    _unwrap_copies(tensors)
    # A base with no head of its own may still hold its first layers, as BERT does its pooler.
    last = head.layers[-1].parameters
    original = {
        name for name in head.parameters if name in base.head_names and (base.pooler or name not in last)
    }

    def read_original(name: str) -> Tensor | None:
        return base.read_weight(name) if name in original else None

    saved = next((one for key, one in tensors.items() if _is_copy_of(key, last[0])), None)
    labels = _count_labels(read_original(last[0]) if saved is None else saved, last[0])
    modules = _modules(head, read_backbone(base.folder).hidden_size, labels)
    layout = replace(base.layout, modules=base.layout.modules | modules)
    parsed = read_peft(_with_saved_head(config, tensors, saved is not None), tensors, ModuleResolver(layout))
    own = replace(parsed, layers={name: parsed.layers.pop(name) for name in modules if name in parsed.layers})
    for name in head.parameters:
        module, _, parameter = name.rpartition(".")
        if name not in original and getattr(own.layers.get(module), parameter, None) is None:
            raise _random(name)
    subtract_initial_pairs(own, replace(base, layout=layout, read_weight=read_original))
    if any(
        one.pair or one.input_scale is not None or one.output_scale is not None for one in own.layers.values()
    ):
        parsed.scaling = "in_head"
    parsed.head = {}
    for name in modules:
        layer = own.layers.get(name)
        weight, bias = (
            copy if (copy := getattr(layer, part, None)) is not None else read_original(f"{name}.{part}")
            for part in ("weight", "bias")
        )
        assert weight is not None, "its absence was refused above"
        weight, bias = _fold(layer, weight, bias) if layer else (weight, bias)
        parsed.head[f"{name}.weight"] = weight
        if bias is not None:
            parsed.head[f"{name}.bias"] = bias
    return parsed


def _is_copy_of(key: str, parameter: str) -> bool:
    return f".{key.replace('.base_layer.', '.')}".endswith(f".{parameter}")


def _unwrap_copies(tensors: dict[str, Tensor]) -> None:
    for match in list(filter(None, map(_WRAPPED.fullmatch, tensors))):
        copy, key = tensors.pop(match[0]), match["module"] + match["rest"]
        if not match["unused"] and not torch.equal(tensors.setdefault(key, copy).float(), copy.float()):
            raise AdapterRefused(f"It holds differing copies of {safe_repr(key)}. Save one adapter, once.")


def _count_labels(weight: Tensor | None, name: str) -> int:
    if weight is None:
        raise _random(name)
    # A weight of another form is refused with the other shapes.
    count = max(1, len(weight)) if weight.ndim == 2 else 1
    if count > MAX_LABELS:
        raise AdapterRefused(f"Its head has {count:,} labels, and the limit is {MAX_LABELS:,}. Train fewer.")
    return count


def _modules(head: Head, hidden_size: int, labels: int) -> dict[str, ModuleSpec]:
    modules = {}
    for one in head.layers:
        if one.module and one.layer.kind == "linear":
            rows = labels if one is head.layers[-1] else hidden_size
            modules[one.module] = ModuleSpec("linear", (rows, hidden_size), one.has_bias)
        elif one.module:
            modules[one.module] = ModuleSpec("norm", (hidden_size,), one.has_bias)
    return modules


def _with_saved_head(config: PeftConfig, tensors: dict[str, Tensor], is_saved: bool) -> PeftConfig:
    """PEFT adds the head to modules_to_save as it loads a classifier. Its old releases did not save that."""
    if not is_saved or has_classifier([key for key in tensors if ".lora_" in key or ".ia3_" in key]):
        return config
    return config.model_copy(update={"modules_to_save": [*config.modules_to_save, *CLASSIFIER_MODULES]})


def _fold(layer: ParsedLayer, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The weight and bias that compute what the layer does with all of the adapter's changes."""
    module = layer.ref.module
    weight = layer.expect("saved weight", weight, *module.shape).float()
    if bias is not None and not module.has_bias:
        raise AdapterRefused(
            f"It has a bias for {layer.ref.name}, and transformers' layer has none. Train with "
            "AutoModelForSequenceClassification's own head."
        )
    bias = None if bias is None else layer.expect("saved bias", bias, len(weight)).float()
    if layer.pair:
        weight = weight + layer.pair[1].float() @ layer.pair[0].float()
    if layer.magnitude is not None:
        weight = weight * (layer.magnitude / weight.norm(dim=1))[:, None]
    if layer.input_scale is not None:
        weight = weight * layer.input_scale
    if layer.output_scale is not None:
        weight = weight * layer.output_scale[:, None]
        bias = None if bias is None else bias * layer.output_scale
    if layer.added_bias is not None:
        bias = layer.added_bias if bias is None else bias + layer.added_bias
    return weight, bias


def _random(parameter: str) -> AdapterRefused:
    return AdapterRefused(
        f"Neither it nor the base has {parameter}, which transformers would fill at random. Train it with "
        f'task_type SEQ_CLS and "{parameter.partition(".")[0]}" in modules_to_save, or serve it on the '
        "base that it was trained on."
    )
