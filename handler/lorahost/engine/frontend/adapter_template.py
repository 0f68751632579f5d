"""Keeps a tenant's chat template out of the server's process, and out of other tenants' way."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jinja2 import TemplateError
from transformers import tokenization_utils_base
from transformers.utils.chat_template_utils import render_jinja_template
from vllm.renderers.hf import safe_apply_chat_template
from vllm.utils.async_utils import make_async

from lorahost.engine.template_renderer.render import TemplateProcesses
from lorahost.errors import AdapterRefused

_processes = TemplateProcesses()
_thread = threading.local()


def confine_template(renderer: Any, template: str) -> None:
    """vLLM would run it in the thread that tokenises for everyone, and cannot stop it."""
    try:
        # vLLM compiles it here too, to see what it expects.
        _processes.compile(template)
    except TemplateError as error:
        raise AdapterRefused(f"The adapter's chat template does not compile. {error}") from None
    tokenization_utils_base.render_jinja_template = _render
    own_thread = ThreadPoolExecutor(1, "template", setattr, (_thread, "render", _processes.render))
    renderer._apply_chat_template_async = make_async(safe_apply_chat_template, executor=own_thread)


def _render(**arguments: Any) -> Any:
    return getattr(_thread, "render", render_jinja_template)(**arguments)
