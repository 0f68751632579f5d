"""Which of a source's files and settings `lorahost shard` carries over into the sharded model.

A server trusts its own folder: it runs the model.py there and obeys its serving.properties. The sharded
model becomes such a folder, so code from anywhere but the user's own folder stays out of it. It is also
made to be shared, so keys stay out too.
"""

import logging

from lorahost.adapters.prepared import CODE_FILE
from lorahost.errors import safe_repr
from lorahost.settings.loading import setting_name
from lorahost.settings.names import ALIASES, OWN_KEYS, SECRET_KEYS
from lorahost.settings.properties import FILE_NAME, parse_properties
from lorahost.settings.vllm_options import option_kinds

log = logging.getLogger(__name__)

# The server runs model.py, and DJL Serving installs requirements.txt.
CODE_FILES = (CODE_FILE, "requirements.txt")
# What Python would import from the folder, if a host put that on its path.
_MODULE_SUFFIXES = (".py", ".pyc", ".so")

# Settings that describe the source, and would contradict the chunks.
_OF_THE_SOURCE = {
    "model_id", "revision", "chunks_uri", "load_format", "dtype", "quantize", "tensor_parallel_degree",
    "pipeline_parallel_degree", "images", "task",
}  # fmt: skip
# Kinds of vLLM's options whose values cannot name a class or a module.
_PLAIN_KINDS = ("switch", "integer", "number", "count")
# Free text that only chooses among built-in behaviour. The last three are DJL's.
_PLAIN_TEXT = {
    "chat_template", "default_chat_template_kwargs", "reasoning_parser", "response_role", "tool_call_parser",
    "engine", "rolling_batch", "async_mode",
}  # fmt: skip
_IF_TRUSTED = "Add --trust-remote-code if you trust the source."


def may_hold_keys(path: str) -> bool:
    """Whether a file is hidden, like .env, or is serving.properties or an editor's copy of it."""
    return any(part.startswith(".") or FILE_NAME in part.lower() for part in path.split("/"))


def is_code(name: str) -> bool:
    return name.lower() in CODE_FILES or name.lower().endswith(_MODULE_SUFFIXES)


def may_copy(name: str, *, is_trusted: bool) -> bool:
    """Whether a file beside the source's weights goes into the sharded model. Warns of code left out."""
    if is_code(name) and not is_trusted:
        log.warning("The source's %s is left out, as it could run on the server. %s", name, _IF_TRUSTED)
        return False
    return not may_hold_keys(name)


def carried_over(properties: bytes | None, *, is_trusted: bool) -> dict[str, str]:
    """The lines of a serving.properties that the sharded model keeps. Warns of those left out."""
    kept = {}
    for key, value in parse_properties(properties or b"").items():
        name = ALIASES.get(setting_name(key), setting_name(key))
        if name in _OF_THE_SOURCE or not value:
            continue
        if name in SECRET_KEYS:
            effect = ", or it will serve without a key" if name.endswith("_key") else ""
            log.warning(
                "option.%s is not copied, as it is secret. Set it where the model runs%s.", name, effect
            )
        elif is_trusted or not _may_run_code(name, value):
            # DJL reads this one key in its own case.
            kept[key.replace("entrypoint", "entryPoint")] = value
        else:
            log.warning("The source's %s is left out, as it may run code. %s", safe_repr(key), _IF_TRUSTED)
    return kept


def _may_run_code(name: str, value: str) -> bool:
    """True for every setting that is not known to be harmless, so also for those that vLLM adds later."""
    if name.startswith("trust_"):
        return value.lower() != "false"
    if name == "entrypoint":
        return value != "lorahost.djl"
    kind = option_kinds().get(name)
    return not (name in OWN_KEYS or name in _PLAIN_TEXT or isinstance(kind, list) or kind in _PLAIN_KINDS)
