"""LoRA on a mixture's experts, through vLLM's fused kernels."""

from typing import Any

from torch import Tensor

from lorahost.engine.lora.batch import Batch, Parts, Seat

_Matrices = tuple[list[Tensor], list[Tensor]]
# vLLM's w1, w2 and w3
_ORDER = ("gate", "down", "up")


class Experts:
    def __init__(self, layer: Any, batch: Batch) -> None:
        self._layer, self._batch = layer, batch
        experts, _, inner = layer.w2_lora_a_stacked[0].shape[1:]
        self.shapes: list[tuple[int, ...]] = [(experts, inner * layer.tp_size, layer.hidden_size)]
        self.refused: dict[str, str] = {}

    def arrange(self, members: list[Parts]) -> _Matrices:
        a, b = ([self._batch.for_engine(members[0][f"{name}_{part}"]) for name in _ORDER] for part in "ab")
        return a, b

    def install(self, seat: Seat, arranged: _Matrices | None) -> None:
        if arranged:
            self._layer.set_lora(seat.slot, *arranged)
        else:
            self._layer.reset_lora(seat.slot)
