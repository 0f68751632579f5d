"""Imported by the process from which the tests' commands are forked, to spare each the imports."""

import importlib
import os
import sys
import tempfile
from pathlib import Path

from lorahost.engine.process_setup import import_engine, set_up_process
from lorahost.processes.imports import gc_paused
from lorahost.settings import Settings

_RIG_VARIABLES = {"TRITON_INTERPRET", "VLLM_USE_V2_MODEL_RUNNER"}


def run(arguments, variables, log, before):
    of_rig = {name: os.environ[name] for name in os.environ.keys() & _RIG_VARIABLES}
    os.environ.clear()
    os.environ.update(variables | of_rig)
    with open(log, "ab") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    sys.argv = ["lorahost", *arguments]
    exec(before, {})
    importlib.import_module("lorahost.cli").main()


set_up_process(Settings(folder=Path()), Path(tempfile.gettempdir()))
import_engine()
with gc_paused():
    for module in (
        "lorahost.engine.sharding.single_rank",
        "lorahost.engine.worker.cpu.worker",
        "lorahost.engine.worker.extension",
    ):
        importlib.import_module(module)
