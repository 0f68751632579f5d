"""`interface.Generation` on vLLM: one completion, token by token, as LMI and TGI describe it."""

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing

from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

from lorahost.engine.frontend.detokenizer import Detokenizer, StopSequences
from lorahost.engine.frontend.packed_logprobs import Scores, chosen_logprob
from lorahost.engine.frontend.request_submitter import RequestSubmitter
from lorahost.engine.frontend.text_frontend import TextFrontend
from lorahost.engine.frontend.vllm_errors import COULD_NOT_FINISH, validation_errors
from lorahost.engine.interface import FinishReason, GenerationParams, Step, Token, TokenUsage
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

    async def steps(self) -> AsyncGenerator[Step, None]:
        usage, count = TokenUsage(), 0
        generating = self._submitter.generate(
            tokens_input(self.prompt),
            self._sampling(),
            usage=usage,
            repeats_prompt=self._params.repeats_prompt,
        )
        async with aclosing(generating) as outputs:
            async for output in outputs:
                if output.prompt_logprobs:
                    self.prefill = self._prefill(output.prompt_logprobs)
                (choice,) = output.outputs
                if choice.finish_reason not in (None, "stop", "length"):
                    raise GenerationFailed(COULD_NOT_FINISH)
                for index, token in enumerate(choice.token_ids):
                    reason = choice.finish_reason if index == len(choice.token_ids) - 1 else None
                    step = self._step(token, choice.logprobs[index] if choice.logprobs else None, reason)
                    count += 1
                    if step.finish:
                        # The engine may have gone on past a stop sequence, which is not the caller's to pay.
                        await outputs.aclose()
                        usage.generated = count
                        yield step
                        return
                    yield step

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

    def _step(self, token: int, scores: Scores | None, reason: str | None) -> Step:
        top_tokens = self._top_tokens(scores) if self._params.top_logprobs and scores else []
        # A stop token is no part of the answer, even if the tokenizer takes it for ordinary text.
        hidden = (token in self._special or reason == "stop") and not self._params.keep_special
        own = "" if hidden else self._text.add(token)
        text = self._stops.add(own + (self._text.flush() if reason else ""), last=bool(reason))
        # Clients join the texts of the tokens that are not special.
        special = hidden and not text
        logprob = None if scores is None else max(chosen_logprob(scores, token), _IMPOSSIBLE)
        reported = Token(token, self._text.text_of([token]) if special else text, logprob, special)
        return Step(reported, text, top_tokens, self._finish_reason(reason))

    def _top_tokens(self, scores: Scores) -> list[Token]:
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
