"""JSON bodies, refused quickly where they would cost more to handle than any real request does."""

import asyncio
import math
from functools import partial
from typing import Any

from pydantic_core import from_json

from lorahost.errors import MalformedRequest, TooLarge
from lorahost.text import decode

MAX_DEPTH = 64
MAX_CONTAINERS = 200_000
MAX_VALUES = 2_000_000
# A larger body is parsed in a thread, so that the event loop goes on.
SMALL_BODY = 2**16


async def read_json(data: bytes, *, takes_list: bool = False) -> dict[str, Any]:
    parse = partial(parse_json, data, takes_list=takes_list)
    return parse() if len(data) < SMALL_BODY else await asyncio.to_thread(parse)


def parse_json(data: bytes, *, takes_list: bool = False) -> dict[str, Any]:
    """With `takes_list`, a body that is a list stands for its `inputs`."""
    if data.count(b"{") + data.count(b"[") > MAX_CONTAINERS or data.count(b",") > MAX_VALUES:
        raise TooLarge(
            f"The body has more than {MAX_CONTAINERS:,} brackets or {MAX_VALUES:,} commas. Split it."
        )
    try:
        value = from_json(decode(data), allow_inf_nan=False)
    except ValueError as error:
        raise MalformedRequest(f"The body is not valid JSON: {error}.") from None
    if takes_list and isinstance(value, list):
        value = {"inputs": value}
    if not isinstance(value, dict):
        raise MalformedRequest('The body must be a JSON object, such as {"inputs": "Hello"}.')
    _check(value, MAX_DEPTH)
    return value


def _check(container: dict[str, Any] | list[Any], depth: int) -> None:
    if not depth:
        raise MalformedRequest(f"The body is nested more than {MAX_DEPTH} deep.")
    for value in container.values() if isinstance(container, dict) else container:
        kind = type(value)
        if kind in (dict, list):
            _check(value, depth - 1)
        elif (kind is int and not -(2**63) <= value < 2**64) or (kind is float and math.isinf(value)):
            raise MalformedRequest("The body holds a number that does not fit in 64 bits.")
