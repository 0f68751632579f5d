"""LoRA on a mixture's experts, through vLLM's fused kernels."""

from torch import Tensor
from vllm.lora.layers import FusedMoEWithLoRA

from lorahost.engine.worker.lora.context import LoRAContext, ModuleTensors, SlotAssignment

_Matrices = tuple[list[Tensor], list[Tensor]]
# vLLM's w1, w2 and w3
_ORDER = ("gate", "down", "up")


class AdaptedExperts:
    """The experts of one mixture layer."""

    def __init__(self, layer: FusedMoEWithLoRA, context: LoRAContext) -> None:
        self._layer, self._context = layer, context
        experts, _, inner = layer.w2_lora_a_stacked[0].shape[1:]
        self.shapes: list[tuple[int, ...]] = [(experts, inner * layer.tp_size, layer.hidden_size)]
        self.refused: dict[str, str] = {}

    def pack(self, members: list[ModuleTensors]) -> _Matrices:
        a, b = ([self._context.for_engine(members[0][f"{name}_{part}"]) for name in _ORDER] for part in "ab")
        return a, b

    def set_slot(self, assignment: SlotAssignment, packed: _Matrices | None) -> None:
        if packed:
            self._layer.set_lora(assignment.slot, *packed)
        else:
            self._layer.reset_lora(assignment.slot)
