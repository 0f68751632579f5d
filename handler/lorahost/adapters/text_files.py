"""Reads the JSON files and chat templates in an adapter's folder, or in the base's."""

import re
from pathlib import Path

from lorahost.adapters.sources.file_names import TEMPLATE
from lorahost.errors import AdapterRefused
from lorahost.storage.interfaces import disk_errors
from lorahost.text import Json, decode, json_object


def read_json(path: Path) -> Json:
    with disk_errors(path.name):
        content = path.read_bytes()
    try:
        return json_object(content)
    except ValueError as error:
        raise AdapterRefused(f"{path.name} {error}. Save or copy it again.") from None


def read_optional_json(path: Path) -> Json:
    return read_json(path) if path.exists() else {}


def read_text(path: Path) -> str:
    try:
        return decode(path.read_bytes())
    except UnicodeDecodeError as error:
        raise AdapterRefused(f"{path.name} is not Unicode text ({error}). Save it as UTF-8.") from None


def read_chat_templates(folder: Path) -> dict[str, str]:
    """The folder's chat templates by name. The one that requests use is named `default`."""
    listed = read_optional_json(folder / "tokenizer_config.json").get("chat_template") or []
    try:
        named = {"default": listed} if isinstance(listed, str) else {t["name"]: t["template"] for t in listed}
        if (folder / TEMPLATE).exists():
            named["default"] = read_text(folder / TEMPLATE)
        # Jinja reads every kind of line end as a newline.
        return {str(name): re.sub(r"\r\n?", "\n", text) for name, text in named.items()}
    except (TypeError, KeyError):
        raise AdapterRefused(
            "chat_template in tokenizer_config.json must be a template or a list of named ones. Correct it."
        ) from None
