"""Rows of float32 as JSON, quickly and without keeping the event loop."""

import asyncio
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from pydantic_core import to_json

from lorahost.api.pooling.outputs import Floats
from lorahost.engine.encoded_json import EncodedArray
from lorahost.engine.pacing import slices_by_size

# About a millisecond's work.
_NUMBERS_A_TURN = 2**14
# They take as long to write as one number.
_CHARACTERS_A_NUMBER = 32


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
    return await _in_turns([row.size for row in rows], item)


async def encoded_ranks(
    order: Sequence[int], texts: Sequence[str], item: Callable[[int], object]
) -> EncodedArray:
    """As `encoded_rows`, for items in this order that each quote one of the texts."""
    sizes = [1 + len(texts[index]) // _CHARACTERS_A_NUMBER for index in order]
    return await _in_turns(sizes, lambda rank: item(order[rank]))


async def _in_turns(sizes: list[int], item: Callable[[int], object]) -> EncodedArray:
    array = EncodedArray()
    for turn in slices_by_size(sizes, _NUMBERS_A_TURN):
        if turn.start:
            await asyncio.sleep(0)
        # It writes floats six times as fast as the standard library.
        items = to_json([item(index) for index in range(turn.start, turn.stop)])[1:-1]
        array.pieces.append(b"," + items if turn.start else items)
    return array
