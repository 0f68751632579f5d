"""A tokenizer, chat template and stop tokens, with the parts of vLLM that use them."""

import os
from dataclasses import dataclass
from functools import cached_property

from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.entrypoints.serve.tokenize.serving import ServingTokenization
from vllm.renderers.hf import HfRenderer, load_chat_template
from vllm.tokenizers import TokenizerLike
from vllm.v1.engine.async_llm import AsyncLLM

from lorahost.checkpoint.pooling.pooler import Pooler
from lorahost.engine.frontend.forwarded_tokens import ignore_unchecked_tokens
from lorahost.engine.frontend.grammar_checks import skip_grammar_checks
from lorahost.engine.frontend.grammar_pool import GrammarPool
from lorahost.engine.frontend.messages_api import MessagesServing
from lorahost.engine.frontend.openai_layer import OpenAILayer
from lorahost.engine.frontend.pooling import PoolingFrontend
from lorahost.engine.frontend.responses_api import responses_serving
from lorahost.engine.frontend.tokenizer_api import tokenization_serving
from lorahost.engine.frontend.vllm_errors import validation_errors
from lorahost.engine.grammar.compiler import TokenizerFolder
from lorahost.engine.option_values import openai_values
from lorahost.engine.worker_env import SlotConfig
from lorahost.errors import InvalidRequest, SettingsError
from lorahost.settings import Settings
from lorahost.text import Json


@dataclass(frozen=True)
class TextFrontend:
    """The means to turn text into tokens and back: the base's, or those of an adapter with its own files."""

    # The engine, or the copy of its front end that `adapter_tokenizer` made.
    llm: AsyncLLM
    openai_options: Json
    # Without the ids that are reserved for adapters' added tokens.
    base_vocab_size: int
    max_input_tokens: int
    grammars: GrammarPool
    own_tokenizer: TokenizerFolder | None = None
    # As in `RequestLimits`.
    takes_grammars: bool = True
    pooler: Pooler | None = None

    @property
    def tokenizer(self) -> TokenizerLike:
        return self.llm.renderer.get_tokenizer()

    @cached_property
    def special_ids(self) -> frozenset[int]:
        added = getattr(self.tokenizer, "added_tokens_decoder", {})
        return frozenset([*self.tokenizer.all_special_ids, *(id_ for id_ in added if added[id_].special)])

    @cached_property
    def pooling(self) -> PoolingFrontend:
        assert self.pooler, "the routes refuse a model without one"
        return PoolingFrontend(self.llm, self.pooler, self.max_input_tokens)

    @cached_property
    def openai(self) -> OpenAILayer:
        return OpenAILayer(self.llm, self.openai_options)

    @cached_property
    def responses(self) -> OpenAIServingResponses:
        return responses_serving(self.openai)

    @cached_property
    def messages(self) -> MessagesServing:
        return MessagesServing.of(self.openai)

    @cached_property
    def tokenization(self) -> ServingTokenization:
        return tokenization_serving(self.openai)


def base_frontend(
    llm: AsyncLLM, settings: Settings, grammars: GrammarPool, pooler: Pooler | None
) -> TextFrontend:
    pools = llm.model_config.runner_type == "pooling"
    if pools and not (isinstance(llm.renderer, HfRenderer) and llm.renderer.tokenizer):
        raise SettingsError(
            "To embed or classify, the model needs transformers' tokenizer. Set option.tokenizer_mode=hf, "
            "and remove option.skip_tokenizer_init."
        )
    skip_grammar_checks(llm.input_processor)
    ignore_unchecked_tokens()
    slot_config = SlotConfig.of(llm.vllm_config.additional_config)
    vocab_size = slot_config.vocab_size if slot_config else llm.model_config.get_vocab_size()
    # A completion needs room for one token.
    longest = llm.model_config.max_model_len - (not pools)
    options = openai_values(settings.engine_options)
    try:
        with validation_errors(TypeError, KeyError):
            template = options.get("chat_template", "")
            if os.path.isfile(settings.folder / template):
                template = settings.folder / template
            options["chat_template"] = load_chat_template(template or None)
            frontend = TextFrontend(
                llm,
                options,
                vocab_size,
                min(settings.max_input_tokens or longest, longest),
                grammars,
                pooler=pooler,
            )
            # Built now, so that bad options stop start-up.
            _ = frontend.openai
    except InvalidRequest as error:
        raise SettingsError(f"vLLM refused the chat template or tool parser options: {error}") from None
    return frontend
