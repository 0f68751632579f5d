"""The engine as `service` and `api` see it. This imports no vLLM; `frontend` implements it."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from lorahost.adapters.prepared import PreparedAdapter
from lorahost.text import Json

FinishReason = Literal["length", "eos_token", "stop_sequence"]


class DamagedFile(Exception):
    """A prepared adapter is missing from the disk, or is not what its digest says."""


@dataclass(frozen=True)
class HostAdapterHandle:
    """An adapter that every worker has in host memory."""

    # vLLM's number for it.
    lora_id: int
    prepared: PreparedAdapter


@dataclass(frozen=True)
class AdapterCounts:
    """How many adapters the engine has in device slots and in host memory."""

    device: int
    host: int


class Token(NamedTuple):
    """One token of a prompt or of a completion."""

    id: int
    text: str
    logprob: float | None
    special: bool


class Step(NamedTuple):
    """One generated token, and what follows from it."""

    token: Token
    # What this step adds to the completion's text.
    text: str
    top_tokens: list[Token]
    finish: FinishReason | None


@dataclass(frozen=True)
class GenerationParams:
    """How to generate one completion for LMI or TGI."""

    # Arguments of vLLM's SamplingParams.
    sampling: Json = field(default_factory=dict)
    max_new_tokens: int | None = None
    # Arguments of vLLM's StructuredOutputsParams.
    structured_output: Json | None = None
    stop: Sequence[str] = ()
    keep_stop: bool = False
    keep_special: bool = False
    logprobs: bool = False
    top_logprobs: int = 0
    prompt_logprobs: bool = False


class Generation(Protocol):
    """One completion for LMI or TGI, token by token."""

    prompt: list[int]
    # The prompt's tokens with their log-probs, from the first step on, if the parameters ask for them.
    prefill: list[Token]

    def steps(self) -> AsyncGenerator[Step, None]:
        """Runs the completion. The last step, and no other, has a `finish`."""


class OpenAIRequest(Protocol):
    """A valid body for OpenAI's completions or chat completions."""

    @property
    def choices(self) -> int:
        """How many completions it asks for, over all its prompts."""

    async def respond(self) -> Json | AsyncGenerator[Json, None]:
        """Runs the request. Returns the reply, or the chunks of a streamed one."""


class EngineSession(Protocol):
    """The base model or one adapter, for the length of one call."""

    @property
    def tokenizer(self) -> object:
        """transformers' tokenizer, which a model.py's input formatter is given."""

    @property
    def prompt_tokens(self) -> int: ...

    @property
    def generated_tokens(self) -> int: ...

    async def encode(self, text: str, keep_last: int | None) -> list[int]:
        """The text's token ids, or only the last `keep_last` of them."""

    def generation(self, prompt: list[int], params: GenerationParams) -> Generation: ...

    def parse_openai(self, body: Json, *, chat: bool) -> OpenAIRequest:
        """Validates the body. This blocks for as long as the body is large, and any thread may call it."""

    async def close(self) -> None:
        """Aborts whatever of this call is still running, so that its adapter may be unloaded."""


class Engine(Protocol):
    """The running model. The caller decides which adapters are in host memory, and how many run at once."""

    @property
    def max_model_len(self) -> int: ...

    @property
    def max_input_tokens(self) -> int: ...

    @property
    def failure(self) -> str | None:
        """Why the engine has died, or None while it lives."""

    def session(self, name: str, adapter: HostAdapterHandle | None) -> EngineSession:
        """`name` is the model's name in replies. Sessions of different names share no prefix cache."""

    async def load(self, prepared: PreparedAdapter) -> HostAdapterHandle:
        """Reads an adapter into host memory. Raises DamagedFile, or the adapter's refusal."""

    async def unload(self, adapter: HostAdapterHandle) -> None: ...

    async def pin(
        self, slots: Sequence[HostAdapterHandle], vocabulary_slots: Sequence[HostAdapterHandle]
    ) -> None:
        """Names the adapters that are the last to be evicted from each kind of slot."""

    async def count(self) -> AdapterCounts: ...
