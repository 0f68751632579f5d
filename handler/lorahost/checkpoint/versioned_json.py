"""Reads the JSON files that users keep between releases, each of which names its format."""

from typing import TypeVar

from pydantic import BaseModel, ValidationError

from lorahost.errors import LorahostError, describe_invalid
from lorahost.text import json_object

Stored = TypeVar("Stored", bound=BaseModel)


def parse_versioned(
    data: bytes,
    model: type[Stored],
    newest: int,
    *,
    failure: type[LorahostError],
    subject: str,
    remedy: str,
    upgrade: str,
) -> Stored:
    """Parses such a file. `remedy` is the advice for a damaged one, and `upgrade` for a newer format."""
    try:
        described = json_object(data)
    except ValueError as error:
        raise failure(f"{subject} {error}. {remedy}") from None
    version = described.get("format")
    if type(version) is not int or version < 1:
        raise failure(f"{subject} has no format version. {remedy}")
    if version > newest:
        raise failure(f"{subject} is in format {version}, and this lorahost reads up to {newest}. {upgrade}")
    try:
        return model.model_validate(described)
    except ValidationError as error:
        raise failure(f"{subject} is damaged ({describe_invalid(error)}). {remedy}") from None
