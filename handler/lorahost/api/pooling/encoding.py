"""Rows of float32 as JSON, quickly and without keeping the event loop."""

import asyncio
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from pydantic_core import to_json

from lorahost.api.pooling.outputs import Floats
from lorahost.engine.encoded_json import EncodedArray

# About a millisecond's work.
_NUMBERS_A_TURN = 2**14


def numbers(row: Floats) -> list[float]:
    """Numbers that read back as the same float32, in about 9 digits where a double's form has 17."""
    scales = _scales()[(row.view("uint32") >> 23) & 0xFF]
    rounded: list[float] = ((row * scales).round() / scales).tolist()
    return rounded


@cache
def _scales() -> Any:
    """By a float32's exponent: a power of ten whose inverse is at most a quarter of its last bit."""
    import numpy

    return numpy.array([10.0 ** max(0, math.ceil((152 - bits) * math.log10(2))) for bits in range(256)])


async def encoded_rows(rows: Sequence[Floats], item: Callable[[int], object]) -> EncodedArray:
    """The array of `item(index)` for each row. Other calls have their turns meanwhile."""
    array, start, size = EncodedArray(), 0, 0
    for end, row in enumerate(rows, 1):
        size += row.size
        if size >= _NUMBERS_A_TURN or end == len(rows):
            if start:
                await asyncio.sleep(0)
            # It writes floats six times as fast as the standard library.
            items = to_json([item(index) for index in range(start, end)])[1:-1]
            array.pieces.append(b"," + items if start else items)
            start, size = end, 0
    return array
