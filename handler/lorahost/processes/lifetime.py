"""Keeps child processes from outliving the server."""

import ctypes
import os
import signal
from contextlib import suppress

_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None)


def die_with_parent() -> None:
    """Has the kernel kill this process when its parent ends, however that ends.

    The child also leaves the process group, so that Ctrl-C stops the server in order rather than the
    engine at once.
    """
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    with suppress(PermissionError):
        os.setpgid(0, 0)


def make_children_die_with_parent() -> None:
    """Makes every process that is forked from now on, at any depth, die with its parent."""
    os.register_at_fork(after_in_child=die_with_parent)
