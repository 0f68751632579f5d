"""Imported by the process from which the tests' commands are forked, to spare each the imports."""

import importlib
import os
import sys
import tempfile
from pathlib import Path

from lorahost.engine.runtime import import_engine, importing, set_up_process
from lorahost.settings import Settings


def run(arguments, variables, log):
    os.environ.clear()
    os.environ.update(variables)
    with open(log, "ab") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    sys.argv = ["lorahost", *arguments]
    importlib.import_module("lorahost.cli").main()


set_up_process(Settings(folder=Path()), Path(tempfile.gettempdir()))
import_engine()
with importing():
    for module in ("lorahost.engine.slicing", "lorahost.engine.cpu_worker", "lorahost.engine.worker"):
        importlib.import_module(module)
