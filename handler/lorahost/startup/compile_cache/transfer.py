"""The process that restores or saves a cache, which the server can stop at any moment."""

import logging
import sys
import tarfile
from pathlib import Path

from lorahost.errors import StorageError
from lorahost.logs import configure_logging
from lorahost.processes.lifetime import die_with_parent
from lorahost.startup.compile_cache import archive
from lorahost.storage import open_storage

log = logging.getLogger("lorahost.compile_cache")


def transfer(action: str, location: str, name: str, folder: Path) -> None:
    try:
        storage = open_storage(location)
        if action == "save":
            archive.save(storage, name, folder)
            log.info("Saved the compile cache to %s.", storage.describe(name))
        elif archive.restore(storage, name, folder):
            log.info("Restored the compile cache from %s.", storage.describe(name))
        else:
            log.info("There is no compile cache at %s yet.", storage.describe(name))
    except (StorageError, OSError, tarfile.TarError) as error:
        log.warning("Could not %s the compile cache, which only costs time: %s", action, error)


if __name__ == "__main__":
    die_with_parent()
    configure_logging(sys.argv[5])
    transfer(sys.argv[1], sys.argv[2], sys.argv[3], Path(sys.argv[4]))
