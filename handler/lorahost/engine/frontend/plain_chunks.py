"""Writes the chunks of the commonest OpenAI streams: one choice, with nothing but text, token ids and usage.

vLLM builds, validates and serialises several pydantic models for each token. These are the same bytes without
them, which tests/engine/test_plain_chunks.py holds to the installed vLLM.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import cached_property
from json.encoder import encode_basestring
from typing import ClassVar, NamedTuple

from pydantic import BaseModel
from pydantic_core import to_json
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.output_processor import RequestState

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

    def __post_init__(self) -> None:
        self._first: RequestOutput | None = None
        self._tokens = 0

    async def encode(self) -> AsyncGenerator[bytes, None]:
        async with aclosing(self.outputs) as outputs:
            async for item in outputs:
                output = item[1] if isinstance(item, tuple) else item
                (choice,) = output.outputs
                if is_first := self._first is None:
                    self._first = output
                    if opening := self._opening():
                        yield to_json(opening)
                self._tokens += len(choice.token_ids)
                if not is_first and choice.finish_reason is None and self._tokens:
                    yield self._middle(choice.text, choice.token_ids)
                # A step that has only read a part of the prompt has nothing to say.
                elif self._tokens or choice.text:
                    yield to_json(self._chunk(choice, is_first=is_first))
        if self.options.ends_with_usage and self._first:
            yield to_json(self._closing(self._first))

    def read(self, send: Callable[[bytes], None], state: RequestState, output: EngineCoreOutput) -> None:
        """Sends the chunk of an output that vLLM has not processed. The request may have no stop strings."""
        assert state.detokenizer
        state.detokenizer.update(output.new_token_ids, False)
        self._tokens += len(output.new_token_ids)
        send(self._middle(state.detokenizer.get_next_output_text(False, True), output.new_token_ids))

    @abstractmethod
    def _choice(self, choice: CompletionOutput, *, is_first: bool) -> Json:
        """The one item of a chunk's `choices`."""

    def _opening(self) -> Json | None:
        return None

    def _middle(self, text: str, token_ids: Sequence[int]) -> bytes:
        """A chunk that is neither the first nor the last."""
        if self._around_text:
            return encode_basestring(text).encode(errors="replace").join(self._around_text)
        return to_json(self._chunk(CompletionOutput(0, text, token_ids, None, None), is_first=False))

    @cached_property
    def _around_text(self) -> tuple[bytes, bytes] | None:
        """The bytes before and after a middle chunk's text, if nothing else differs between such chunks."""
        if self.options.has_token_ids or self.options.has_running_usage:
            return None
        sample = self._chunk(CompletionOutput(0, _PLACEHOLDER, (), None, None), is_first=False)
        # The caller's own strings, which may be anything, all come before the text.
        before, _, after = to_json(sample).rpartition(to_json(_PLACEHOLDER))
        return before, after

    def _chunk(self, choice: CompletionOutput, *, is_first: bool) -> Json:
        options = self.options
        chunk = self._head([self._choice(choice, is_first=is_first)])
        if options.has_running_usage:
            chunk["usage"] = self._running_usage()
        if choice.finish_reason and options.fingerprint is not None and not options.ends_with_usage:
            chunk["system_fingerprint"] = options.fingerprint
        return chunk

    def _closing(self, first: RequestOutput) -> Json:
        usage, fingerprint = self._usage(), self.options.fingerprint
        if details := self.prompt_details(first):
            usage["prompt_tokens_details"] = details.model_dump(exclude_none=True)
        chunk = self._head([]) | {"usage": usage}
        return chunk if fingerprint is None else chunk | {"system_fingerprint": fingerprint}

    def _prompt(self) -> list[int]:
        return (self._first and self._first.prompt_token_ids) or []

    def _usage(self) -> Json:
        prompt, tokens = len(self._prompt()), self._tokens
        return {"prompt_tokens": prompt, "total_tokens": prompt + tokens, "completion_tokens": tokens}

    def _running_usage(self) -> Json:
        return self._usage()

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

    def _choice(self, choice: CompletionOutput, *, is_first: bool) -> Json:
        return {
            "index": 0,
            "text": choice.text,
            "logprobs": None,
            "finish_reason": choice.finish_reason,
            "stop_reason": choice.stop_reason,
            "prompt_token_ids": self._prompt() if is_first and self.options.has_token_ids else None,
            "token_ids": choice.token_ids if self.options.has_token_ids else None,
        }


@dataclass
class ChatChunks(PlainChunks):
    """The stream of /v1/chat/completions."""

    role: str

    _OBJECT = "chat.completion.chunk"

    def _opening(self) -> Json:
        delta = {"role": self.role, "content": ""}
        chunk = self._head([{"index": 0, "delta": delta, "logprobs": None, "finish_reason": None}])
        if self.options.has_running_usage:
            chunk["usage"] = self._running_usage()
        prompt = self._prompt() if self.options.has_token_ids else None
        return chunk | {"prompt_token_ids": prompt, "prompt_text": None}

    def _running_usage(self) -> Json:
        return self._usage() | {"completion_tokens_details": None}

    def _choice(self, choice: CompletionOutput, *, is_first: bool) -> Json:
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
