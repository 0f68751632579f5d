"""Generated text as LMI's and TGI's replies hold it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lorahost.api.protocols.lmi_tgi_parameters import Parameters
from lorahost.engine.interface import Generation, Step, Token
from lorahost.text import Json

FAILED_LMI_STREAM: Json = {
    "token": {"id": -1, "text": "", "log_prob": -1, "logprob": -1, "special_token": True},
    "generated_text": "",
    "details": {"finish_reason": "error", "generated_tokens": None, "inputs": None},
}


@dataclass
class Completion:
    """One completion of one input, with the steps that it has taken so far."""

    inputs: str
    generation: Generation
    seed: int | None
    steps: list[Step] = field(default_factory=list)

    @property
    def mean_logprob(self) -> float:
        return sum(step.token.logprob or 0 for step in self.steps) / len(self.steps)


@dataclass(frozen=True)
class ResponseBuilder:
    """A builder of the JSON that LMI or TGI would reply with, whole or as the lines of a stream."""

    parameters: Parameters
    tgi: bool

    def whole(self, completions: Sequence[Completion]) -> Json:
        """The reply that is not streamed, from the `best_of` completions of one input."""
        best, *others = sorted(completions, key=lambda completion: -completion.mean_logprob)
        reply: Json = {"generated_text": self._text(best)}
        if self.parameters.details:
            reply["details"] = self._summary(best) | self._lists(best)
            if others:
                reply["details"]["best_of_sequences"] = [
                    {"generated_text": self._text(other)} | self._summary(other) | self._lists(other)
                    for other in others
                ]
        return reply

    def line(self, completion: Completion) -> Json:
        """A stream's line for the latest step."""
        step = completion.steps[-1]
        # TGI counts tokens from 1, and LMI from 0.
        index = len(completion.steps) if self.tgi else len(completion.steps) - 1
        line: Json = {"index": index, "token": self._generated(step)}
        if self.parameters.top_n_tokens:
            line["top_tokens"] = [self._token(token) for token in step.top_tokens]
        if self.tgi:
            line |= {"generated_text": None, "details": None}
        if step.finish:
            line["generated_text"] = self._text(completion)
            if self.parameters.details or not self.tgi:
                line["details"] = self._summary(completion) | {
                    "input_length": len(completion.generation.prompt)
                }
        return line

    def _text(self, completion: Completion) -> str:
        prompt = completion.inputs if self.parameters.return_full_text else ""
        return prompt + "".join(step.text for step in completion.steps)

    def _summary(self, completion: Completion) -> Json:
        summary = {
            "finish_reason": completion.steps[-1].finish,
            "generated_tokens": len(completion.steps),
            "seed": completion.seed,
            # LoRAX's client requires it.
            "prompt_tokens": len(completion.generation.prompt),
        }
        return summary if self.tgi else summary | {"inputs": completion.inputs}

    def _lists(self, completion: Completion) -> Json:
        lists: Json = {
            "prefill": [self._token(token) for token in completion.generation.prefill],
            "tokens": [self._generated(step) for step in completion.steps],
        }
        if self.parameters.top_n_tokens:
            lists["top_tokens"] = [
                [self._token(token) for token in step.top_tokens] for step in completion.steps
            ]
        return lists

    def _generated(self, step: Step) -> Json:
        # LMI's clients join every token's text, and TGI's leave out the special ones.
        token = self._token(step.token if self.tgi else step.token._replace(text=step.text))
        if self.tgi and step.top_tokens:
            token["alternative_tokens"] = [self._token(other) for other in step.top_tokens]
        return token

    def _token(self, token: Token) -> Json:
        shared = {"id": token.id, "text": token.text, "logprob": token.logprob}
        return shared | ({"special": token.special} if self.tgi else {"log_prob": token.logprob})
