"""JSON replies whose long arrays were encoded a few items at a time.

As Python objects those arrays would be ten times the size, and slow to collect and to encode in one call.
"""

import asyncio
import json
import uuid
from collections.abc import Callable, Iterator, Sequence

_JOINED_IN_LOOP_BYTES = 2**22


class EncodedArray:
    """A JSON array that keeps its items as UTF-8. It stands in a reply in place of a list."""

    def __init__(self) -> None:
        # Each has whole items. All but the first start with a comma.
        self.pieces: list[bytes] = []

    def extend(self, items: Sequence[object]) -> None:
        if items:
            self.pieces.append((b"," if self.pieces else b"") + _dump(items)[1:-1])

    def __iter__(self) -> Iterator[object]:
        for piece in self.pieces:
            yield from json.loads(b"[%b]" % piece.removeprefix(b","))


async def encode_json(value: object) -> bytes:
    """Encodes a value that may hold `EncodedArray`s."""
    arrays: list[EncodedArray] = []
    # Random, so that no caller's text can hold it.
    mark = ""

    def leave_mark(array: object) -> str:
        nonlocal mark
        if not isinstance(array, EncodedArray):
            raise TypeError(f"Object of type {type(array).__name__} is not JSON serializable")
        arrays.append(array)
        mark = mark or uuid.uuid4().hex
        return mark

    outline = _dump(value, leave_mark)
    if not arrays:
        return outline
    first, *rest = outline.split(f'"{mark}"'.encode())
    pieces = [first]
    for array, following in zip(arrays, rest, strict=True):
        pieces += (b"[", *array.pieces, b"]", following)
    if sum(map(len, pieces)) <= _JOINED_IN_LOOP_BYTES:
        return b"".join(pieces)
    # A large join releases the interpreter's lock.
    return await asyncio.to_thread(b"".join, pieces)


def _dump(value: object, default: Callable[[object], str] | None = None) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=default)
    return text.encode(errors="replace")
