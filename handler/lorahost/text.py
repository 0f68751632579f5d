"""Text and JSON from bytes."""

import json
from typing import Any

Json = dict[str, Any]


def decode(data: bytes) -> str:
    """Decodes as `json.loads` does: UTF-8, -16 or -32, with or without a byte-order mark.

    Raises UnicodeDecodeError, which is a ValueError.
    """
    return data.decode(json.detect_encoding(data))


def json_object(data: bytes) -> Json:
    """Parses a JSON object. Raises ValueError with a reason that can follow the file's name."""
    if not data.strip():
        raise ValueError("is empty")
    try:
        value = json.loads(decode(data))
    except RecursionError:
        raise ValueError("is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"is not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise ValueError("must hold a JSON object")
    return value
