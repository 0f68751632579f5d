"""Folders, archives, S3 prefixes and hub repositories behind one small interface."""

from lorahost.storage.base import Entry, Source, Store
from lorahost.storage.locations import open_source, open_store

__all__ = ["Entry", "Source", "Store", "open_source", "open_store"]
