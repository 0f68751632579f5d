"""Keeps an adapter's tokenizer, chat template and stop tokens, where they differ from the base's."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import jinja2

from lorahost.adapters.sources.file_names import ENCODER_VOCABULARY, GENERATION, TEMPLATE, TOKENIZER
from lorahost.adapters.text_files import read_chat_templates, read_optional_json
from lorahost.errors import AdapterRefused, safe_repr
from lorahost.preparer.convert.parsed_adapter import ParsedAdapter
from lorahost.preparer.convert.tokenizer_diff import changed_vocabulary
from lorahost.storage.interfaces import disk_errors

# transformers' own tag, which marks the assistant's turns for training.
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(?:end)?generation\s*[-+]?%\}")


def tokenizer_files(
    folder: Path, base_folder: Path, vocab_size: int, parsed: ParsedAdapter, *, pools: bool = False
) -> dict[str, bytes]:
    """The files to lay over the base's. Empty for the usual adapter, whose trainer only re-saved them."""
    files: dict[str, bytes] = {}
    work = folder.with_name("tokenizer")
    with disk_errors("The adapter's tokenizer"):
        if any((folder / name).exists() for name in (TOKENIZER | ENCODER_VOCABULARY if pools else TOKENIZER)):
            files |= changed_vocabulary(folder, base_folder, work, vocab_size, pools=pools)
            shutil.rmtree(work, ignore_errors=True)
        if files:
            parsed.note("Tokenizer", "its own")
        if pools:
            return files
        own, original = read_chat_templates(folder), read_chat_templates(base_folder)
    template = own.pop("default", None)
    if template and template != original.get("default"):
        _check_template(template)
        parsed.note("Chat template", "its own")
    elif files:
        # The base may keep its template in the tokenizer_config.json that is about to be replaced.
        template = original.get("default")
    else:
        template = None
    if template:
        files[TEMPLATE] = template.encode(errors="replace")
    if others := sorted(name for name, text in own.items() if text != original.get(name)):
        parsed.warnings.append(f"Only its default chat template is used, not {safe_repr(others)}.")
    if generation := _changed_stop_tokens(folder, base_folder, vocab_size):
        files[GENERATION] = json.dumps(generation, sort_keys=True).encode()
        parsed.note("Stop tokens", safe_repr(generation["eos_token_id"]))
    return files


def _check_template(template: str) -> None:
    try:
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(_GENERATION_TAG.sub("", template))
    except (jinja2.TemplateSyntaxError, RecursionError, ValueError) as error:
        raise AdapterRefused(
            f"Its chat template is not valid Jinja: {safe_repr(str(error))}. Correct it."
        ) from None


def _changed_stop_tokens(folder: Path, base_folder: Path, vocab_size: int) -> dict[str, Any] | None:
    """The base's generation config with the adapter's stop tokens. Sampling defaults stay the base's."""
    own = _listed(read_optional_json(folder / GENERATION).get("eos_token_id"))
    if not own:
        return None
    if not all(type(token) is int and 0 <= token < vocab_size for token in own):
        raise AdapterRefused(
            f"eos_token_id in {GENERATION} is {safe_repr(own)}, but the vocabulary's ids end at "
            f"{vocab_size - 1}. Correct it, or save the adapter with save_embedding_layers=True."
        )
    generation = read_optional_json(base_folder / GENERATION)
    original = generation.get(
        "eos_token_id", read_optional_json(base_folder / "config.json").get("eos_token_id")
    )
    return None if set(own) == set(_listed(original)) else generation | {"eos_token_id": sorted(set(own))}


def _listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]
