"""Reads the base's parameters, and compares an adapter's saved copies with them."""

import torch
from torch import Tensor

from lorahost.errors import AdapterRefused
from lorahost.preparer.convert.base_checkpoint import BaseCheckpoint

_ROWS_AT_ONCE = 4096


def base_parameter(base: BaseCheckpoint, module: str, parameter: str, purpose: str) -> Tensor:
    """Reads a parameter of the base. If it cannot, the refusal starts with `purpose`: "PiSSA needs"."""
    tensor = base.read_weight(f"{module}.{parameter}")
    if tensor is None:
        raise AdapterRefused(
            f"{purpose} the base's {module}.{parameter}, which this checkpoint does not hold as plain "
            "floats: it is quantised, stored in another arrangement, or left out of the chunks. Serve the "
            "adapter on the unquantised base, unsharded or sharded by this version."
        )
    return tensor


def differing_rows(copy: Tensor, original: Tensor) -> Tensor:
    """A mask over the rows. Trainers cast the model as they load it, so rounding is no difference."""
    masks = []
    for start in range(0, len(copy), _ROWS_AT_ONCE):
        left, right = (matrix[start : start + _ROWS_AT_ONCE] for matrix in (copy, original))
        equal = torch.zeros(len(left), dtype=torch.bool)
        for dtype in {left.dtype, right.dtype}:
            equal |= (left.to(dtype) == right.to(dtype)).all(1)
        masks.append(~equal)
    return torch.cat(masks)


def is_same(copy: Tensor, original: Tensor) -> bool:
    return not differing_rows(copy.reshape(1, -1), original.reshape(1, -1)).any()
