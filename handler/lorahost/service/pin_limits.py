"""How many adapters may be pinned, given that one slot of each kind stays free for the others."""

from lorahost.errors import NoRoom, safe_repr
from lorahost.service.cache.tiers import TieredCache
from lorahost.service.resolvers.catalog import Pins
from lorahost.settings import Settings


def check_slot_left(settings: Settings, name: str, digest: str | None, pins: Pins) -> None:
    # Equal adapters share a slot. One in the store may change, so it is counted by its name.
    before, after = (
        len({(own, own or key) for key, own in each.items()}) for each in (pins, {**pins, name: digest})
    )
    # A replica with more slots may have taken more pins. A change that adds none is not to blame.
    if after > before and after >= settings.max_loras:
        raise NoRoom(
            f"No slot is left to pin {safe_repr(name)}: one of option.max_loras={settings.max_loras} stays "
            "free for other adapters. Unpin one, or raise that option."
        )


def pin_warnings(settings: Settings, tiers: TieredCache, digest: str) -> list[str]:
    pinned = tiers.pinned_with_vocabulary()
    if digest not in pinned or len(pinned) < settings.max_vocabulary_adapters:
        return []
    return [
        "Other adapters with a whole embedding or head can still evict a pinned one, as one vocabulary "
        f"slot stays free for them. Set option.max_vocabulary_adapters={len(pinned) + 1}."
    ]
