"""The compiled kernels in csrc/, where the install could build them and this processor can run them.

They check nothing, so whoever describes a call has checked its types and shapes.
"""

import ctypes
import importlib.util
from collections.abc import Sequence
from contextvars import ContextVar
from ctypes import Structure, c_bool, c_float, c_int, c_int32, c_int64, c_void_p
from enum import IntEnum
from functools import cache
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

# From here to `Rotary`, each name has its twin in calls.h, which says what the fields mean.
TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
INT4 = 3
PANEL, GROUP = 16, 64


class InstructionSet(IntEnum):
    """What the kernels run on. With `NONE`, torch does their work."""

    NONE = 0
    AVX2 = 1
    AVX512 = 2
    AVX512_BF16 = 3


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Rows(Structure):
    """A row for each token."""

    _fields_ = (("values", c_void_p), ("step", c_int64))


class Weight(Structure):
    """A layer's weight, in panels."""

    _fields_ = (
        *_fields(c_void_p, "panels scales"),
        ("panel_bytes", c_int64),
        *_fields(c_int32, "type scaled_inputs"),
    )


class Pool(Structure):
    """One layer's low-rank matrices for every slot."""

    _fields_ = (
        *_fields(c_void_p, "a b"),
        *_fields(c_int64, "a_step b_step"),
        *_fields(c_void_p, "ranks sizes"),
        *_fields(c_int32, "projections max_rank"),
    )


class Call(Structure):
    """The start of every call."""

    _fields_: ClassVar[Sequence[tuple[str, type]]] = _fields(c_int32, "kernel type")
    KERNEL: ClassVar[int]


class Linear(Call):
    """A linear layer, with its low-rank terms."""

    _fields_ = (
        *_fields(Rows, "y x"),
        *_fields(c_void_p, "weight bias pool slots"),
        *_fields(c_int32, "inputs outputs"),
    )
    KERNEL = 0


class RmsNorm(Call):
    """An RMS norm, which may first add a residual."""

    _fields_ = (
        *_fields(Rows, "y x sum residual"),
        ("weight", c_void_p),
        *_fields(c_int32, "heads size"),
        ("epsilon", c_float),
    )
    KERNEL = 1


class SiluAndMul(Call):
    """The gate of an MLP."""

    _fields_ = (*_fields(Rows, "y x"), ("size", c_int32))
    KERNEL = 2


class Rotary(Call):
    """A rotary embedding, in place."""

    _fields_ = (*_fields(Rows, "x positions"), ("angles", c_void_p), *_fields(c_int32, "heads size half"))
    KERNEL = 3


class Launch(NamedTuple):
    """One call of a kernel, with its fields in their order."""

    kind: type[Call]
    # Each has a row for each token, and the first is of the call's type.
    tensors: Sequence[Tensor | None]
    # The other fields. A tensor here is a constant, such as a bias, and is passed as its address.
    constants: Sequence[object]

    def call(self) -> Call:
        """It holds addresses only, so its owner keeps this alive."""
        first = self.tensors[0]
        assert first is not None
        return self.kind(
            self.kind.KERNEL,
            TYPES[first.dtype],
            *[() if one is None else (one.data_ptr(), one.stride(0) * one.itemsize) for one in self.tensors],
            *[one.data_ptr() if isinstance(one, Tensor) else one for one in self.constants],
        )


class LaunchRecorder(Protocol):
    """What is told of the launches in a forward pass."""

    def add_launch(self, launch: Launch) -> None: ...

    def add_unknown(self, name: str) -> None:
        """Notes work that no launch stands for."""


# Set while a forward pass is being recorded.
recorder: ContextVar[LaunchRecorder | None] = ContextVar("recorder", default=None)


@cache
def _library() -> ctypes.CDLL | None:
    spec = importlib.util.find_spec(f"{__package__}._kernels")
    if spec is None:
        return None
    # torch has loaded its OpenMP library by now, so the kernels run on torch's own threads.
    library = ctypes.CDLL(spec.origin)
    library.run.argtypes, library.run.restype = (c_void_p, *[c_int] * 4), c_bool
    return library


@cache
def instruction_set() -> InstructionSet:
    """The best that this processor has, but none above torch's, which ATEN_CPU_CAPABILITY can lower."""
    library = _library()
    allowed = {"AVX512": InstructionSet.AVX512_BF16, "AVX2": InstructionSet.AVX2}
    most = allowed.get(torch.backends.cpu.get_cpu_capability(), InstructionSet.NONE)
    return min(most, InstructionSet(library.best_instruction_set() if library else 0))


def takes(x: Tensor) -> bool:
    """Whether the kernels can read this tensor's last dimension."""
    return x.dtype in TYPES and x.is_cpu and x.stride(-1) == 1 and bool(instruction_set())


class CallList:
    """Calls that run one after another without a return to Python."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self._launches, self._calls = launches, [one.call() for one in launches]
        self._addresses = (c_void_p * len(launches))(*map(ctypes.addressof, self._calls))

    def run(self, rows: int) -> None:
        library = _library()
        assert library, "there is no instruction set without it"
        if not library.run(
            self._addresses, len(self._calls), rows, torch.get_num_threads(), instruction_set()
        ):
            raise MemoryError


def launch(kind: type[Call], rows: int, tensors: Sequence[Tensor | None], *constants: object) -> None:
    """Runs one kernel on the first rows of its tensors."""
    one = Launch(kind, tensors, constants)
    if recording := recorder.get():
        recording.add_launch(one)
    CallList((one,)).run(rows)
