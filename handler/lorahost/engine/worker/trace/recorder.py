"""Records which element of which marker ends up in each element of a model's parameters."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lorahost.engine.worker.trace.markers import ROW_BITS, Arguments, Marker, Named, aten, compact, move

_OVERWRITES = {aten.copy_.default, aten.fill_.Scalar, aten.fill_.Tensor, aten.zero_.default}


@dataclass(eq=False)
class Origins:
    """Where a parameter's values came from. It counts as a matrix: a vector is one column."""

    shape: tuple[int, ...]
    # For each of its rows, a marker's row id. For each of its columns, the source's column. -1 for none.
    rows: Tensor
    columns: Tensor

    @classmethod
    def unknown(cls, shape: Sequence[int]) -> "Origins":
        width = shape[-1] if len(shape) > 1 else 1
        return cls(tuple(shape), torch.full([math.prod(shape) // width], -1), torch.full([width], -1))


class Recorder(TorchDispatchMode):
    """A context in which markers may be loaded into parameters on the meta device.

    Whatever happens to a source other than being moved into parameters marks it as changed.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # Keeps their storages alive, so that no other tensor gets the same address.
        self._parameters = [one.detach() for one in parameters if one.numel() and one.is_contiguous()]
        self._origins = {_storage(one): Origins.unknown(one.shape) for one in self._parameters}
        # The numbers of the sources.
        self.changed: set[int] = set()

    def origins(self, parameter: Tensor) -> Origins | None:
        return None if isinstance(parameter, Marker) else self._origins.get(_storage(parameter))

    def forget_all_but(self, parameters: Iterable[Tensor]) -> None:
        """Marks as changed what went into parameters that the model has since replaced or viewed anew."""
        kept = {
            origins
            for one in parameters
            if (origins := self.origins(one)) and one.is_contiguous() and one.shape == origins.shape
        }
        for origins in set(self._origins.values()) - kept:
            self._mark_changed(origins.rows)

    def __torch_dispatch__(
        self, operation: OpOverload, _types: object, arguments: Arguments = (), named: Named | None = None
    ) -> object:
        named = named or {}
        if arguments and (moved := move(operation, arguments, named)) is not None:
            return moved
        if operation.is_view and not isinstance(arguments[0], Marker):
            return operation(*arguments, **named)
        if operation in _OVERWRITES and (origins := self.origins(arguments[0])):
            self._write(origins, *arguments[:2])
            return arguments[0]
        tensors = [one for one in tree_leaves((arguments, named)) if isinstance(one, Tensor)]
        for tensor in tensors:
            self._mark_changed_in(tensor)
        if any(isinstance(one, Marker) or one.is_meta for one in tensors):
            arguments, named = tree_map_only(Tensor, _without_values, (arguments, named))
        return operation(*arguments, **named)

    def _write(self, origins: Origins, view: Tensor, value: object = None) -> None:
        if not view.numel():
            return
        rows, columns = _coordinates(view, len(origins.columns))
        flat_rows, flat_columns, source = rows.flatten(), columns.flatten(), None
        if isinstance(value, Marker) and int(flat_columns[-1]) < len(origins.columns):
            source = _spread(value.rows, view, rows), _spread(value.columns, view, columns)
        if source is None or source[0] is None or source[1] is None:
            self._mark_changed_in(value)
            # Rows past the last that `rows` names are touched too if the view runs on over their ends.
            is_regular = int(flat_columns[-1]) < len(origins.columns)
            self._mark_changed(origins.rows[flat_rows] if is_regular else origins.rows)
            return
        earlier_rows, earlier_columns = origins.rows[flat_rows], origins.columns[flat_columns]
        if any(
            ((earlier >= 0) & (earlier != new)).any()
            for earlier, new in ((earlier_rows, source[0]), (earlier_columns, source[1]))
        ) or _fills_other_columns(origins, flat_columns):
            self._mark_changed(origins.rows)
            self._mark_changed(source[0])
        origins.rows[flat_rows], origins.columns[flat_columns] = source[0], source[1]

    def _mark_changed_in(self, value: object) -> None:
        if isinstance(value, Marker):
            self._mark_changed(compact(value.rows))
        elif isinstance(value, Tensor) and (origins := self.origins(value)):
            self._mark_changed(origins.rows)

    def _mark_changed(self, row_ids: Tensor) -> None:
        self.changed.update((row_ids[row_ids >= 0] >> ROW_BITS).unique().tolist())  # type: ignore[no-untyped-call]


def _fills_other_columns(origins: Origins, columns: Tensor) -> bool:
    """Whether earlier writes filled other columns than this one. `Origins` has one set for all rows."""
    filled = origins.columns >= 0
    return bool(filled.any()) and not (int(filled.sum()) == len(columns) and bool(filled[columns].all()))


def _coordinates(view: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The row and the column in its parameter of each element of a view, in shapes that broadcast."""
    offset = int(view.storage_offset())
    parts = [torch.full([1] * view.ndim, start) for start in divmod(offset, width)]
    for dim, (size, stride) in enumerate(zip(view.shape, view.stride(), strict=True)):
        if size > 1:
            steps = torch.arange(size).view(-1, *[1] * (view.ndim - dim - 1))
            is_column = bool(stride % width)
            parts[is_column] = parts[is_column] + steps * (stride if is_column else stride // width)
    return parts[0], parts[1]


def _spread(part: Tensor, view: Tensor, coordinates: Tensor) -> Tensor | None:
    """A marker's `rows` or `columns`, one for each of these coordinates. None if it varies within one."""
    small = compact(part.expand(view.shape))
    if any(size > allowed for size, allowed in zip(small.shape, coordinates.shape, strict=True)):
        return None
    return small.expand(coordinates.shape).flatten()


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _without_values(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
