"""Refuses the values of vLLM's options that would give wrong answers."""

from lorahost.errors import SettingsError
from lorahost.settings.schema import Settings
from lorahost.settings.vllm_options import parse_option


def refuse_harmful_options(settings: Settings, *, has_adapters: bool) -> None:
    name = "specialize_active_lora"
    if has_adapters and parse_option(name, settings.engine_options.get(name, "false")):
        raise SettingsError(f"option.{name} drops an adapter from steps that hold base requests. Remove it.")
