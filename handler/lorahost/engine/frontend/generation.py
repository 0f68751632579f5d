"""`interface.Generation` on vLLM: one completion, token by token, as LMI and TGI describe it."""

from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing
from functools import partial

from vllm.inputs import tokens_input
from vllm.outputs import RequestOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.output_processor import RequestState

from lorahost.engine.frontend.detokenizer import Detokenizer, StopSequences
from lorahost.engine.frontend.direct_outputs import DirectReader
from lorahost.engine.frontend.packed_logprobs import Scores, chosen_logprob
from lorahost.engine.frontend.request_submitter import RequestSubmitter
from lorahost.engine.frontend.text_frontend import TextFrontend
from lorahost.engine.frontend.vllm_errors import COULD_NOT_FINISH, validation_errors
from lorahost.engine.interface import FinishReason, GenerationParams, Sink, Step, Token, TokenUsage
from lorahost.errors import GenerationFailed, InvalidRequest

# JSON has no minus infinity. vLLM's OpenAI layer writes the same.
_IMPOSSIBLE = -9999.0


class VllmGeneration:
    """One completion. It makes its own text and finds its own stop sequences, as TGI's rules need."""

    def __init__(
        self, submitter: RequestSubmitter, frontend: TextFrontend, prompt: list[int], params: GenerationParams
    ) -> None:
        self.prompt = prompt
        self.prefill: Iterable[Token] = ()
        self._submitter, self._frontend, self._params = submitter, frontend, params
        self._special = frontend.special_ids
        self._text = Detokenizer(frontend.tokenizer, prompt)
        self._stops = StopSequences(params.stop, keep=params.keep_stop)
        self._count = 0

    async def steps(self, sink: Sink[Step] | None = None) -> AsyncGenerator[Step, None]:
        params, usage, sampling = self._params, TokenUsage(), self._sampling()
        if sink and params.logprobs and not (params.stop or params.top_logprobs):
            self._submitter.read_directly(DirectReader(sink.is_ready, partial(self._read, sink.send)))
        generating = self._submitter.generate(
            tokens_input(self.prompt), sampling, usage=usage, repeats_prompt=params.repeats_prompt
        )
        async with aclosing(generating) as outputs:
            async for output in outputs:
                for step in self._steps_of(output):
                    if step.finish:
                        # The engine may have gone on past a stop sequence, which is not the caller's to pay.
                        await outputs.aclose()
                        usage.generated = self._count
                        yield step
                        return
                    yield step

    def _read(self, send: Callable[[Step], None], _state: RequestState, output: EngineCoreOutput) -> None:
        assert output.new_logprobs
        # A row's first log-prob is the chosen token's.
        logprobs = output.new_logprobs.logprobs
        for row, token in enumerate(output.new_token_ids):
            send(self._step(token, logprobs.item(row, 0)))

    def _sampling(self) -> SamplingParams:
        params, limit = self._params, self._frontend.llm.model_config.max_model_len
        if len(self.prompt) + (params.max_new_tokens or 0) > limit:
            raise InvalidRequest(
                f"The prompt's {len(self.prompt)} tokens and max_new_tokens={params.max_new_tokens} come to "
                f"more than this server's {limit}. Ask for fewer, or raise option.max_model_len."
            )
        grammar = params.structured_output
        with validation_errors():
            return SamplingParams(
                **params.sampling,
                max_tokens=params.max_new_tokens,
                structured_outputs=StructuredOutputsParams(**grammar) if grammar else None,
                logprobs=params.top_logprobs if params.logprobs else None,
                prompt_logprobs=0 if params.prompt_logprobs else None,
                output_kind=RequestOutputKind.DELTA,
                detokenize=False,
                skip_clone=True,
            )

    def _steps_of(self, output: RequestOutput) -> Iterator[Step]:
        if output.prompt_logprobs:
            self.prefill = self._prefill(output.prompt_logprobs)
        (choice,) = output.outputs
        if choice.finish_reason not in (None, "stop", "length"):
            raise GenerationFailed(COULD_NOT_FINISH)
        for index, token in enumerate(choice.token_ids):
            reason = choice.finish_reason if index == len(choice.token_ids) - 1 else None
            if choice.logprobs:
                scores = choice.logprobs[index]
                yield self._step(token, chosen_logprob(scores, token), reason, self._top_tokens(scores))
            else:
                yield self._step(token, None, reason)

    def _step(
        self, token: int, logprob: float | None, reason: str | None = None, top_tokens: Sequence[Token] = ()
    ) -> Step:
        self._count += 1
        # A stop token is no part of the answer, even if the tokenizer takes it for ordinary text.
        hidden = (token in self._special or reason == "stop") and not self._params.keep_special
        own = "" if hidden else self._text.add(token)
        text = self._stops.add(own + (self._text.flush() if reason else ""), last=bool(reason))
        # Clients join the texts of the tokens that are not special.
        special = hidden and not text
        if logprob is not None and logprob < _IMPOSSIBLE:
            logprob = _IMPOSSIBLE
        reported = Token(token, self._text.text_of([token]) if special else text, logprob, special)
        return Step(reported, text, top_tokens, self._finish_reason(reason))

    def _top_tokens(self, scores: Scores) -> Sequence[Token]:
        if not self._params.top_logprobs:
            return ()
        ranked = sorted(scores, key=lambda id_: scores[id_].rank or 0)[: self._params.top_logprobs]
        return [self._token(id_, self._text.peek(id_), scores) for id_ in ranked]

    def _finish_reason(self, vllms_reason: str | None) -> FinishReason | None:
        if self._stops.found:
            return "stop_sequence"
        if vllms_reason is None:
            return None
        return "length" if vllms_reason == "length" else "eos_token"

    def _prefill(self, positions: Iterable[Scores | None]) -> Iterable[Token]:
        text = Detokenizer(self._frontend.tokenizer, [])
        pairs = zip(self.prompt, positions, strict=True)
        return (self._token(token, text.add(token), scores or {}) for token, scores in pairs)

    def _token(self, token: int, text: str, scores: Scores) -> Token:
        logprob = max(scores[token].logprob, _IMPOSSIBLE) if token in scores else None
        return Token(token, text, logprob, token in self._special)
