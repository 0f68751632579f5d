"""What PEFT saves beside the pairs: copies of layers, biases and trained tokens, tied as PEFT ties them."""

import torch
from torch import Tensor

from lorahost.checkpoint.layout import Layout
from lorahost.errors import AdapterRefused, safe_repr
from lorahost.preparer.convert.module_names import ModuleRef
from lorahost.preparer.convert.parsed_adapter import ParsedAdapter, ParsedLayer, unused
from lorahost.preparer.formats.peft_keys import TensorGroup
from lorahost.preparer.formats.peft_targets import Targets, ends_with


class SavedLayers:
    """A reader of the saved copies, biases and trained tokens in a PEFT adapter."""

    def __init__(self, targets: Targets, layout: Layout) -> None:
        self.targets, self.layout = targets, layout
        self._embedding_and_head = [
            ModuleRef(name, layout.modules[name]) for name in (layout.embedding, layout.head) if name
        ]
        # The modules that have a copy of their own, through modules_to_save.
        self._own: set[str] = set()
        # Copies of the matrix that a tied embedding and head share.
        self._shared: list[Tensor] = []
        config = targets.config
        ensured = layout.tied and config.ensure_weight_tying
        self._ties_copies = ensured and targets.names_embedding_or_head(config.modules_to_save)
        self._ties_pairs = (
            ensured and not self._ties_copies and targets.names_embedding_or_head(config.target_modules)
        )

    def ties(self, name: str) -> bool:
        """Whether ensure_weight_tying adapts this module, whatever target_modules says."""
        return self._ties_pairs and name in (self.layout.embedding, self.layout.head)

    def read(self, group: TensorGroup, layer: ParsedLayer) -> None:
        is_embedding_or_head = layer.ref in self._embedding_and_head
        is_own = self.targets.saves(group.names) or (is_embedding_or_head and self._ties_copies)
        for parameter in ("weight", "bias"):
            plain, base = group.take(parameter), group.take(f"base.{parameter}")
            if is_own:
                copy = _agreed(layer, plain, group.take(f"saved.{parameter}"))
            else:
                copy = base = _agreed(layer, plain, base)
            if parameter == "bias":
                layer.bias = copy
                continue
            layer.weight = copy
            if is_own and copy is not None:
                self._own.add(layer.ref.name)
            if is_embedding_or_head and self.layout.tied and base is not None:
                self._shared.append(base)
        if (rows := group.take("trainable_tokens_delta")) is not None:
            self._read_tokens(rows, group, layer)

    def finish(self, parsed: ParsedAdapter) -> None:
        if self.layout.tied:
            embedding, head = (
                parsed.layers.get(end.name) or parsed.add(ParsedLayer(end, end.name))
                for end in self._embedding_and_head
            )
            self._tie(embedding, head)
        for name, module in self.layout.modules.items():
            if name not in self._own and module.shape and self.targets.saves([name]):
                raise AdapterRefused(
                    f"modules_to_save names {name}, but no weight was saved for it. Save the adapter "
                    "again, or remove the name if that layer was not trained."
                )
        for end in self._embedding_and_head:
            layer = parsed.layers.get(end.name)
            if self._token_ids(end, [end.name]) and not (layer and layer.tokens):
                raise AdapterRefused(
                    f"trainable_token_indices names tokens of {end.name}, but their rows were not saved. "
                    "Use the config and weights of one training run."
                )
            if layer and layer.tokens and (layer.pair or end.name in self._own):
                raise AdapterRefused(
                    f"{end.name} has trained tokens and is also in target_modules or modules_to_save, "
                    "which PEFT does not run either. Train it in one of these ways."
                )

    def _read_tokens(self, rows: Tensor, group: TensorGroup, layer: ParsedLayer) -> None:
        ids = self._token_ids(layer.ref, group.names)
        if not ids and self.layout.tied and layer.ref.name == self.layout.head:
            ids = self._token_ids(self._embedding_and_head[0], [self.layout.embedding])
        if not ids or layer.ref not in self._embedding_and_head:
            raise unused(group.keys["trainable_tokens_delta"], "trainable_token_indices does not name it")
        layer.expect("trained rows", rows, len(ids), layer.ref.module.shape[1])
        # Despite their name, PEFT's deltas are the whole rows.
        layer.tokens = dict(zip(ids, rows, strict=True))

    def _token_ids(self, ref: ModuleRef, names: list[str]) -> list[int]:
        indices = self.targets.config.trainable_token_indices or []
        if isinstance(indices, list):
            return indices if ref.name == self.layout.embedding else []
        return next((ids for key, ids in indices.items() if any(ends_with(n, [key]) for n in names)), [])

    def _tie(self, embedding: ParsedLayer, head: ParsedLayer) -> None:
        shared = _agreed(head, *self._shared)
        if self._ties_copies:
            shared = _agreed(head, embedding.weight, head.weight)
            self._own.update(end.name for end in self._embedding_and_head if shared is not None)
        for layer in (embedding, head):
            if layer.weight is None:
                layer.weight = shared
        head.tokens = head.tokens or embedding.tokens
        if self._ties_pairs and embedding.pair and not head.pair:
            a, b = embedding.pair
            if embedding.magnitude is not None or embedding.scaling != self.targets.scaling(
                [head.path], len(a)
            ):
                raise AdapterRefused(f"{head.path} has no tensors of its own. Save the adapter again.")
            head.pair = (b.T, a.T)


def _agreed(layer: ParsedLayer, *copies: Tensor | None) -> Tensor | None:
    """The one value of copies that PEFT loads into one parameter. Copies that differ are refused."""
    present = [copy for copy in copies if copy is not None]
    for other in present[1:]:
        if not torch.equal(present[0], other.to(present[0].dtype)):
            raise AdapterRefused(
                f"It holds differing copies of {safe_repr(layer.path)}, or of the matrix tied to it, and "
                "PEFT would keep only one. If training untied the embedding and head, list both in "
                "modules_to_save and turn ensure_weight_tying off."
            )
    return present[0] if present else None
