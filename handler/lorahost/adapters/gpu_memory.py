"""How one GPU's memory is shared among weights, adapter slots and the KV cache, by arithmetic on shapes."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from lorahost.adapter_features import Feature
from lorahost.adapters.reservation import (
    ENGINE_RANKS,
    OPTIONAL_KIND_OF,
    RANK_OPTIONS,
    OptionalKind,
    Reservation,
    engine_rank,
    is_targeted,
)
from lorahost.checkpoint.layout import Layout, ModuleSpec, is_encoder
from lorahost.checkpoint.model_config import quantisation_method
from lorahost.checkpoint.model_files import ModelFiles
from lorahost.checkpoint.verify import degrees, serving_dtype
from lorahost.settings import Settings

# An allowance for activations, CUDA graphs and the driver, which vLLM measures as it starts.
WORKSPACE = 2 * 2**30
_VLLM_DEFAULT_UTILISATION = 0.92
# The projections whose inputs are divided among the ranks. The others' outputs are.
_ROW_PARALLEL = ("o_proj", "out_proj", "down_proj", "c_proj", "dense", "dense_4h_to_h", "fc2", "w2")


class Gpus(NamedTuple):
    """The GPUs of one machine."""

    devices: int
    mebibytes_each: int


@dataclass(frozen=True)
class GpuMemory:
    """A model on a machine's GPUs. All sizes are bytes on one GPU, with pipeline stages taken as equal."""

    settings: Settings
    model: ModelFiles
    layout: Layout
    gpus: Gpus

    @cached_property
    def degrees(self) -> tuple[int, int]:
        return degrees(self.settings, self.model, self.gpus.devices)

    @cached_property
    def usable(self) -> int:
        text = self.settings.engine_options.get("gpu_memory_utilization", _VLLM_DEFAULT_UTILISATION)
        # Given the KV cache's size, vLLM ignores the utilisation.
        return int(
            self.gpus.mebibytes_each * 2**20 * (1 if self._count("kv_cache_memory_bytes") else float(text))
        )

    @cached_property
    def weights(self) -> int:
        total = self.model.weight_bytes
        if not (self.model.manifest or quantisation_method(self.model.config)):
            # The files' size would mislead: loading may narrow or quantise them, and leave towers out.
            projection = 1 if self.settings.quantize else self._width
            total = sum(
                _parameters(spec) * (projection if spec.kind in ("linear", "experts") else self._width)
                for name, spec in self.layout.modules.items()
                if (spec.is_text or self.settings.takes_images)
                and not (spec.kind == "head" and self.layout.tied)
            )
        offloaded = float(self.settings.engine_options.get("cpu_offload_gb", 0)) * 2**30
        return max(0, int(total / math.prod(self.degrees) - offloaded))

    @cached_property
    def longest_request(self) -> int:
        """In tokens. 0 where vLLM is told to choose what fits."""
        own, given = self.layout.kv_cache.max_positions, self._count("max_model_len")
        return own if given is None else min(given, own or given)

    @cached_property
    def has_kv_cache(self) -> bool:
        """A model whose tokens attend both ways reads each input in one step, and keeps nothing."""
        config = self.model.config
        is_causal = config.get("is_causal", True) and config.get("use_bidirectional_attention") is not True
        return not self.model.task.pools or (is_causal and not is_encoder(self.layout.model_type))

    @cached_property
    def kv_cache_needed(self) -> int:
        """vLLM starts only if the KV cache holds one request of the longest length."""
        if not self.has_kv_cache:
            return 0
        return self._count("kv_cache_memory_bytes") or self.kv_cache_for(self.longest_request)

    def kv_cache_for(self, tokens: int) -> int:
        tensor, pipeline = self.degrees
        is_8_bit = "8" in self.settings.engine_options.get("kv_cache_dtype", "")
        return self.layout.kv_cache.values(tokens, tensor) * (1 if is_8_bit else self._width) // pipeline

    def slots(self, reserved: Reservation | None) -> dict[str, int]:
        """What each kind of slot takes. The features that need only vectors are too small to count."""
        if reserved is None:
            return {}
        (tensor, pipeline), count = self.degrees, self.settings.max_loras
        values: Counter[str] = Counter()
        for name, spec in self.layout.modules.items():
            if not (spec.is_text and is_targeted(name, self.settings.lora_target_modules)):
                continue
            if kind := OPTIONAL_KIND_OF.get(spec.kind):
                values[kind] += count * reserved.optional_ranks[kind] * _pair_values(name, spec, tensor)
            elif spec.kind == "linear":
                values["linear"] += count * reserved.rank * _pair_values(name, spec, tensor)
        vocabulary, hidden = self.layout.modules[self.layout.embedding].shape
        ends = 2 if self.layout.head else 1
        values[Feature.TOKENS] = ends * (count + 1) * reserved.token_rows * hidden
        if Feature.VOCABULARY in reserved.features:
            matrices = ends * self.settings.max_vocabulary_adapters
            values[Feature.VOCABULARY] = matrices * (vocabulary + reserved.token_rows) * hidden
        return {kind: size * self._width // pipeline for kind, size in values.items() if size}

    def left_for_kv_cache(self, reserved: Reservation | None) -> int:
        return self.usable - self.weights - WORKSPACE - sum(self.slots(reserved).values())

    def fit(self, reserved: Reservation, needed: dict[OptionalKind, int]) -> Reservation:
        """Lowers the optional ranks that no setting fixes, if the KV cache would be too small otherwise.

        A lowered kind gets no more than it leaves to the KV cache, and no less than `needed`.
        """
        for kind, option in RANK_OPTIONS.items():
            if (
                self.left_for_kv_cache(reserved) >= self.kv_cache_needed
                or getattr(self.settings, option) is not None
            ):
                continue
            choices = [
                replace(reserved, optional_ranks=reserved.optional_ranks | {kind: rank})
                for rank in reversed((0, *ENGINE_RANKS))
                if engine_rank(needed[kind]) <= rank <= reserved.optional_ranks[kind]
            ]
            modest = [one for one in choices if self.slots(one).get(kind, 0) <= self.left_for_kv_cache(one)]
            fitting = [
                one for one in modest or choices[-1:] if self.left_for_kv_cache(one) >= self.kv_cache_needed
            ]
            # Where no rank fits, the arithmetic may be too cautious, so vLLM's measurement decides.
            reserved = (fitting or modest or [reserved])[0]
        return reserved

    @cached_property
    def _width(self) -> int:
        return 4 if serving_dtype(self.settings, self.model) == "float32" else 2

    def _count(self, option: str) -> int | None:
        """One of vLLM's counts, in which 2k is 2,000 and 2K is 2,048. 0 stands for `auto`."""
        text = self.settings.engine_options.get(option)
        if text is None:
            return None
        if text in ("-1", "auto"):
            return 0
        if text.isdecimal():
            return int(text)
        return int(
            float(text[:-1]) * (1000 if text[-1].islower() else 1024) ** " kmgt".index(text[-1].lower())
        )


def _parameters(spec: ModuleSpec) -> int:
    return math.prod(spec.shape) * (3 if spec.kind == "experts" else 1)


def _pair_values(name: str, spec: ModuleSpec, tensor: int) -> int:
    """The values in a layer's A and B matrices on one rank, for each unit of LoRA rank."""
    if spec.kind == "experts":
        experts, inner, hidden = spec.shape
        return 3 * experts * (hidden + inner // tensor)
    if spec.kind != "linear":
        return sum(spec.shape)
    is_row_parallel = name.rpartition(".")[2] in _ROW_PARALLEL and not name.endswith(".intermediate.dense")
    whole, divided = spec.shape if is_row_parallel else reversed(spec.shape)
    return whole + divided // tensor
