"""Runs a tenant's chat template in a thread of its own, and ends one that loops."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any

from jinja2 import TemplateError
from vllm.renderers.hf import safe_apply_chat_template
from vllm.utils.async_utils import make_async

TEMPLATE_SECONDS = 2


def confine_template(renderer: Any) -> None:
    """vLLM would run it in the thread that tokenises for everyone, and cannot stop it."""
    own_thread = ThreadPoolExecutor(1, "template")
    renderer._apply_chat_template_async = make_async(_within_time, executor=own_thread)


def _within_time(*arguments: Any, **named: Any) -> Any:
    deadline = time.thread_time() + TEMPLATE_SECONDS

    def watch(frame: FrameType, _event: str, _argument: object) -> Any:
        if frame.f_code.co_filename != "<template>":
            return None
        if time.thread_time() > deadline:
            raise TemplateError(
                f"The adapter's chat template ran for over {TEMPLATE_SECONDS} s. Mend its loops."
            )
        return watch

    sys.settrace(watch)
    try:
        return safe_apply_chat_template(*arguments, **named)
    finally:
        sys.settrace(None)
