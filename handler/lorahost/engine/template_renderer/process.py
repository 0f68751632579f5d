"""The template renderer's fork server, and the loop of each child, under a limit of time and memory.

Jinja's sandbox bounds neither, and no thread can be stopped inside one huge operation. The fork server
imports transformers without torch, so that a lost child costs little.
"""

import os
import resource
import signal
import sys
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple

import psutil
from jinja2 import TemplateError

from lorahost.processes.fork_server import Ready

MAX_MEMORY = 256 * 2**20
MAX_CHARACTERS = 32_000_000

# Each conversation's text, and where the assistant's turns are in it.
Rendered = tuple[list[str], list[object]]

_RAISED_BY_TEMPLATES = (
    TemplateError, ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, StopIteration,
    SyntaxError, TypeError, ValueError,
)  # fmt: skip


class RenderJob(NamedTuple):
    """One call of transformers' `render_jinja_template`. The reply is `Rendered`, or an error's text."""

    cpu_seconds: int
    arguments: dict[str, object]


def set_up_renderer() -> Ready[None]:
    os.environ.update(OMP_NUM_THREADS="1", TRANSFORMERS_VERBOSITY="error")
    sys.modules["torch"] = None  # type: ignore[assignment]
    from transformers.utils.chat_template_utils import render_jinja_template

    # A changed signature fails here, and is not blamed on a tenant's template later.
    render_jinja_template(conversations=[], chat_template="")
    return Ready(None, partial(_serve, render_jinja_template))


def _serve(render: Callable[..., Rendered], server: Connection) -> None:
    most = psutil.Process().memory_info().vms + MAX_MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
    while True:
        job: RenderJob = server.recv()
        # The signal ends the process. It counts CPU time, so a busy machine fails no template.
        signal.setitimer(signal.ITIMER_PROF, job.cpu_seconds)
        reply = _render(render, job)
        signal.setitimer(signal.ITIMER_PROF, 0)
        server.send(reply)


def _render(render: Callable[..., Rendered], job: RenderJob) -> Rendered | str:
    try:
        texts, turns = render(**job.arguments)
    except MemoryError:
        return f"The chat template needs over {MAX_MEMORY >> 20} MiB. Mend what it builds."
    except _RAISED_BY_TEMPLATES as error:
        return str(error)[:1000]
    if sum(map(len, texts)) > MAX_CHARACTERS:
        return f"The chat template wrote over {MAX_CHARACTERS:,} characters. Mend what it builds."
    return texts, turns
