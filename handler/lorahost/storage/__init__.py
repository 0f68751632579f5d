"""Folders, archives, S3 prefixes and hub repositories behind one small interface."""

from lorahost.storage.interfaces import FileEntry, Source, Storage
from lorahost.storage.locations import open_source, open_storage

__all__ = ["FileEntry", "Source", "Storage", "open_source", "open_storage"]
