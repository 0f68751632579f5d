"""Writes the chunks of the commonest OpenAI streams: one choice, with nothing but text, token ids and usage.

vLLM builds, validates and serialises several pydantic models for each token. These are the same bytes without
them, which tests/engine/test_plain_chunks.py holds to the installed vLLM.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from json.encoder import encode_basestring
from typing import ClassVar, NamedTuple

from pydantic import BaseModel
from pydantic_core import to_json
from vllm.outputs import CompletionOutput, RequestOutput

from lorahost.text import Json

# Stands for a token's text while a chunk is cut into what comes before and after that.
_PLACEHOLDER = "\0"


class ChunkOptions(NamedTuple):
    """What a stream holds beside its text."""

    fingerprint: str | None
    has_token_ids: bool
    # Whether it ends with a chunk of usage, and whether every chunk has usage.
    ends_with_usage: bool
    has_running_usage: bool


@dataclass
class PlainChunks(ABC):
    """The encoder of one stream."""

    # A completion's come with the number of their prompt.
    outputs: AsyncGenerator[RequestOutput | tuple[int, RequestOutput], None]
    request_id: str
    created: int
    model_name: str
    options: ChunkOptions
    # The `prompt_tokens_details` of that last chunk, from the first output.
    prompt_details: Callable[[RequestOutput], BaseModel | None]

    _OBJECT: ClassVar[str]

    async def encode(self) -> AsyncGenerator[bytes, None]:
        first, tokens, around_text = None, 0, None
        async with aclosing(self.outputs) as outputs:
            async for item in outputs:
                output = item[1] if isinstance(item, tuple) else item
                (choice,) = output.outputs
                if around_text and choice.finish_reason is None:
                    tokens += len(choice.token_ids)
                    yield encode_basestring(choice.text).encode(errors="replace").join(around_text)
                    continue
                if is_first := first is None:
                    first = output
                    if opening := self._opening(output):
                        yield to_json(opening)
                tokens += len(choice.token_ids)
                # A step that has only read a part of the prompt has nothing to say.
                if tokens or choice.text:
                    yield to_json(self._chunk(output, choice, tokens, is_first=is_first))
                    around_text = None if choice.finish_reason else self._around_text(output)
        if self.options.ends_with_usage and first:
            yield to_json(self._closing(first, tokens))

    @abstractmethod
    def _choice(self, choice: CompletionOutput, prompt: list[int] | None) -> Json:
        """`prompt` is given for the first output."""

    def _opening(self, output: RequestOutput) -> Json | None:
        return None

    def _running_usage(self, output: RequestOutput, tokens: int) -> Json:
        return _usage(output, tokens)

    def _chunk(self, output: RequestOutput, choice: CompletionOutput, tokens: int, *, is_first: bool) -> Json:
        chunk = self._head([self._choice(choice, output.prompt_token_ids if is_first else None)])
        if self.options.has_running_usage:
            chunk["usage"] = self._running_usage(output, tokens)
        if choice.finish_reason and self.options.fingerprint is not None and not self.options.ends_with_usage:
            chunk["system_fingerprint"] = self.options.fingerprint
        return chunk

    def _around_text(self, output: RequestOutput) -> tuple[bytes, bytes] | None:
        """The bytes before and after the text, if nothing else differs between the chunks up to the last."""
        if self.options.has_token_ids or self.options.has_running_usage:
            return None
        sample = self._chunk(output, CompletionOutput(0, _PLACEHOLDER, (), None, None), 0, is_first=False)
        # The caller's own strings, which may be anything, all come before the text.
        before, _, after = to_json(sample).rpartition(to_json(_PLACEHOLDER))
        return before, after

    def _closing(self, first: RequestOutput, tokens: int) -> Json:
        usage = _usage(first, tokens)
        if details := self.prompt_details(first):
            usage["prompt_tokens_details"] = details.model_dump(exclude_none=True)
        chunk = self._head([]) | {"usage": usage}
        return (
            chunk
            if self.options.fingerprint is None
            else chunk | {"system_fingerprint": self.options.fingerprint}
        )

    def _head(self, choices: list[Json]) -> Json:
        return {
            "id": self.request_id,
            "object": self._OBJECT,
            "created": self.created,
            "model": self.model_name,
            "choices": choices,
        }


class CompletionChunks(PlainChunks):
    """The stream of /v1/completions."""

    _OBJECT = "text_completion"

    def _choice(self, choice: CompletionOutput, prompt: list[int] | None) -> Json:
        return {
            "index": 0,
            "text": choice.text,
            "logprobs": None,
            "finish_reason": choice.finish_reason,
            "stop_reason": choice.stop_reason,
            "prompt_token_ids": prompt if self.options.has_token_ids else None,
            "token_ids": choice.token_ids if self.options.has_token_ids else None,
        }


@dataclass
class ChatChunks(PlainChunks):
    """The stream of /v1/chat/completions."""

    role: str

    _OBJECT = "chat.completion.chunk"

    def _opening(self, output: RequestOutput) -> Json:
        delta = {"role": self.role, "content": ""}
        chunk = self._head([{"index": 0, "delta": delta, "logprobs": None, "finish_reason": None}])
        if self.options.has_running_usage:
            chunk["usage"] = self._running_usage(output, 0)
        prompt = output.prompt_token_ids if self.options.has_token_ids else None
        return chunk | {"prompt_token_ids": prompt, "prompt_text": None}

    def _running_usage(self, output: RequestOutput, tokens: int) -> Json:
        return _usage(output, tokens) | {"completion_tokens_details": None}

    def _choice(self, choice: CompletionOutput, prompt: list[int] | None) -> Json:
        own: Json = {
            "index": 0,
            "delta": {"content": choice.text},
            "logprobs": None,
            "finish_reason": choice.finish_reason,
        }
        if choice.finish_reason:
            own["stop_reason"] = choice.stop_reason
        own["token_ids"] = choice.token_ids if self.options.has_token_ids else None
        return own


def _usage(output: RequestOutput, tokens: int) -> Json:
    prompt = len(output.prompt_token_ids or ())
    return {"prompt_tokens": prompt, "total_tokens": prompt + tokens, "completion_tokens": tokens}
