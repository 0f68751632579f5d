"""Runs the module that follows with lorahost's fair share switched off.

Each sequence then goes to vLLM as it arrives, which serves them first come, first served.
"""

import runpy
import sys
from unittest.mock import patch

from lorahost.service.admission.scheduler import Scheduler

_init = Scheduler.__init__


def _init_with_endless_places(self: Scheduler, *arguments: object) -> None:
    _init(self, *arguments)
    self._free_places += sys.maxsize


if __name__ == "__main__":
    del sys.argv[0]
    with patch.multiple(Scheduler, __init__=_init_with_endless_places, _next_step_is_full=lambda *_: False):
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
