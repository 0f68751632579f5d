"""serving.properties, the environment and flags, read into one frozen model."""

from lorahost.settings.loading import LoadedSettings, load_settings
from lorahost.settings.schema import FAST_LOADER, Settings

__all__ = ["FAST_LOADER", "LoadedSettings", "Settings", "load_settings"]
