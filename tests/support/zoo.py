"""Adapters of every kind, sound and broken. Each builder takes a base's folder and a new folder to fill."""

from tests.support.zoo_broken import BROKEN
from tests.support.zoo_peft import Case, load_peft, make_lora
from tests.support.zoo_sound import SOUND

__all__ = ["BROKEN", "SOUND", "Case", "load_peft", "make_lora"]
