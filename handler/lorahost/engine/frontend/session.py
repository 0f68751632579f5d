"""`interface.EngineSession` on vLLM."""

from collections.abc import Sequence

from vllm.lora.request import LoRARequest
from vllm.renderers import TokenizeParams
from vllm.tokenizers import TokenizerLike

from lorahost.checkpoint.pooling.pooler import PoolerConfig
from lorahost.engine.encoded_json import EncodedArray
from lorahost.engine.frontend.generation import VllmGeneration
from lorahost.engine.frontend.messages_api import VllmMessageRequest, parse_message_request
from lorahost.engine.frontend.openai_layer import VllmOpenAIRequest, parse_request
from lorahost.engine.frontend.request_submitter import Caller, RequestLimits, RequestSubmitter
from lorahost.engine.frontend.responses_api import VllmResponseRequest, parse_response_request
from lorahost.engine.frontend.text_frontend import TextFrontend
from lorahost.engine.frontend.tokenizer_api import (
    VllmTokenizerRequest,
    describe_tokenizer,
    locate_tokens,
    parse_tokenizer_request,
)
from lorahost.engine.frontend.vllm_errors import validation_errors
from lorahost.engine.interface import (
    Api,
    ApiRequest,
    GenerationParams,
    HostAdapterHandle,
    Pooled,
    PoolingInput,
    PoolingOptions,
    TokenUsage,
)
from lorahost.text import Json


class VllmSession:
    """The base model or one adapter, with the tokenizer that goes with it, for the length of one call."""

    def __init__(
        self, name: str, frontend: TextFrontend, adapter: HostAdapterHandle | None, caller: Caller
    ) -> None:
        self._name, self._frontend = name, frontend
        lora, vocab_size = None, frontend.base_vocab_size
        if adapter:
            prepared, vocab_size = adapter.prepared, adapter.prepared.summary.vocab_size
            # This name keys vLLM's prefix cache, so no two versions or names share an entry.
            lora = LoRARequest(f"{name}@{prepared.digest}", adapter.lora_id, str(prepared.path))
        limits = RequestLimits(
            frontend.max_input_tokens, vocab_size, frontend.takes_grammars, frontend.own_tokenizer
        )
        self._submitter = RequestSubmitter(frontend.llm, lora, limits, frontend.grammars, caller)

    @property
    def tokenizer(self) -> TokenizerLike | None:
        return self._frontend.llm.renderer.tokenizer

    @property
    def usage(self) -> TokenUsage:
        return sum(self._submitter.usages, TokenUsage())

    async def encode(self, text: str, keep_last: int | None) -> list[int]:
        llm = self._frontend.llm
        keep_last = keep_last and min(keep_last, self._frontend.max_input_tokens)
        with validation_errors():
            rules = TokenizeParams(
                llm.model_config.max_model_len, truncate_prompt_tokens=keep_last, truncation_side="left"
            )
            (encoded,) = await llm.renderer.render_cmpl_async([{"prompt": text}], rules)
        return list(encoded["prompt_token_ids"])

    def generation(self, prompt: list[int], params: GenerationParams) -> VllmGeneration:
        return VllmGeneration(self._submitter, self._frontend, prompt, params)

    @property
    def pooler(self) -> PoolerConfig | None:
        return self._frontend.pooler.config if self._frontend.pooler else None

    async def pool(self, inputs: Sequence[PoolingInput], options: PoolingOptions) -> Pooled:
        return await self._frontend.pooling.pool(self._submitter, inputs, options)

    def parse_openai(self, body: Json, *, chat: bool) -> VllmOpenAIRequest:
        return VllmOpenAIRequest(
            parse_request(body, chat=chat), self._frontend.openai, self._submitter, self._name
        )

    def parse(self, api: Api, body: Json) -> ApiRequest:
        frontend, submitter = self._frontend, self._submitter
        if api == "responses":
            return VllmResponseRequest(
                parse_response_request(body), frontend.responses, submitter, self._name
            )
        if api in ("messages", "count_tokens"):
            message = parse_message_request(body, only_counts=api == "count_tokens")
            return VllmMessageRequest(message, frontend.messages, submitter, self._name)
        request = parse_tokenizer_request(body, decodes=api == "detokenize")
        return VllmTokenizerRequest(request, frontend.tokenization, submitter)

    def describe_tokenizer(self) -> Json:
        with validation_errors():
            tokenizer = self._frontend.llm.renderer.get_tokenizer()
        return describe_tokenizer(tokenizer, self._frontend.openai_options["chat_template"])

    async def locate_tokens(
        self, text: str, keep_last: int | None, *, add_special_tokens: bool
    ) -> EncodedArray:
        return await locate_tokens(
            self._frontend.llm.renderer, text, keep_last, add_special_tokens=add_special_tokens
        )

    async def close(self) -> None:
        await self._submitter.close()
