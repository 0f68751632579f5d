"""What has no weighted sum. Tokens, poolers and files must be equal in all parts, and the rest is refused."""

from collections.abc import Sequence

import torch

from lorahost.adapter_features import FEATURES, Feature
from lorahost.adapters.prepared import CODE_FILE, AdapterTensors
from lorahost.adapters.sources.file_names import GENERATION, TEMPLATE
from lorahost.checkpoint.pooling.pooler import POOLER_FILE
from lorahost.errors import AdapterRefused
from lorahost.preparer.merge.part import Part

_MERGEABLE = (Feature.BIAS, Feature.TOKENS)
_FIX = "Merge adapters that agree in that, or call each by itself."
_FILES = {
    CODE_FILE: f"their {CODE_FILE}",
    POOLER_FILE: "their pooler or head",
    TEMPLATE: "their chat template",
    GENERATION: "their stop tokens",
}
_ROWS = ("row_ids", "rows")


def check_features(parts: Sequence[Part]) -> None:
    for part in parts:
        if part.scaling == "in_head":
            raise AdapterRefused(
                f"{part} has low-rank pairs in its head or in the model's `pooler`, which are served added "
                "to the head's weights and cannot be weighted. Leave those layers out of target_modules."
            )
        for feature in part.prepared.summary.features:
            if feature not in _MERGEABLE:
                raise AdapterRefused(
                    f"{part} {FEATURES[feature].effect}, which cannot be merged exactly. Call it by itself, "
                    "or train it as a plain LoRA."
                )


def shared_files(parts: Sequence[Part]) -> dict[str, bytes]:
    first = parts[0].prepared
    files = {name: first.read_file(name) for name in first.files}
    for part in parts[1:]:
        for name in sorted({*files, *part.prepared.files}):
            own = part.prepared.read_file(name) if name in part.prepared.files else None
            if own != files.get(name):
                raise _differing(part, _FILES.get(name, f"their tokenizer ({name})"))
    return files


def shared_rows(parts: Sequence[Part]) -> AdapterTensors:
    """The rows of added and retrained tokens, which are kept as they are."""
    first, shared = parts[0], {}
    for part in parts:
        if part.prepared.summary.vocab_size != first.prepared.summary.vocab_size:
            raise _differing(part, "the size of their vocabulary")
    for module in sorted({module for part in parts for module in part.modules if part.has(module, "rows")}):
        for part in parts:
            if part.has(module, "rows") != first.has(module, "rows"):
                raise _differing(part, f"their added or retrained tokens in {module}")
        shared[module] = rows = {name: first.read(module, name) for name in _ROWS}
        for part in parts:
            if not all(torch.equal(part.read(module, name), rows[name]) for name in _ROWS):
                raise _differing(part, f"their added or retrained tokens in {module}")
            if part.has(module, "a"):
                # The prepared rows have the pair's term in them, at full strength.
                raise AdapterRefused(
                    f"{part} has both tokens of its own and a low-rank pair in {module}, which cannot be "
                    "weighted apart. Call it by itself, or train it without that pair."
                )
    return shared


def _differing(part: Part, what: str) -> AdapterRefused:
    return AdapterRefused(f"Parts 1 and {part.number} differ in {what}. {_FIX}")
