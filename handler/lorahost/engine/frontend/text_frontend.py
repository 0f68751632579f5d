"""A tokenizer, chat template and stop tokens: the base's, or an adapter's own.

vLLM has one of each for an engine. An adapter with its own gets a view of the engine's front end in which
those are swapped, and everything else is shared.
"""

import copy
import json
import os
import tempfile
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from vllm.renderers.chat_utils import load_chat_template
from vllm.tokenizers import get_tokenizer
from vllm.v1.engine.async_llm import AsyncLLM

from lorahost.adapters.prepared import PreparedAdapter
from lorahost.adapters.sources.file_names import GENERATION, TEMPLATE, TOKENIZER
from lorahost.engine.frontend.adapter_template import confine_template
from lorahost.engine.frontend.openai_layer import OpenAILayer
from lorahost.engine.frontend.vllm_errors import vllm_errors
from lorahost.engine.option_values import openai_values
from lorahost.errors import AdapterRefused, InvalidRequest, SettingsError
from lorahost.settings import Settings
from lorahost.storage.interfaces import disk_errors


class _View(AsyncLLM):
    def __init__(self, llm: Any) -> None:
        self.__dict__.update(vars(llm))

    def __del__(self) -> None:
        """The engine is not this view's to shut down."""


@dataclass(frozen=True)
class TextFrontend:
    llm: Any
    options: dict[str, Any]
    # The base's, before the ids that are reserved for adapters.
    vocab_size: int
    max_input_tokens: int
    own_tokenizer: bool = False

    @classmethod
    def of_base(cls, llm: Any, settings: Settings) -> Self:
        slot_config = llm.vllm_config.additional_config.get("lorahost")
        size = slot_config["vocab_size"] if slot_config else llm.model_config.get_vocab_size()
        longest = llm.model_config.max_model_len - 1
        options = openai_values(settings.engine_options)
        try:
            with vllm_errors():
                template = options.get("chat_template", "")
                if os.path.isfile(settings.folder / template):
                    template = settings.folder / template
                options["chat_template"] = load_chat_template(template or None)
                text = cls(llm, options, size, min(settings.max_input_tokens or longest, longest))
                _ = text.openai
        except (InvalidRequest, KeyError) as error:
            raise SettingsError(f"vLLM refused the chat template or tool parser options: {error}") from None
        return text

    def of_adapter(self, adapter: PreparedAdapter, scratch: Path) -> Self:
        view, options = _View(self.llm), dict(self.options)
        view.input_processor = copy.copy(view.input_processor)
        own_tokenizer = bool(TOKENIZER & set(adapter.files))
        if own_tokenizer:
            view.renderer = type(view.renderer)(view.vllm_config, self._load_tokenizer(adapter, scratch))
            # A shallow copy: requests are still entered where the engine's outputs look for them.
            view.output_processor = copy.copy(view.output_processor)
            view.output_processor.tokenizer = view.renderer.tokenizer
        else:
            view.renderer = copy.copy(view.renderer)
        view.input_processor.renderer = view.renderer
        if TEMPLATE in adapter.files:
            options["chat_template"] = adapter.read_file(TEMPLATE).decode()
            confine_template(view.renderer, options["chat_template"])
        if GENERATION in adapter.files:
            view.input_processor.generation_config_fields = json.loads(adapter.read_file(GENERATION))
        return replace(self, llm=view, options=options, own_tokenizer=own_tokenizer)

    @property
    def tokenizer(self) -> Any:
        return self.llm.renderer.tokenizer

    @cached_property
    def special_ids(self) -> frozenset[int]:
        added = getattr(self.tokenizer, "added_tokens_decoder", {})
        return frozenset([*self.tokenizer.all_special_ids, *(id_ for id_ in added if added[id_].special)])

    @cached_property
    def openai(self) -> OpenAILayer:
        return OpenAILayer(self.llm, self.options)

    def _load_tokenizer(self, adapter: PreparedAdapter, scratch: Path) -> Any:
        base = Path(self.llm.model_config.model)
        with disk_errors("The adapter's tokenizer"), tempfile.TemporaryDirectory(dir=scratch) as folder:
            Path(folder, "config.json").write_bytes((base / "config.json").read_bytes())
            for name in TOKENIZER & set(adapter.files):
                Path(folder, name).write_bytes(adapter.read_file(name))
            try:
                return get_tokenizer(folder, tokenizer_mode="hf", truncation_side="left")
            except ValueError:
                raise AdapterRefused("vLLM cannot load its tokenizer. Save it as tokenizer.json.") from None
