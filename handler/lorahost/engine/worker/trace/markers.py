"""Tensors that hold no values, only where each element came from, and the operations that move them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

aten = torch.ops.aten
# What an operator or a module is called with, by position and by name. Only the callee knows their types.
Arguments = Sequence[Any]
Named = dict[str, Any]
# A row's id is its source's number, shifted by this many bits, plus its place in that source.
ROW_BITS = 40


class Marker(Tensor):
    """A stand-in for a weight. `rows` and `columns` have its shape, and give each element's origin.

    Each has stride 0 wherever it is constant, so a marker takes the memory of one row and one column.
    """

    rows: Tensor
    columns: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, rows: Tensor, columns: Tensor, dtype: torch.dtype) -> Self:
        # It claims to be contiguous, so every `reshape` reaches `move` as a `view`.
        self = Tensor._make_wrapper_subclass(cls, rows.shape, dtype=dtype)
        self.rows, self.columns = rows, columns
        return self

    @classmethod
    def __torch_dispatch__(cls, *_: object) -> object:
        raise RuntimeError("a weight was kept, and used after loading")

    @classmethod
    def of(cls, source: int, like: Tensor, *, is_transposed: bool) -> "Marker":
        """For a vector, a matrix, or a stack of matrices whose rows are numbered straight through."""
        shape = like.mT.shape if is_transposed else like.shape
        leading, width = (shape, 1) if like.ndim == 1 else (shape[:-1], shape[-1])
        rows = torch.arange(source << ROW_BITS, (source << ROW_BITS) + math.prod(leading)).view(leading)
        rows = rows if like.ndim == 1 else rows[..., None].expand(shape)
        columns = torch.arange(width).expand(shape)
        return cls(rows.mT, columns.mT, like.dtype) if is_transposed else cls(rows, columns, like.dtype)


def compact(part: Tensor, keep: int | None = None) -> Tensor:
    """A marker's `rows` or `columns`, with extent 1 in each dimension of stride 0 but `keep`."""
    strides = part.stride()
    shape = [size if strides[dim] or dim == keep else min(size, 1) for dim, size in enumerate(part.shape)]
    return part.as_strided(shape, strides)


def move(operation: object, arguments: Arguments, named: Named) -> Marker | list[Marker] | None:
    """The result of an operation that only rearranges markers. None for any other."""
    first, *rest = arguments
    if operation in _JOINS and all(isinstance(one, Marker) for one in first):
        join = _JOINS[operation]
        all_rows, all_columns = [one.rows for one in first], [one.columns for one in first]
        return Marker(join(all_rows, *rest), join(all_columns, *rest), first[0].dtype)
    if not isinstance(first, Marker):
        return None
    if operation in _COPIES:
        dtype = named.get("dtype") or first.dtype
        return Marker(first.rows, first.columns, dtype) if dtype.is_floating_point else None
    apply = operation if operation in _VIEWS else _REARRANGEMENTS.get(operation)
    if not callable(apply):
        return None
    rows, columns = apply(first.rows, *rest, **named), apply(first.columns, *rest, **named)
    if rows is None or columns is None:
        return None
    if isinstance(rows, Tensor):
        return Marker(rows, columns, first.dtype)
    return [Marker(*pair, first.dtype) for pair in zip(rows, columns, strict=True)]


def _reshape(part: Tensor, shape: Sequence[int]) -> Tensor:
    """`reshape`, which spells out only those dimensions that it merges with one that is not constant."""
    target = torch.empty(part.shape, device="meta").view(shape).shape
    before, after = list(compact(part).shape), list(target)
    old = new = 0
    while part.numel() and old < part.ndim and new < len(target):
        # The shortest runs of old and of new dimensions that hold as many elements as each other.
        old_end, new_end = old + 1, new + 1
        while (left := math.prod(part.shape[old:old_end])) != (right := math.prod(target[new:new_end])):
            old_end, new_end = (old_end + 1, new_end) if left < right else (old_end, new_end + 1)
        if math.prod(before[old:old_end]) == 1:
            after[new:new_end] = [1] * (new_end - new)
        else:
            before[old:old_end] = part.shape[old:old_end]
        old, new = old_end, new_end
    return compact(part).expand(before).reshape(after).expand(target)


def _select(part: Tensor, dim: int, index: Tensor) -> Tensor:
    shape = list(part.shape)
    shape[dim] = len(index)
    return (
        compact(part).index_select(dim, index) if part.stride(dim) and part.size(dim) > 1 else compact(part)
    ).expand(shape)


def _index(part: Tensor, indices: Sequence[Tensor | None]) -> Tensor | None:
    *skipped, index = indices
    if index is None or index.ndim != 1 or index.dtype == torch.bool or any(i is not None for i in skipped):
        return None
    return _select(part, len(skipped), index % part.size(len(skipped)))


def _flip(part: Tensor, dims: list[int]) -> Tensor:
    return compact(part).flip(dims).expand(part.shape)


def _roll(part: Tensor, shifts: list[int], dims: list[int] | None = None) -> Tensor | None:
    return compact(part).roll(shifts, dims).expand(part.shape) if dims else None


def _cat(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    dim %= parts[0].ndim
    shape, smalls = list(parts[0].shape), [compact(part) for part in parts]
    shape[dim] = sum(part.size(dim) for part in parts)
    if all(small.size(dim) == 1 and torch.equal(small, smalls[0]) for small in smalls):
        return smalls[0].expand(shape)
    common = [max(sizes) for sizes in zip(*(small.shape for small in smalls), strict=True)]
    spelled_out = [compact(part, dim).expand(*common[:dim], -1, *common[dim + 1 :]) for part in parts]
    return torch.cat(spelled_out, dim).expand(shape)


def _stack(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return _cat([part.unsqueeze(dim) for part in parts], dim)


_COPIES = {aten.detach.default, aten.alias.default, aten.clone.default, aten._to_copy.default}
# These work on tensors of stride 0 as they are.
_VIEWS = {
    aten.slice.Tensor, aten.select.int, aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int,
    aten.transpose.int, aten.t.default, aten.permute.default, aten.unsqueeze.default, aten.squeeze.default,
    aten.squeeze.dim, aten.expand.default,
}  # fmt: skip
_REARRANGEMENTS: dict[object, Callable[..., Tensor | None]] = {
    aten.view.default: _reshape,
    aten._unsafe_view.default: _reshape,
    aten.index_select.default: _select,
    aten.index.Tensor: _index,
    aten.flip.default: _flip,
    aten.roll.default: _roll,
}
_JOINS: dict[object, Callable[..., Tensor]] = {aten.cat.default: _cat, aten.stack.default: _stack}
