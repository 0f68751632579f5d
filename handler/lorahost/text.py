"""Text and JSON files as people really save them."""

import codecs
import json
from typing import Any


def decode(data: bytes) -> str:
    """UTF-8 or UTF-16, with or without a byte-order mark; else Latin-1, as Java reads properties."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    if b"\0" in data[:2]:
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.removeprefix(codecs.BOM_UTF8).decode("latin-1")


def json_object(data: bytes) -> dict[str, Any]:
    """Raises ValueError with a reason that can follow the file's name."""
    text = decode(data)
    if not text.strip():
        raise ValueError("is empty")
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError("is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"is not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise ValueError("must hold a JSON object")
    return value
