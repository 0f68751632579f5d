"""One completion, token by token, as LMI and TGI describe it."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

from lorahost.engine.frontend.detokenizer import Detokenizer, StopSequences
from lorahost.engine.frontend.request_submitter import Model
from lorahost.engine.frontend.vllm_errors import vllm_errors
from lorahost.errors import GenerationFailed, InvalidRequest

Finish = Literal["length", "eos_token", "stop_sequence"]
# JSON has no minus infinity. vLLM's OpenAI layer writes the same.
_IMPOSSIBLE = -9999.0


class Token(NamedTuple):
    id: int
    text: str
    logprob: float | None
    special: bool


class Step(NamedTuple):
    token: Token
    # What this step adds to the answer.
    text: str
    top_tokens: list[Token]
    finish: Finish | None


@dataclass(frozen=True)
class GenerationParams:
    # Arguments of vLLM's SamplingParams.
    sampling: dict[str, Any] = field(default_factory=dict)
    max_new_tokens: int | None = None
    structure: dict[str, Any] | None = None
    stop: Sequence[str] = ()
    keep_stop: bool = False
    keep_special: bool = False
    logprobs: bool = False
    top_tokens: int = 0
    prefill: bool = False


class Generation:
    def __init__(self, model: Model, prompt: list[int], wanted: GenerationParams) -> None:
        self.prompt = prompt
        self.prefill: list[Token] = []
        self._model, self._wanted = model, wanted
        self._special = model.text.special_ids
        self._text = Detokenizer(model.text.tokenizer, prompt)
        self._stops = StopSequences(wanted.stop, keep=wanted.keep_stop)

    async def steps(self) -> AsyncGenerator[Step, None]:
        """The last step, and no other, has a `finish`."""
        async with aclosing(self._model.generate(tokens_input(self.prompt), self._sampling())) as outputs:
            async for output in outputs:
                if output.prompt_logprobs:
                    self.prefill = self._prefill(output.prompt_logprobs)
                (choice,) = output.outputs
                if choice.finish_reason not in (None, "stop", "length"):
                    raise GenerationFailed("The engine could not finish this request.")
                for index, token in enumerate(choice.token_ids):
                    reason = choice.finish_reason if index == len(choice.token_ids) - 1 else None
                    step = self._step(token, choice.logprobs[index] if choice.logprobs else {}, reason)
                    yield step
                    if step.finish:
                        return

    def _sampling(self) -> Any:
        wanted, limit = self._wanted, self._model.text.llm.model_config.max_model_len
        if len(self.prompt) + (wanted.max_new_tokens or 0) > limit:
            raise InvalidRequest(
                f"The prompt's {len(self.prompt)} tokens and max_new_tokens={wanted.max_new_tokens} come to "
                f"more than this server's {limit}. Ask for fewer, or raise option.max_model_len."
            )
        with vllm_errors():
            return SamplingParams(
                **wanted.sampling,
                max_tokens=wanted.max_new_tokens,
                structured_outputs=StructuredOutputsParams(**wanted.structure) if wanted.structure else None,
                logprobs=wanted.top_tokens if wanted.logprobs else None,
                prompt_logprobs=0 if wanted.prefill else None,
                output_kind=RequestOutputKind.DELTA,
                detokenize=False,
            )

    def _step(self, token: int, scores: dict[int, Any], reason: str | None) -> Step:
        ranked = sorted(scores, key=lambda id_: scores[id_].rank)[: self._wanted.top_tokens]
        top_tokens = [self._token(id_, self._text.alone(id_), scores) for id_ in ranked]
        # A stop token is no part of the answer, even if the tokenizer takes it for ordinary text.
        hidden = (token in self._special or reason == "stop") and not self._wanted.keep_special
        own = "" if hidden else self._text.add(token)
        text = self._stops.add(own + (self._text.flush() if reason else ""), last=bool(reason))
        finish: Finish | None = None
        if self._stops.found or reason:
            finish = "stop_sequence" if self._stops.found else "length" if reason == "length" else "eos_token"
        # Clients join the texts of the tokens that are not special.
        special = hidden and not text
        safe_repr = self._token(token, self._text.text_of([token]) if special else text, scores)
        return Step(safe_repr._replace(special=special), text, top_tokens, finish)

    def _prefill(self, positions: Sequence[dict[int, Any] | None]) -> list[Token]:
        text = Detokenizer(self._model.text.tokenizer, [])
        pairs = zip(self.prompt, positions, strict=True)
        return [self._token(token, text.add(token), scores or {}) for token, scores in pairs]

    def _token(self, token: int, text: str, scores: dict[int, Any]) -> Token:
        logprob = max(scores[token].logprob, _IMPOSSIBLE) if token in scores else None
        return Token(token, text, logprob, token in self._special)
