"""PEFT's LoRA, DoRA, AdaLoRA and IA3 adapters."""

from torch import Tensor

from lorahost.checkpoint.layout import FUSED
from lorahost.errors import AdapterRefused, safe_repr
from lorahost.preparer.convert.module_names import ModuleRef, ModuleResolver, check_depth, members
from lorahost.preparer.convert.parsed_adapter import ParsedAdapter, ParsedLayer, unused
from lorahost.preparer.formats.peft_config import PeftConfig
from lorahost.preparer.formats.peft_experts import read_stacked_experts
from lorahost.preparer.formats.peft_keys import TensorGroup, drop_zero_pairs, group_tensors
from lorahost.preparer.formats.peft_saved import SavedLayers
from lorahost.preparer.formats.peft_targets import Targets


def read_peft(config: PeftConfig, tensors: dict[str, Tensor], resolver: ModuleResolver) -> ParsedAdapter:
    parsed, targets = ParsedAdapter("PEFT", config.kind), Targets(config)
    if config.peft_type == "LORA":
        parsed.scaling = targets.common_scaling()
    saved = SavedLayers(targets, resolver.layout)
    read_tuner = {"LORA": _read_lora, "ADALORA": _read_adalora, "IA3": _read_ia3}[config.peft_type]
    is_plain = config.peft_type == "LORA" and not (
        config.use_dora or config.lora_bias or config.initialisation
    )
    if untrained := drop_zero_pairs(tensors, resolver, is_plain=is_plain):
        parsed.note_zero_pairs()
    adapted = {ref.name for path in untrained if (ref := resolver.find(path))}
    for name, group in group_tensors(tensors, resolver).items():
        if group.ref.module.kind == "experts":
            read_stacked_experts(group, targets, resolver, parsed)
            adapted.add(name)
            continue
        layer = parsed.add(ParsedLayer(group.ref, group.path))
        saved.read(group, layer)
        if not group.tensors:
            continue
        if not (_is_parameter(group, targets) or targets.selects(group.ref, group.names) or saved.ties(name)):
            group.refuse_rest(
                "adapter_config.json does not select its layer (see target_modules, exclude_modules, "
                "layers_to_transform and modules_to_save)"
            )
        read_tuner(group, layer, targets)
        group.refuse_rest(f"by adapter_config.json this is {config.kind}, which has no such parameter there")
        adapted.add(name)
    saved.finish(parsed)
    _check_absent(adapted, targets, resolver, parsed)
    return parsed


def _is_parameter(group: TensorGroup, targets: Targets) -> bool:
    has_any = bool(targets.config.target_parameters)
    return has_any and targets.selects_parameter([f"{name}.weight" for name in group.names])


def _read_lora(group: TensorGroup, layer: ParsedLayer, targets: Targets) -> None:
    config, is_embedding = targets.config, layer.ref.module.kind == "embedding"
    stem = "lora_embedding" if is_embedding else "lora"
    a, b = group.take(f"{stem}_A"), group.take(f"{stem}_B")
    if a is None and b is None:
        return
    names = [f"{name}.weight" for name in group.names] if _is_parameter(group, targets) else group.names
    rank = targets.rank(names)
    layer.set_pair(a, b, targets.scaling(names, rank))
    _check_rank(layer, rank, "r or rank_pattern")
    layer.initialisation = None if is_embedding else config.initialisation
    rows, _ = layer.sizes
    if config.use_dora:
        layer.magnitude = layer.expect(
            "magnitude", _required(group, "lora_magnitude_vector", "use_dora"), rows
        )
    if config.lora_bias:
        bias = layer.expect("bias", _required(group, "lora_B.bias", "lora_bias"), rows)
        layer.added_bias = bias.float() * layer.scaling


def _read_adalora(group: TensorGroup, layer: ParsedLayer, targets: Targets) -> None:
    config = targets.config
    a, b, values = group.take("lora_A"), group.take("lora_B"), _required(group, "lora_E", "AdaLoRA")
    if config.rank_pattern and all(part is not None and not part.numel() for part in (a, b, values)):
        return  # every rank of this layer was pruned
    if config.lora_alpha <= 0 or layer.ref.module.kind == "embedding":
        raise unused(group.path, "AdaLoRA needs a linear layer and a lora_alpha above zero")
    if a is not None:
        layer.expect("A matrix", a, None, None)
        a = a.float() * layer.expect("singular values", values, len(a), 1)
    # PEFT divides by the starting rank, however many were pruned since.
    layer.set_pair(a, b, config.lora_alpha / (config.init_r + 1e-5))
    if not config.rank_pattern:
        _check_rank(layer, config.init_r, "init_r")


def _read_ia3(group: TensorGroup, layer: ParsedLayer, targets: Targets) -> None:
    scale = group.take("ia3_l")
    if scale is None:
        return
    if layer.ref.module.kind == "embedding":
        raise unused(group.keys["ia3_l"], "IA3 does not apply to an embedding")
    rows, columns = layer.sizes
    # feedforward_modules get a row, for their input. All others get a column, for their output.
    if scale.shape[:1] == (1,) and scale.numel() > 1:
        layer.input_scale = layer.expect("IA3 vector", scale, 1, columns)[0]
    else:
        layer.output_scale = layer.expect("IA3 vector", scale, rows, 1)[:, 0]


def _required(group: TensorGroup, role: str, setting: str) -> Tensor:
    tensor = group.take(role)
    if tensor is None:
        raise AdapterRefused(
            f"{safe_repr(group.path)} has no {role}, which {setting} needs. Use the config and weights of "
            "one training run."
        )
    return tensor


def _check_rank(layer: ParsedLayer, rank: int, fields: str) -> None:
    if layer.pair and len(layer.pair[0]) != rank:
        raise AdapterRefused(
            f"{safe_repr(layer.path)} has rank {len(layer.pair[0])}, but {fields} in adapter_config.json "
            f"says {rank}, so its scaling is unknown. Use the config and weights of one training run."
        )


def _check_absent(
    adapted: set[str], targets: Targets, resolver: ModuleResolver, parsed: ParsedAdapter
) -> None:
    """Warns of selected modules that have no tensors, or refuses them if PEFT would not leave them alone."""
    if not targets.are_listed:
        return
    covered = adapted | {name for name, layer in parsed.layers.items() if layer.pair}
    for fused in {f"{name.rpartition('.')[0]}.{leaf}" for name in adapted for leaf in FUSED}:
        parts = members(resolver.layout, fused) or {}
        if fused in adapted or (fused in resolver.layout.modules and adapted & parts.keys()):
            covered |= {fused, *parts}
    absent = [
        name
        for name, module in resolver.layout.modules.items()
        if name not in covered and _is_selected(ModuleRef(name, module), targets)
    ]
    if not absent:
        return
    check_depth(absent, adapted, ", or name the trained layers in layers_to_transform")
    summary = f"adapter_config.json selects {len(absent)} layers that have no tensors, such as {absent[0]}"
    if not (targets.config.init_lora_weights and targets.config.init_ia3_weights):
        raise AdapterRefused(f"{summary}, and PEFT would fill them at random. List them in exclude_modules.")
    parsed.warnings.append(f"{summary}. They stay as in the base model, as they do in PEFT.")


def _is_selected(ref: ModuleRef, targets: Targets) -> bool:
    name, kind = ref.name, ref.module.kind
    if kind == "experts":
        return targets.selects_parameter([f"{name}.gate_up_proj", f"{name}.down_proj"])
    return kind in ("linear", "embedding", "head") and targets.selects(ref, [name])
