"""Reads the small JSON files that describe a pooler, whether they are the base's or an adapter's."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from lorahost.errors import CheckpointError, describe_invalid, safe_repr
from lorahost.storage.interfaces import disk_errors
from lorahost.text import decode

T = TypeVar("T")


def read_text(folder: Path, name: str) -> str:
    with disk_errors(safe_repr(name)):
        data = (folder / name).read_bytes()
    try:
        return decode(data)
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{safe_repr(name)} is not Unicode text ({error}). Save it as UTF-8.") from None


def read_value(folder: Path, name: str) -> Any:
    """The file's JSON, or an empty object if there is no such file."""
    if not (folder / name).is_file():
        return {}
    try:
        return json.loads(read_text(folder, name))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(
            f"{safe_repr(name)} is not valid JSON ({error}). Save or copy it again."
        ) from None


def validated(value: Any, shape: type[T], name: str) -> T:
    try:
        return TypeAdapter(shape).validate_python(value)
    except ValidationError as error:
        raise CheckpointError(f"{safe_repr(name)}: {describe_invalid(error)}. Correct the file.") from None


def read_config(folder: Path, name: str, shape: type[T]) -> T:
    return validated(read_value(folder, name), shape, name)
