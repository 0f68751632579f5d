"""Java properties, forgiving of what editors and people add."""

import json
import re
from collections.abc import Mapping

import javaproperties
from bs4.dammit import UnicodeDammit

from lorahost.errors import SettingsError

FILE_NAME = "serving.properties"
MAX_BYTES = 2**20

_QUOTES = {'"': '"', "'": "'", "\u201c": "\u201d", "\u2018": "\u2019"}
_COMMENT = re.compile(r"\s#")
_INVISIBLE = str.maketrans({"\u00a0": " ", "\u200b": None, "\ufeff": None, "\0": None})


def parse_properties(data: bytes) -> dict[str, str]:
    if len(data) > MAX_BYTES:
        raise SettingsError(f"{FILE_NAME} is larger than 1 MiB, so it is not a settings file.")
    if not data:
        return {}
    # Java reads such a file as Latin-1, and editors save it in some form of Unicode.
    text = UnicodeDammit(data, user_encodings=[json.detect_encoding(data), "latin-1"]).unicode_markup or ""
    try:
        pairs = javaproperties.loads(text.translate(_INVISIBLE), object_pairs_hook=list)
    except javaproperties.InvalidUEscapeError as error:
        raise SettingsError(f"{FILE_NAME}: {error}. Write a literal backslash as two.") from None
    # Keys differing only in case are one key, and the last one wins.
    return {key.strip().lower(): clean_value(value) for key, value in pairs}


def clean_value(value: str) -> str:
    """Drops surrounding quotes and a trailing comment, both of which Java would keep."""
    value = value.strip()
    if value[:1] in _QUOTES:
        inner, closed, rest = value[1:].partition(_QUOTES[value[0]])
        if closed and rest.lstrip()[:1] in ("", "#"):
            return inner
    if value.startswith(("{", "[")) and value.endswith(("}", "]")):
        return value
    return _COMMENT.split(f" {value}" if value.startswith("# ") else value, maxsplit=1)[0].strip()


def format_properties(values: Mapping[str, str]) -> bytes:
    quoted = {key: value if clean_value(value) == value else f'"{value}"' for key, value in values.items()}
    # A colon needs no escape in a value, and URLs read better without.
    values_alone = (javaproperties.join_key_value("", value).replace("\\:", ":") for value in quoted.values())
    lines = (
        f"{javaproperties.escape(key)}{value}\n" for key, value in zip(quoted, values_alone, strict=True)
    )
    return "".join(lines).encode()
