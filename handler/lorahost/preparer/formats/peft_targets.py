"""Which modules a PEFT config selects, and at what rank and scaling, by PEFT's own matching rules."""

import math
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar

import regex

from lorahost.errors import AdapterRefused, safe_repr
from lorahost.preparer.convert.module_names import ModuleRef, as_trained
from lorahost.preparer.formats.peft_config import PeftConfig, Selection

MATCH_SECONDS = 1.0
TOTAL_SECONDS = 10.0
_MAX_PATTERN_LENGTH = 100_000
# `regex` unrolls counted repeats while it compiles, where no timeout applies.
_MAX_UNROLLED_LENGTH = 1_000_000

T = TypeVar("T")


def spellings(ref: ModuleRef, path: str) -> list[str]:
    """A module's name in this base, and in the model that was trained: a config may match either."""
    names = (ref.name, as_trained(path), path.removeprefix("base_model.model."))
    return list(dict.fromkeys(names))


def ends_with(name: str, endings: Sequence[str]) -> bool:
    return bool(endings) and any(name == ending or name.endswith(f".{ending}") for ending in endings)


class Targets:
    """A matcher of modules against the selections in one PEFT config, within a limit of time."""

    def __init__(self, config: PeftConfig) -> None:
        self.config = config
        self._compiled: dict[str, Any] = {}
        self._deadline = time.thread_time() + TOTAL_SECONDS

    @property
    def are_listed(self) -> bool:
        """Whether the config names its targets. If not, PEFT took its default, which the tensors show."""
        return self.config.target_modules is not None or bool(self.config.target_parameters)

    def selects(self, ref: ModuleRef, names: Sequence[str]) -> bool:
        if self.saves(names) or any(self._excludes(name) for name in names):
            return False
        return not self.are_listed or any(self._includes(ref, name) for name in names)

    def selects_parameter(self, names: Sequence[str]) -> bool:
        self._check_time()
        return any(ends_with(name, self.config.target_parameters) for name in names)

    def saves(self, names: Sequence[str]) -> bool:
        """Whether modules_to_save names the module, or one that contains it."""
        self._check_time()
        return any(f".{saved}." in f".{name}." for saved in self.config.modules_to_save for name in names)

    def names_embedding_or_head(self, selection: Selection) -> bool:
        """Whether the selection has either by its bare name, as ensure_weight_tying requires."""
        ends = ("embed_tokens", "lm_head")
        if isinstance(selection, str):
            return any(self._match(selection, end) for end in ends)
        return any(ends_with(name, ends) for name in selection or ())

    def rank(self, names: Sequence[str]) -> int:
        rank = self._first(self.config.rank_pattern, names, self.config.r)
        if not isinstance(rank, int):
            raise AdapterRefused("rank_pattern must map each pattern to a rank. Correct adapter_config.json.")
        return rank

    def scaling(self, names: Sequence[str], rank: int) -> float:
        alpha = self._first(self.config.alpha_pattern, names, self.config.lora_alpha)
        return alpha / (math.sqrt(rank) if self.config.use_rslora else rank)

    def common_scaling(self) -> float | Literal["several"]:
        config = self.config
        patterns = ((config.alpha_pattern, config.lora_alpha), (config.rank_pattern, config.r))
        if any(value != usual for pattern, usual in patterns for value in pattern.values()):
            return "several"
        return self.scaling([], config.r)

    def _excludes(self, name: str) -> bool:
        excluded = self.config.exclude_modules or []
        return bool(self._match(excluded, name)) if isinstance(excluded, str) else ends_with(name, excluded)

    def _includes(self, ref: ModuleRef, name: str) -> bool:
        targets = self.config.target_modules or []
        if not isinstance(targets, str):
            return name in targets or (ends_with(name, targets) and self._in_chosen_layer(name))
        if targets.lower() == "all-linear":
            return ref.module.kind == "linear"
        return bool(self._match(targets, name))

    def _in_chosen_layer(self, name: str) -> bool:
        chosen, stacks = self.config.layers_to_transform, self.config.layers_pattern
        if chosen is None or chosen == []:
            return True
        stacks = [stacks] if isinstance(stacks, str) and stacks else stacks
        starts = [rf"(?:^|.*?\.){stack}" for stack in stacks] if stacks else [r".*?\.[^.]*"]
        for start in starts:
            if match := self._match(rf"{start}\.(?P<idx>\d+)\..*", name):
                number = match["idx"]
                return number is not None and int(number) in ([chosen] if isinstance(chosen, int) else chosen)
        return False

    def _first(self, patterns: Mapping[str, T], names: Sequence[str], default: T) -> T:
        for pattern, value in patterns.items():
            if any(self._match(rf"(.*\.)?({pattern})", name) for name in names):
                return value
        return default

    def _match(self, pattern: str, name: str) -> Any:
        self._check_time()
        if pattern not in self._compiled:
            self._compiled[pattern] = _compile(pattern)
        try:
            return self._compiled[pattern].fullmatch(name, timeout=MATCH_SECONDS)
        except (TimeoutError, MemoryError):
            raise _too_costly(f"The pattern {safe_repr(pattern)}") from None

    def _check_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise _too_costly("The selection of modules")


def _compile(pattern: str) -> Any:
    unrolled = len(pattern)
    for count in re.findall(r"\{\s*(\d+)", pattern[:_MAX_PATTERN_LENGTH]):
        unrolled = min(unrolled * max(int(count[:9]), len(count)), _MAX_UNROLLED_LENGTH)
    if len(pattern) > _MAX_PATTERN_LENGTH or unrolled >= _MAX_UNROLLED_LENGTH:
        raise _too_costly(f"The pattern {safe_repr(pattern)}")
    try:
        # PEFT uses `re`, so that decides what is valid. `regex` is here for its timeout.
        re.compile(pattern)
        return regex.compile(pattern, cache_pattern=False)
    except (re.error, regex.error, RecursionError, OverflowError, ValueError):
        raise AdapterRefused(
            f"{safe_repr(pattern)} from adapter_config.json is not a regular expression. Correct it, or list "
            "the modules by name."
        ) from None


def _too_costly(subject: str) -> AdapterRefused:
    return AdapterRefused(f"{subject} in adapter_config.json takes too long to match. Simplify it.")
