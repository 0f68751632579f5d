"""What logs, replies, metrics and shares call a merge that has no name of its own."""

from collections.abc import Iterable

# The label of all of them in metrics, so that new weights make no new series.
MERGE = "(merge)"
_SEPARATOR = " + "


def merge_name(parts: Iterable[str]) -> str:
    return f"{MERGE} {_SEPARATOR.join(parts)}"[:256]


def share_name(adapter: str) -> str:
    """Without a file of tenants, all merges with one first part are one tenant, whatever else they have."""
    return adapter.partition(_SEPARATOR)[0] if adapter.startswith(MERGE) else adapter
