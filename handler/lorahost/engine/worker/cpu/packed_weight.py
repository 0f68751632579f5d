"""A linear layer's weight, laid out for the compiled kernel."""

import ctypes
import mmap
from contextlib import suppress

import torch
from torch import Tensor, nn

from lorahost.engine.worker.cpu import kernels
from lorahost.engine.worker.cpu.kernels import GROUP, PANEL

_REGION = 64 * 2**20
_CACHE_LINE = 64


class _HugePages:
    """Memory for weights. Small ones share huge pages, which are quicker both to fill and to read."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        size = shape.numel() * dtype.itemsize
        if size > len(self._rest):
            # Gives back the weights that were packed so far, which glibc would keep for later use.
            ctypes.CDLL(None).malloc_trim(0)
            region = mmap.mmap(-1, max(size, _REGION), mmap.MAP_PRIVATE)
            # Some kernels have no huge pages.
            with suppress(OSError):
                region.madvise(mmap.MADV_HUGEPAGE)
            self._rest = torch.frombuffer(region, dtype=torch.uint8)
        taken, self._rest = self._rest[:size], self._rest[size + -size % _CACHE_LINE :]
        return taken.view(dtype).view(shape)


_memory = _HugePages()


class PackedWeight:
    """`Weight` in calls.h, with the tensors that it points to."""

    def __init__(
        self, shape: tuple[int, int], dtype: torch.dtype, values: Tensor, scales: Tensor | None
    ) -> None:
        (self.outputs, self.inputs), self.dtype = shape, dtype
        self._panels, self._scales = _panels(values), None if scales is None else _panels(scales)
        panels, size = self._panels.data_ptr(), self._panels[0].nbytes
        if self._scales is None:
            self._weight = kernels.Weight(panels, None, size, kernels.TYPES[dtype])
        else:
            scaled_inputs = 2 * self.inputs // self._scales.shape[1]
            self._weight = kernels.Weight(panels, self._scales.data_ptr(), size, kernels.INT4, scaled_inputs)

    @classmethod
    def of_floats(cls, weight: Tensor) -> "PackedWeight":
        outputs, inputs = weight.shape
        values = nn.functional.pad(weight, (0, 1)) if inputs % 2 and weight.itemsize == 2 else weight
        if weight.dtype == torch.bfloat16:
            values = values.contiguous().view(torch.int32)
        return cls((outputs, inputs), weight.dtype, values, None)

    @classmethod
    def of_4_bits(cls, words: Tensor, scales: Tensor, zeros: Tensor) -> "PackedWeight":
        """As GPTQ has them: words [inputs / 8, outputs], and scales and zeros [groups, outputs]."""
        pairs = torch.stack([scales, zeros.to(scales.dtype)], 1).flatten(0, 1)
        return cls((words.shape[1], 8 * len(words)), scales.dtype, words.T, pairs.T)

    def linear(
        self, x: Tensor, bias: Tensor | None, pool: int | None = None, slots: Tensor | None = None
    ) -> Tensor:
        """x W^T + bias. With the address of a `Pool` and each row's slot, the low-rank terms too."""
        if x.dtype != self.dtype or x.shape[-1] != self.inputs:
            raise RuntimeError(
                f"A layer for {self.inputs} {self.dtype} inputs was given {x.shape} of {x.dtype}."
            )
        rows = x if x.ndim == 2 else x.reshape(-1, self.inputs)
        if rows.stride(1) != 1:
            rows = rows.clone(memory_format=torch.contiguous_format)
        if bias is not None and (bias.dtype, bias.shape, bias.stride()) != (
            self.dtype,
            (self.outputs,),
            (1,),
        ):
            bias = bias.to(self.dtype).expand(self.outputs).contiguous()
        count = rows.shape[0]
        assert slots is None or count <= slots.shape[0], "a step has no more tokens than vLLM allows"
        y, weight = torch.empty(count, self.outputs, dtype=self.dtype), ctypes.addressof(self._weight)
        kernels.launch(kernels.Linear, count, (y, rows), weight, bias, pool, slots, self.inputs, self.outputs)
        return y if x.ndim == 2 else y.view(*x.shape[:-1], self.outputs)

    def __call__(self, x: Tensor, _weight: Tensor, bias: Tensor | None) -> Tensor:
        """Stands in for a layer's `cpu_linear`."""
        return self.linear(x, bias)


def _panels(values: Tensor) -> Tensor:
    """[outputs, n] as [panels, n, PANEL], with zeros up to a whole group of outputs."""
    if missing := -len(values) % GROUP:
        values = nn.functional.pad(values, (0, 0, 0, missing))
    panels = torch.unflatten(values, 0, (-1, PANEL)).transpose(1, 2)
    return _memory.empty(panels.shape, values.dtype).copy_(panels)
