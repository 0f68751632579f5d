"""PEFT's `target_parameters` on stacked experts, taken apart into a pair for each expert and projection."""

from torch import Tensor

from lorahost.errors import AdapterRefused, safe_repr
from lorahost.preparer.convert.module_names import ModuleResolver
from lorahost.preparer.convert.parsed_adapter import ParsedAdapter, ParsedLayer, unused
from lorahost.preparer.formats.peft_keys import TensorGroup
from lorahost.preparer.formats.peft_targets import Targets


def read_stacked_experts(
    group: TensorGroup, targets: Targets, resolver: ModuleResolver, parsed: ParsedAdapter
) -> None:
    config = targets.config
    if config.peft_type != "LORA" or config.use_dora or config.lora_bias or config.initialisation:
        group.refuse_rest("stacked experts take plain LoRA only")
    for nesting in ("", "inner."):
        a, b = group.take(f"{nesting}lora_A"), group.take(f"{nesting}lora_B")
        if a is not None and b is not None:
            _unstack(a, b, group, targets, resolver, parsed)
        elif a is not None or b is not None:
            ParsedLayer(group.ref, group.path).set_pair(a, b, 1)
    group.refuse_rest("stacked experts take plain LoRA only")


def _unstack(
    a: Tensor,
    b: Tensor,
    group: TensorGroup,
    targets: Targets,
    resolver: ModuleResolver,
    parsed: ParsedAdapter,
) -> None:
    count, inner, hidden = group.ref.module.shape
    if group.ref.module.has_swapped_pairs:
        a, b = _swap_halves(a, b, count, ParsedLayer(group.ref, group.path))
    # The keys do not say which parameter a pair is for, but no shape fits both.
    is_down = a.shape[-1:] == (inner,) and b.shape[:1] == (hidden,)
    parameter = "down_proj" if is_down else "gate_up_proj"
    spellings = [f"{name}.{parameter}" for name in group.names]
    rank = targets.rank(spellings)
    stack = ParsedLayer(group.ref, f"{group.path}.{parameter}")
    if a.shape[-1:] + b.shape[:1] in ((2 * inner, hidden), (hidden, inner)) and hidden not in (
        inner,
        2 * inner,
    ):
        raise AdapterRefused(
            f"The pair of {safe_repr(group.path)} is transposed, as older versions of PEFT saved it, and "
            "PEFT itself no longer loads it. Merge the adapter with the version that trained it."
        )
    stack.expect(
        f"A matrix (rank {rank} for each of {count} experts)", a, count * rank, inner if is_down else hidden
    )
    stack.expect("B matrix", b, hidden if is_down else 2 * inner, count * rank)
    if not targets.selects_parameter(spellings):
        raise unused(stack.path, "target_parameters in adapter_config.json does not name it")
    scaling = targets.scaling(spellings, rank)
    projections = ("down_proj",) if is_down else ("gate_proj", "up_proj")
    # A is ordered by expert and then rank, B by rank and then expert.
    for index in range(count):
        for projection, rows in zip(projections, b[:, index::count].chunk(len(projections)), strict=True):
            path = f"{group.path}.{index}.{projection}"
            layer = parsed.add(ParsedLayer(resolver.resolve(path, path), path))
            layer.set_pair(a[index * rank : (index + 1) * rank], rows, scaling)


def _swap_halves(a: Tensor, b: Tensor, count: int, stack: ParsedLayer) -> tuple[Tensor, Tensor]:
    """The pair whose product, for each expert, is the transpose of this pair's."""
    rank = max(1, len(stack.expect("A matrix", a, None, None)) // count)
    stack.expect("A matrix", a, count * rank, None)
    stack.expect("B matrix", b, None, count * rank)
    return (
        b.reshape(-1, rank, count).permute(2, 1, 0).flatten(0, 1),
        a.reshape(count, rank, -1).permute(2, 1, 0).flatten(1),
    )
