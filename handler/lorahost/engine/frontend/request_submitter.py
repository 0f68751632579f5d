"""The one way by which a request reaches the engine, also a request of vLLM's OpenAI layer."""

import uuid
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from torch import Tensor
from vllm.inputs import EngineInput, tokens_input
from vllm.lora.request import LoRARequest
from vllm.outputs import PoolingRequestOutput, RequestOutput
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.metrics.stats import RequestStateStats

from lorahost.engine.frontend.direct_outputs import DirectOutputs, DirectReader
from lorahost.engine.frontend.grammar_pool import GrammarPool, PackedJob, compile_job
from lorahost.engine.frontend.logprob_limit import LogprobLimit
from lorahost.engine.frontend.output_queue import OutputQueue
from lorahost.engine.frontend.packed_logprobs import has_nan
from lorahost.engine.frontend.sampling_limits import check_sampling_limits
from lorahost.engine.frontend.sequence_feeder import SequenceFeeder, Submission
from lorahost.engine.frontend.vllm_errors import (
    COULD_NOT_FINISH,
    OVERFLOWED,
    engine_errors,
    validation_errors,
)
from lorahost.engine.grammar.compiler import TokenizerFolder
from lorahost.engine.interface import SequenceGate, TokenUsage
from lorahost.errors import GenerationFailed, InvalidRequest, LorahostError


@dataclass(frozen=True)
class RequestLimits:
    """What a request for one adapter, or for the base, may hold."""

    max_input_tokens: int
    vocab_size: int
    # False where the engine, which knows only the base's tokens, could not see the reasoning end.
    takes_grammars: bool
    own_tokenizer: TokenizerFolder | None = None


class Caller(NamedTuple):
    """Whose requests they are, and their way through admission. Start-up's own request has none."""

    feeder: SequenceFeeder
    direct_outputs: DirectOutputs
    tenant: str
    gate: SequenceGate


class RequestSubmitter:
    """The sender of one call's requests, which adds that call's adapter and checks what comes back.

    vLLM's OpenAI layer takes it for an engine client, so it has the members of one that the layer uses.
    """

    def __init__(
        self,
        llm: AsyncLLM,
        lora: LoRARequest | None,
        limits: RequestLimits,
        grammars: GrammarPool,
        caller: Caller | None = None,
    ) -> None:
        # One for each request.
        self.usages: list[TokenUsage] = []
        # Kept because the OpenAI layer swallows the exception that fails a stream.
        self.failure: LorahostError | None = None
        self._llm, self._lora, self._limits, self._caller = llm, lora, limits, caller
        self._running: set[str] = set()
        self._logprobs = LogprobLimit(limits.vocab_size)
        self._closed = False
        self.grammars = grammars
        self._grammar_job: PackedJob | None = None
        self._direct_reader: DirectReader | None = None

    async def generate(
        self,
        prompt: EngineInput,
        sampling: SamplingParams,
        _request_id: str = "",
        usage: TokenUsage | None = None,
        repeats_prompt: bool = False,
        **options: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """As `AsyncLLM.generate`, but under an id of our own, as a caller's could be another's."""
        request_id, token_ids = uuid.uuid4().hex, cast(list[int], prompt.get("prompt_token_ids", []))
        options["lora_request"] = self._lora
        reader, self._direct_reader = self._direct_reader, None
        try:
            check_sampling_limits(sampling, self.input_processor)
            self._check(token_ids, sampling)
            self._logprobs.count_prompt(len(token_ids), sampling)
            async with self.grammars.compiled(sampling, self._job_of(sampling)) as sampling:
                self._enter(request_id, usage or TokenUsage(), repeats_prompt=repeats_prompt)
                with validation_errors():
                    collector = await self._llm.add_request(request_id, prompt, sampling, **options)
                outputs, statistics = OutputQueue(collector), self._statistics(request_id)
                self._logprobs.count_outputs(self._llm.output_processor, request_id, collector)
                if reader and self._caller:
                    self._caller.direct_outputs.divert(request_id, reader, outputs)
                with engine_errors():
                    while request_id in self._running:
                        output = await outputs.next()
                        _check_output(output, statistics)
                        if output.finished:
                            self._running.discard(request_id)
                        yield output
        except LorahostError as error:
            self.failure = error
            raise
        finally:
            if reader and self._caller:
                self._caller.direct_outputs.forget(request_id)
            await self._abort({request_id})

    async def pool(self, prompts: Sequence[tuple[list[int], PoolingParams]], **options: Any) -> list[Tensor]:
        """The pooled vector of each prompt. Each is a request of its own, and takes its own turn."""
        for token_ids, _ in prompts:
            self.check_token_ids(token_ids)
        stem, collectors, vectors = uuid.uuid4().hex, {}, []
        request_ids = [f"{stem}-{number}" for number in range(len(prompts))]
        try:
            with validation_errors():
                for request_id, (token_ids, pooling) in zip(request_ids, prompts, strict=True):
                    self._enter(request_id, TokenUsage())
                    collectors[request_id] = await self._llm.add_request(
                        request_id, tokens_input(token_ids), pooling, lora_request=self._lora, **options
                    )
            with engine_errors():
                for request_id, collector in collectors.items():
                    output = collector.get_nowait() or await collector.get()
                    self._running.discard(request_id)
                    vectors.append(cast(PoolingRequestOutput, output).outputs.data)
        finally:
            await self._abort(set(request_ids))
        # vLLM answers an aborted request with an empty vector.
        if not all(map(len, vectors)):
            raise GenerationFailed(COULD_NOT_FINISH)
        return vectors

    def read_directly(self, reader: DirectReader) -> None:
        """Gives the reader what it can take of the next request's outputs. `generate` yields the others."""
        self._direct_reader = reader

    def limit_logprobs(self, most: int) -> None:
        """Lowers the limit on the log-probs of the requests that follow."""
        self._logprobs = LogprobLimit(self._limits.vocab_size, most)

    def check_token_ids(self, ids: list[int]) -> None:
        if ids and max(ids) >= (size := self._limits.vocab_size):
            raise InvalidRequest(f"Token id {max(ids)} is outside the vocabulary of {size} tokens.")

    async def close(self) -> None:
        self._closed = True
        if self._running:
            await self._abort(self._running)

    @property
    def errored(self) -> bool:
        return self._llm.errored

    @property
    def dead_error(self) -> BaseException:
        return self._llm.dead_error

    @property
    def input_processor(self) -> InputProcessor:
        return self._llm.input_processor

    def check_admission(self, count: int) -> None:
        self._llm.check_admission(count)

    def _enter(self, request_id: str, usage: TokenUsage, *, repeats_prompt: bool = False) -> None:
        if self._closed:
            raise GenerationFailed("The call has ended.")
        self._running.add(request_id)
        self.usages.append(usage)
        if caller := self._caller:
            caller.feeder.expect(request_id, Submission(caller.tenant, caller.gate, usage, repeats_prompt))

    def _job_of(self, sampling: SamplingParams) -> PackedJob | None:
        if not (job := compile_job(sampling, self.input_processor, self._limits.own_tokenizer)):
            return None
        # All the prompts of a call have the same grammar, and a large one is slow to pack.
        if not self._grammar_job or self._grammar_job.job != job:
            self._grammar_job = PackedJob(job)
        return self._grammar_job

    def _statistics(self, request_id: str) -> list[RequestStateStats | None]:
        """vLLM's live statistics of each of the request's choices, which say if its logits held NaN."""
        processor = self._llm.output_processor
        return [processor.request_states[one].stats for one in processor.external_req_ids.get(request_id, ())]

    async def _abort(self, request_ids: set[str]) -> None:
        running = request_ids & self._running
        self._running = self._running - running
        try:
            if running and not self.errored:
                await self._llm.abort(running)
        finally:
            if self._caller:
                self._caller.feeder.forget(request_ids)

    def _check(self, prompt: list[int], sampling: SamplingParams) -> None:
        limits, ids = self._limits, list(prompt)
        if len(ids) > limits.max_input_tokens:
            raise InvalidRequest(
                f"The prompt has {len(ids)} tokens, and this server takes {limits.max_input_tokens}. "
                "Shorten it, or raise option.max_input_tokens and option.max_model_len."
            )
        for named in (
            sampling.logit_bias,
            sampling.allowed_token_ids,
            sampling.stop_token_ids,
            sampling.logprob_token_ids,
        ):
            ids += named or ()
        self.check_token_ids(ids)
        for name in ("kv_transfer_params", "ec_transfer_params"):
            # vLLM reads these two out of `vllm_xargs` without checking their type.
            if not isinstance((sampling.extra_args or {}).get(name, {}), dict):
                raise InvalidRequest(
                    f"`{name}` does not belong in `vllm_xargs`. Make it a field of the body."
                )
        if sampling.structured_outputs and not limits.takes_grammars:
            raise InvalidRequest(
                "With option.reasoning_parser, structured output needs the base's special tokens, and this "
                "adapter's tokenizer has changed them. Remove the grammar, response format or forced tool "
                "choice, or serve the adapter without that option."
            )


def _check_output(output: RequestOutput, statistics: list[RequestStateStats | None]) -> None:
    """This runs for every token, and loops are several times quicker than `any`."""
    for own in (output.metrics, *statistics):
        if own and own.is_corrupted:
            raise GenerationFailed(OVERFLOWED)
    if output.prompt_logprobs and has_nan(output.prompt_logprobs):
        raise GenerationFailed(OVERFLOWED)
    for choice in output.outputs:
        if choice.finish_reason == "error":
            raise GenerationFailed(COULD_NOT_FINISH)
