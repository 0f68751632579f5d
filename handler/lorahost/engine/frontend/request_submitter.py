"""The base model or one adapter, for the length of one call."""

import math
import uuid
from collections.abc import AsyncGenerator, Iterable
from typing import Any

from vllm.lora.request import LoRARequest
from vllm.renderers import TokenizeParams

from lorahost.engine.frontend.client import HostAdapterHandle
from lorahost.engine.frontend.output_queue import OutputQueue
from lorahost.engine.frontend.text_frontend import TextFrontend
from lorahost.engine.frontend.vllm_errors import vllm_errors
from lorahost.errors import GenerationFailed, InvalidRequest, LorahostError


class Model:
    """Every request reaches the engine through `generate`, also those of vLLM's OpenAI layer."""

    def __init__(self, base: TextFrontend, name: str, adapter: HostAdapterHandle | None = None) -> None:
        self.name = name
        self.text = adapter.text if adapter else base
        self.prompt_tokens = self.generated_tokens = 0
        # The OpenAI layer swallows what fails a stream.
        self.failure: LorahostError | None = None
        self._llm = self.text.llm
        self._vocab_size = adapter.prepared.summary.vocab_size if adapter else base.vocab_size
        self._running: set[str] = set()
        self._closed = False
        self._lora = None
        if adapter:
            # The name keys the prefix cache: it keeps versions apart, and tenants with equal adapters.
            key = f"{name}@{adapter.prepared.digest}"
            self._lora = LoRARequest(key, adapter.number, str(adapter.prepared.path))

    async def encode(self, text: str, keep_last: int | None) -> list[int]:
        limit = self._llm.model_config.max_model_len
        keep_last = keep_last and min(keep_last, self.text.max_input_tokens)
        with vllm_errors():
            rules = TokenizeParams(limit, truncate_prompt_tokens=keep_last, truncation_side="left")
            (encoded,) = await self._llm.renderer.render_cmpl_async([{"prompt": text}], rules)
        return list(encoded["prompt_token_ids"])

    async def generate(
        self, prompt: Any, sampling: Any, _request_id: str = "", **options: Any
    ) -> AsyncGenerator[Any, None]:
        # Our own id, as a caller's could be another's.
        request_id = uuid.uuid4().hex
        try:
            self._check(prompt.get("prompt_token_ids", ()), sampling)
            self._running.add(request_id)
            with vllm_errors():
                options["lora_request"] = self._lora
                outputs = OutputQueue(await self._llm.add_request(request_id, prompt, sampling, **options))
                self.prompt_tokens += len(prompt.get("prompt_token_ids", ()))
                processor = self._llm.output_processor
                choices = processor.external_req_ids.get(request_id, ())
                statistics = [processor.request_states[choice].stats for choice in choices]
                while request_id in self._running:
                    output = await outputs.next()
                    if any(own.is_corrupted for own in [output.metrics, *statistics]) or _has_nan(output):
                        raise GenerationFailed(
                            "The model's numbers overflowed on this request. Use a wider option.dtype, "
                            "or use an adapter with smaller weights."
                        )
                    self.generated_tokens += sum(len(choice.token_ids) for choice in output.outputs)
                    if output.finished:
                        self._running.discard(request_id)
                    yield output
        except LorahostError as error:
            self.failure = error
            raise
        finally:
            await self._abort({request_id})

    async def close(self) -> None:
        """After this the engine runs nothing of this call, so its adapter may be let go."""
        self._closed = True
        await self._abort(self._running)

    # With `generate`, what the OpenAI layer asks of an engine.

    @property
    def errored(self) -> bool:
        return bool(self._llm.errored)

    @property
    def dead_error(self) -> Any:
        return self._llm.dead_error

    @property
    def input_processor(self) -> Any:
        return self._llm.input_processor

    def check_admission(self, count: int) -> None:
        self._llm.check_admission(count)

    async def _abort(self, request_ids: set[str]) -> None:
        running = request_ids & self._running
        self._running = self._running - running
        if running and not self.errored:
            await self._llm.abort(running)

    def _check(self, prompt: Iterable[int], sampling: Any) -> None:
        ids = list(prompt)
        if self._closed:
            raise GenerationFailed("The call has ended.")
        if len(ids) > self.text.max_input_tokens:
            raise InvalidRequest(
                f"The prompt has {len(ids)} tokens, and this server takes {self.text.max_input_tokens}. "
                "Shorten it, or raise option.max_input_tokens and option.max_model_len."
            )
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids", "logprob_token_ids"):
            ids += getattr(sampling, name) or ()
        if ids and max(ids) >= self._vocab_size:
            raise InvalidRequest(
                f"Token id {max(ids)} is outside the vocabulary of {self._vocab_size} tokens."
            )
        for name in ("kv_transfer_params", "ec_transfer_params"):
            # vLLM reads these two out of `vllm_xargs` without checking their type.
            if not isinstance((sampling.extra_args or {}).get(name, {}), dict):
                raise InvalidRequest(
                    f"`{name}` does not belong in `vllm_xargs`. Make it a field of the body."
                )
        own_vocabulary = self.text.own_tokenizer or self._vocab_size != self.text.vocab_size
        if sampling.structured_outputs and own_vocabulary:
            raise InvalidRequest(
                "Structured output follows the base's vocabulary, and this adapter has its own. "
                "Remove the grammar, response format or forced tool choice."
            )


def _has_nan(output: Any) -> bool:
    positions = filter(None, output.prompt_logprobs or ())
    return any(math.isnan(score.logprob) for position in positions for score in position.values())
