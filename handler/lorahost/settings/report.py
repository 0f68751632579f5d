"""Each effective setting and where it came from, with secrets masked."""

from typing import Any, NamedTuple

from lorahost.settings.loading import OWN_KEYS, LoadedSettings


class Row(NamedTuple):
    """One line of `lorahost settings`."""

    key: str
    value: Any
    origin: str


def effective_settings(loaded: LoadedSettings) -> list[Row]:
    # pydantic masks each SecretStr as it dumps it.
    values = loaded.settings.model_dump(mode="json", include=set(OWN_KEYS))
    values.update(loaded.settings.engine_options)
    if values["adapter_features"]:
        values["adapter_features"].sort()
    return [Row(f"option.{key}", value, loaded.origins.get(key, "default")) for key, value in values.items()]
