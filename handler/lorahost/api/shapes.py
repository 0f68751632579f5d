"""Generated text as LMI's and TGI's replies hold it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lorahost.api.parameters import Parameters
from lorahost.engine.generation import Generation, Step, Token

Json = dict[str, Any]

FAILED_LMI_STREAM: Json = {
    "token": {"id": -1, "text": "", "log_prob": -1, "logprob": -1, "special_token": True},
    "generated_text": "",
    "details": {"finish_reason": "error", "generated_tokens": None, "inputs": None},
}


@dataclass
class Answer:
    inputs: str
    generation: Generation
    seed: int | None
    steps: list[Step] = field(default_factory=list)

    @property
    def mean_logprob(self) -> float:
        return sum(step.token.logprob or 0 for step in self.steps) / len(self.steps)


@dataclass(frozen=True)
class Shape:
    parameters: Parameters
    tgi: bool

    def whole(self, answers: Sequence[Answer]) -> Json:
        best, *others = sorted(answers, key=lambda answer: -answer.mean_logprob)
        reply: Json = {"generated_text": self._text(best)}
        if self.parameters.details:
            reply["details"] = self._summary(best) | self._lists(best)
            if others:
                reply["details"]["best_of_sequences"] = [
                    {"generated_text": self._text(other)} | self._summary(other) | self._lists(other)
                    for other in others
                ]
        return reply

    def line(self, answer: Answer) -> Json:
        """For the latest step."""
        step = answer.steps[-1]
        line: Json = {"index": len(answer.steps) - (not self.tgi), "token": self._generated(step)}
        if self.parameters.top_n_tokens:
            line["top_tokens"] = [self._token(token) for token in step.likeliest]
        if self.tgi:
            line |= {"generated_text": None, "details": None}
        if step.finish:
            line["generated_text"] = self._text(answer)
            if self.parameters.details or not self.tgi:
                line["details"] = self._summary(answer) | {"input_length": len(answer.generation.prompt)}
        return line

    def _text(self, answer: Answer) -> str:
        return answer.inputs * self.parameters.return_full_text + "".join(step.text for step in answer.steps)

    def _summary(self, answer: Answer) -> Json:
        summary = {
            "finish_reason": answer.steps[-1].finish,
            "generated_tokens": len(answer.steps),
            "seed": answer.seed,
            # LoRAX's client requires it.
            "prompt_tokens": len(answer.generation.prompt),
        }
        return summary if self.tgi else summary | {"inputs": answer.inputs}

    def _lists(self, answer: Answer) -> Json:
        lists: Json = {
            "prefill": [self._token(token) for token in answer.generation.prefill],
            "tokens": [self._generated(step) for step in answer.steps],
        }
        if self.parameters.top_n_tokens:
            lists["top_tokens"] = [[self._token(token) for token in step.likeliest] for step in answer.steps]
        return lists

    def _generated(self, step: Step) -> Json:
        # LMI's clients join every token's text, and TGI's leave out the special ones.
        token = self._token(step.token if self.tgi else step.token._replace(text=step.text))
        if self.tgi and step.likeliest:
            token["alternative_tokens"] = [self._token(other) for other in step.likeliest]
        return token

    def _token(self, token: Token) -> Json:
        shared = {"id": token.id, "text": token.text, "logprob": token.logprob}
        return shared | ({"special": token.special} if self.tgi else {"log_prob": token.logprob})
