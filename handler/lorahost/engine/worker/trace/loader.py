"""Runs vLLM's own weight loader on markers, to learn where each row of each source parameter goes.

The loader fills an unquantised copy of this rank's model that has no memory behind it. So the answer is
the same whether the real model was loaded from files or from chunks, and however it is quantised.
"""

import copy
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.core_model_loading import PrefixChange, WeightTransform, revert_weight_conversion
from vllm.config import CompilationMode, VllmConfig, set_current_vllm_config
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.offloader import NoopOffloader, get_offloader, set_offloader
from vllm.utils.torch_utils import set_default_torch_dtype

from lorahost.checkpoint.layout import Layout, build_empty_model, layout_of
from lorahost.engine import patch_table
from lorahost.engine.worker.trace.markers import ROW_BITS, Arguments, Marker, Named
from lorahost.engine.worker.trace.recorder import Origins, Recorder

log = logging.getLogger(__name__)

# What a model's code raises when it is given inputs that it did not expect.
MODEL_ERRORS = (RuntimeError, ValueError, TypeError, AttributeError, LookupError, AssertionError)
_ALLOCATIONS: tuple[object, ...] = (torch.empty, torch.zeros)


class Block(NamedTuple):
    """Consecutive rows of one of vLLM's parameters that all come from one source parameter, or from none."""

    source: str | None
    # The source's row for each of them. A stack of experts numbers its rows straight through.
    rows: Tensor


@dataclass(eq=False)
class Placement:
    """What one of vLLM's parameters holds, from its first row to its last."""

    # Its names in vLLM's model. It has several if modules share it.
    names: list[str]
    shape: tuple[int, ...]
    blocks: list[Block]
    # The sources' column for each of its columns, or -1.
    columns: Tensor


@dataclass
class LoaderTrace:
    """What vLLM's loader does on one rank, by transformers' names of the source's parameters."""

    layout: Layout
    # Every parameter of vLLM's that holds rows of a source. No entry if this rank does not load it.
    placements: dict[str, list[Placement]] = field(default_factory=dict)
    # The sources that the loader does more to than moving them.
    changed: set[str] = field(default_factory=set)
    # Why the loader could not be traced at all, if so.
    failure: str | None = None


def trace_loader(config: VllmConfig) -> LoaderTrace:
    model_config = config.model_config
    source = build_empty_model(
        Path(model_config.model),
        trust_remote_code=model_config.trust_remote_code,
        pools=model_config.runner_type == "pooling",
    )
    layout = layout_of(source)
    trace = _trace(config, source, layout, [])
    # Published checkpoints may have a prefix, such as `vision_model.`, that transformers no longer writes.
    prefixes = [
        one.reverse_transform() for one in reversed(layout.renamings) if isinstance(one, PrefixChange)
    ]
    if prefixes and (trace.failure or model_config.supports_multimodal_inputs):
        trace = max(trace, _trace(config, source, layout, prefixes), key=lambda one: len(one.placements))
    if trace.failure:
        log.warning("vLLM's weight loader for this model could not be traced: %s", trace.failure)
    return trace


def _trace(
    config: VllmConfig, source: PreTrainedModel, layout: Layout, prefixes: list[WeightTransform]
) -> LoaderTrace:
    try:
        with torch.inference_mode(False), torch.no_grad():
            return _load_markers(_unquantised(config), source, layout, prefixes)
    except MODEL_ERRORS as error:
        return LoaderTrace(layout, failure=f"{type(error).__name__}: {str(error)[:300]}")


def _load_markers(
    config: VllmConfig, source: PreTrainedModel, layout: Layout, prefixes: list[WeightTransform]
) -> LoaderTrace:
    weights, trace = dict(_markers(source, layout)), LoaderTrace(layout)
    sources = list(weights)
    for prefix in prefixes:
        weights = {prefix.rename_source_key(name)[0]: tensor for name, tensor in weights.items()}
    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(cast(torch.dtype, config.model_config.dtype)),
    ):
        model = _empty_model(config)
        with Recorder(model.parameters()) as recorder:
            # As `save_pretrained` would write them, which is how checkpoints are.
            cast(Callable[..., object], model.load_weights)(
                iter(revert_weight_conversion(source, weights).items())
            )
    recorder.forget_all_but(model.parameters())
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if origins := recorder.origins(parameter):
            names[origins].append(name)
    for origins, own in names.items():
        placement = Placement(own, origins.shape, list(_blocks(origins, sources)), origins.columns)
        for name in {block.source for block in placement.blocks if block.source}:
            trace.placements.setdefault(name, []).append(placement)
    trace.changed = {sources[number] for number in recorder.changed}
    return trace


def _markers(source: nn.Module, layout: Layout) -> Iterator[tuple[str, Tensor]]:
    """The source's tensors in order. Those that no adapter can change are zeros, with no memory either."""
    tensors = source.state_dict()
    if layout.tied:
        del tensors[f"{layout.head}.weight"]
    for number, (name, tensor) in enumerate(tensors.items()):
        module = layout.modules.get(name.rpartition(".")[0])
        if module and module.kind != "other" and tensor.ndim and tensor.is_floating_point():
            is_matrix = tensor.ndim == (3 if module.kind == "experts" else 2)
            yield name, Marker.of(number, tensor, is_transposed=module.is_transposed and is_matrix)
        else:
            yield name, torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)


def _blocks(origins: Origins, sources: list[str]) -> Iterator[Block]:
    numbers, sizes = (origins.rows >> ROW_BITS).unique_consecutive(return_counts=True)  # type: ignore[no-untyped-call]
    for number, rows in zip(
        numbers.tolist(), (origins.rows % 2**ROW_BITS).split(sizes.tolist()), strict=True
    ):
        yield Block(sources[number] if number >= 0 else None, rows)


class _MatricesWithoutMemory(TorchFunctionMode):
    """Puts new matrices on the meta device. Vectors stay real, as some layers read them in `__init__`."""

    def __torch_function__(
        self,
        function: Callable[..., Tensor],
        _types: object,
        arguments: Arguments = (),
        named: Named | None = None,
    ) -> object:
        named = named or {}
        if function in _ALLOCATIONS:
            empty = function(*arguments, **named | {"device": "meta"})
            if empty.ndim > 1:
                return empty
        return function(*arguments, **named)


def _empty_model(config: VllmConfig) -> nn.Module:
    offloader = get_offloader()
    set_offloader(NoopOffloader())
    try:
        with torch.device("cpu"), _MatricesWithoutMemory():
            model: nn.Module = initialize_model(config)
    finally:
        set_offloader(offloader)
    return model


def _unquantised(original: VllmConfig) -> VllmConfig:
    """A copy of the configuration with no quantisation, in which a model leaves no mark on the original."""
    config, model = copy.copy(original), copy.copy(original.model_config)
    compilation, described = copy.copy(original.compilation_config), copy.deepcopy(model.hf_config)
    for section in (described, described.get_text_config()):
        vars(section).pop("quantization_config", None)
    values: tuple[object, ...]
    for patches, instance, values in (
        (patch_table.TRACED_CONFIG, config, (model, compilation, None)),
        (patch_table.TRACED_MODEL_CONFIG, model, (described, described.get_text_config(), None)),
        (patch_table.TRACED_COMPILATION, compilation, (CompilationMode.NONE, {}, [])),
    ):
        for patch, value in zip(patches, values, strict=True):
            patch.apply_to(instance, value)
    return config
