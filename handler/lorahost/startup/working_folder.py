"""The one folder that a process writes to."""

import fcntl
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lorahost.errors import SettingsError


@contextmanager
def working_folder(cache_dir: Path | None) -> Iterator[Path]:
    """The lowest-numbered one that no process holds, emptied of what a killed one left.

    A restart thus gets the same path, which is part of the key of vLLM's compile cache.
    """
    root = (cache_dir or Path(tempfile.gettempdir(), f"lorahost-{os.getuid()}")).absolute()
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if cache_dir is None and root.lstat().st_uid != os.getuid():
            raise PermissionError(0, "another user owns it")
        for number in itertools.count():
            lock = os.open(root / f"run-{number}.lock", os.O_CREAT | os.O_RDWR, 0o600)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                os.close(lock)
        work = root / f"run-{number}"
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir(mode=0o700)
    except OSError as error:
        raise SettingsError(f"Cannot write to {root}: {error.strerror}. Set option.cache_dir.") from None
    try:
        yield work
    finally:
        shutil.rmtree(work, ignore_errors=True)
        os.close(lock)
