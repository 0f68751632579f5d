"""Serves an adapter with its own tokenizer, chat template, stop tokens or pooler.

vLLM has one of each for an engine. Such an adapter gets a shallow copy of the engine's front end in which
those are swapped, and everything else is shared. Nothing is ever shut down: all that the copy brought goes
with the last reference to it, which a call may hold after the adapter is unloaded.
"""

import copy
import json
import shutil
import tempfile
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import cast

from transformers.utils.chat_template_utils import render_jinja_template
from vllm.renderers.hf import (
    HfRenderer,
    _cached_resolve_chat_template_kwargs,
    _resolve_chat_template_kwargs,
    safe_apply_chat_template,
)
from vllm.tokenizers import get_tokenizer
from vllm.tokenizers.hf import HfTokenizer
from vllm.utils.async_utils import make_async
from vllm.v1.engine.async_llm import AsyncLLM

from lorahost.adapters.prepared import PreparedAdapter
from lorahost.adapters.sources.file_names import GENERATION, TEMPLATE, TOKENIZER
from lorahost.adapters.text_files import read_chat_templates
from lorahost.checkpoint.pooling.pooler import POOLER_FILE, Pooler
from lorahost.engine import patch_table
from lorahost.engine.frontend import renderer_caches
from lorahost.engine.frontend.template_sandbox import TemplateSandbox
from lorahost.engine.frontend.text_frontend import TextFrontend
from lorahost.engine.grammar.compiler import TokenizerFolder
from lorahost.errors import AdapterRefused
from lorahost.storage.interfaces import disk_errors

# Its `render` and `variables` are set in the threads that apply adapters' templates.
_thread = threading.local()


class _SharedEngine(AsyncLLM):
    """A shallow copy of the engine's front end."""

    def __init__(self, llm: AsyncLLM) -> None:
        self.__dict__.update(vars(llm))

    def use_tokenizer(self, tokenizer: HfTokenizer) -> None:
        self._processor_cache = renderer_caches.own_processor_cache(tokenizer.name_or_path)
        weakref.finalize(self, renderer_caches.forget, tokenizer.name_or_path)
        patch_table.LLM_RENDERER.apply_to(self, HfRenderer(self.vllm_config, tokenizer))
        # A shallow copy, so requests are still entered in the tables where outputs look for them.
        patch_table.LLM_OUTPUT_PROCESSOR.apply_to(self, copy.copy(self.output_processor))
        patch_table.OUTPUT_TOKENIZER.apply_to(self.output_processor, self.renderer.tokenizer)

    def __del__(self) -> None:
        """Leaves the engine running, where AsyncLLM would shut it down."""


def adapter_frontend(
    base: TextFrontend, adapter: PreparedAdapter, sandbox: TemplateSandbox, scratch: Path
) -> TextFrontend:
    """The base's front end with the adapter's files laid over it. Blocks."""
    has_own_tokenizer = bool(TOKENIZER & set(adapter.files))
    if (has_own_tokenizer or TEMPLATE in adapter.files) and not isinstance(base.llm.renderer, HfRenderer):
        raise AdapterRefused(
            "The adapter has its own tokenizer or chat template, and vLLM renders this model's prompts with "
            f"{type(base.llm.renderer).__name__}, which takes neither. Set option.tokenizer_mode=hf, or "
            "remove those files from the adapter."
        )
    template = sandbox.checked_template(adapter)
    llm, options = _SharedEngine(base.llm), dict(base.openai_options)
    base_folder = Path(llm.model_config.model)
    folder, takes_grammars = None, True
    if has_own_tokenizer:
        with disk_errors("The adapter's tokenizer"):
            folder = TokenizerFolder(tempfile.mkdtemp(dir=scratch))
            # Grammar processes read it too, when the prepared file may have been evicted.
            weakref.finalize(llm, shutil.rmtree, folder, ignore_errors=True)
            tokenizer = _load_tokenizer(adapter, base_folder, folder)
        llm.use_tokenizer(tokenizer)
        reasons = llm.vllm_config.structured_outputs_config.reasoning_parser
        takes_grammars = (
            not reasons or base.tokenizer.get_added_vocab().items() <= tokenizer.get_vocab().items()
        )
    else:
        patch_table.LLM_RENDERER.apply_to(llm, copy.copy(llm.renderer))
    patch_table.LLM_INPUT_PROCESSOR.apply_to(llm, copy.copy(llm.input_processor))
    patch_table.INPUT_RENDERER.apply_to(llm.input_processor, llm.renderer)
    if GENERATION in adapter.files:
        patch_table.INPUT_STOP_TOKENS.apply_to(llm.input_processor, json.loads(adapter.read_file(GENERATION)))
    # An adapter with only a vocabulary of its own carries a copy of the base's template.
    is_overridden = options["chat_template"] and template == read_chat_templates(base_folder).get("default")
    if template and not is_overridden:
        options["chat_template"] = template
        _render_in_sandbox(llm, sandbox)
        weakref.finalize(llm, renderer_caches.forget, template)
        weakref.finalize(llm, sandbox.end_idle_children)
    pooler = Pooler.load(adapter.read_file(POOLER_FILE)) if POOLER_FILE in adapter.files else base.pooler
    return replace(
        base,
        llm=llm,
        openai_options=options,
        own_tokenizer=folder,
        takes_grammars=takes_grammars,
        pooler=pooler,
    )


def _load_tokenizer(adapter: PreparedAdapter, base_folder: Path, folder: TokenizerFolder) -> HfTokenizer:
    Path(folder, "config.json").write_bytes((base_folder / "config.json").read_bytes())
    for name in TOKENIZER & set(adapter.files):
        Path(folder, name).write_bytes(adapter.read_file(name))
    try:
        return cast(HfTokenizer, get_tokenizer(folder, tokenizer_mode="hf", truncation_side="left"))
    except ValueError:
        raise AdapterRefused("vLLM cannot load its tokenizer. Save it as tokenizer.json.") from None


def _render_in_sandbox(llm: _SharedEngine, sandbox: TemplateSandbox) -> None:
    """Gives this front end a thread of its own for chat templates, in which Jinja runs in the sandbox."""
    patch_table.RENDER_JINJA.apply(_render_jinja_template)
    patch_table.TEMPLATE_VARIABLES.apply(_template_variables)
    own = {"render": sandbox.render, "variables": lru_cache(4)(_resolve_chat_template_kwargs)}
    own_thread = ThreadPoolExecutor(1, "template", lambda: vars(_thread).update(own))
    patch_table.APPLY_CHAT_TEMPLATE.apply_to(
        llm.renderer, make_async(safe_apply_chat_template, executor=own_thread)
    )


def _render_jinja_template(**arguments: object) -> object:
    return getattr(_thread, "render", render_jinja_template)(**arguments)


def _template_variables(template: str) -> object:
    return getattr(_thread, "variables", _cached_resolve_chat_template_kwargs)(template)
