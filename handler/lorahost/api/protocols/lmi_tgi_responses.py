"""Generated text as LMI's and TGI's replies hold it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lorahost.api.protocols.lmi_tgi_parameters import Parameters
from lorahost.engine.encoded_json import EncodedArray
from lorahost.engine.interface import FinishReason, Generation, Step, Token
from lorahost.engine.pacing import Pacer
from lorahost.text import Json

FAILED_LMI_STREAM: Json = {
    "token": {"id": -1, "text": "", "log_prob": -1, "logprob": -1, "special_token": True},
    "generated_text": "",
    "details": {"finish_reason": "error", "generated_tokens": None, "inputs": None},
}


@dataclass
class Completion:
    """One completion of one input, with what its reply needs of the steps so far."""

    inputs: str
    generation: Generation
    seed: int | None
    # One for each step.
    texts: list[str] = field(default_factory=list)
    total_logprob: float = 0
    finish: FinishReason | None = None
    # Only for a reply that has `details` and is not streamed.
    tokens: EncodedArray = field(default_factory=EncodedArray)
    top_tokens: EncodedArray = field(default_factory=EncodedArray)

    def add(self, step: Step) -> None:
        self.texts.append(step.text)
        self.total_logprob += step.token.logprob or 0
        self.finish = step.finish

    @property
    def mean_logprob(self) -> float:
        return self.total_logprob / len(self.texts)


@dataclass(frozen=True)
class ResponseBuilder:
    """A builder of the JSON that LMI or TGI would reply to one call with, whole or as a stream's lines."""

    parameters: Parameters
    tgi: bool
    _pacer: Pacer = field(default_factory=Pacer)

    async def add(self, completion: Completion, step: Step) -> None:
        """Records a step of a completion that is not streamed."""
        completion.add(step)
        if self.parameters.details:
            completion.tokens.extend([self._generated(step)])
            if self.parameters.top_n_tokens:
                completion.top_tokens.extend([[self._token(token) for token in step.top_tokens]])
        await self._pacer.add(len(step.top_tokens))

    async def whole(self, completions: Sequence[Completion]) -> Json:
        """The reply that is not streamed, from the `best_of` completions of one input."""
        best, *others = sorted(completions, key=lambda completion: -completion.mean_logprob)
        reply: Json = {"generated_text": self._text(best)}
        if self.parameters.details:
            reply["details"] = self._summary(best) | await self._lists(best)
            if others:
                reply["details"]["best_of_sequences"] = [
                    {"generated_text": self._text(other)} | self._summary(other) | await self._lists(other)
                    for other in others
                ]
        return reply

    async def pace(self, step: Step) -> None:
        """Gives other callers their turns among a stream's many alternatives."""
        await self._pacer.add(len(step.top_tokens))

    def line(self, completion: Completion, step: Step) -> Json:
        """Records a step of a stream, and returns its line."""
        completion.add(step)
        # TGI counts tokens from 1, and LMI from 0.
        index = len(completion.texts) if self.tgi else len(completion.texts) - 1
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
        return prompt + "".join(completion.texts)

    def _summary(self, completion: Completion) -> Json:
        summary = {
            "finish_reason": completion.finish,
            "generated_tokens": len(completion.texts),
            "seed": completion.seed,
            # LoRAX's client requires it.
            "prompt_tokens": len(completion.generation.prompt),
        }
        return summary if self.tgi else summary | {"inputs": completion.inputs}

    async def _lists(self, completion: Completion) -> Json:
        prefill = EncodedArray()
        for token in completion.generation.prefill:
            prefill.extend([self._token(token)])
            await self._pacer.add(1)
        lists = {"prefill": prefill, "tokens": completion.tokens}
        return lists | {"top_tokens": completion.top_tokens} if self.parameters.top_n_tokens else lists

    def _generated(self, step: Step) -> Json:
        # LMI's clients join every token's text, and TGI's leave out the special ones.
        token = self._token(step.token)
        if not self.tgi:
            token["text"] = step.text
        elif step.top_tokens:
            token["alternative_tokens"] = [self._token(other) for other in step.top_tokens]
        return token

    def _token(self, token: Token) -> Json:
        if self.tgi:
            return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}
        return {"id": token.id, "text": token.text, "logprob": token.logprob, "log_prob": token.logprob}
