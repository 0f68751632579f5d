"""The engine as `service` and `api` see it. This imports no vLLM; `frontend` implements it."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, Literal, NamedTuple, Protocol, TypeVar

from lorahost.adapters.prepared import PreparedAdapter
from lorahost.checkpoint.pooling.pooler import PoolerConfig
from lorahost.engine.encoded_json import EncodedArray
from lorahost.tasks import Task
from lorahost.text import Json

if TYPE_CHECKING:
    from torch import Tensor

Item = TypeVar("Item")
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
    # The `lora_id` of each that is in a slot.
    in_slots: frozenset[int] = frozenset()


class BatchLimits(NamedTuple):
    """What one step of the engine holds at most."""

    sequences: int
    tokens: int


@dataclass
class TokenUsage:
    """Tokens as OpenAI's `usage` counts them: a prompt once for all its choices, cached tokens among it."""

    prompt: int = 0
    cached: int = 0
    generated: int = 0

    def __add__(self, other: "TokenUsage") -> "TokenUsage":
        return TokenUsage(
            self.prompt + other.prompt, self.cached + other.cached, self.generated + other.generated
        )


class SequenceRequest(NamedTuple):
    """One choice for one prompt, which is ready for the engine."""

    prompt_tokens: int
    max_tokens: int
    is_first_choice: bool
    # Its order among its tenant's own sequences, the lowest first.
    priority: int
    # Guesses how many of the prompt's tokens the engine must compute. Call it once, as the sequence starts.
    expect_uncached: Callable[[], int]


# Is given the number of tokens in each output, and with the first the prompt's tokens that were cached.
ReportOutput = Callable[[int, int], None]


class SequenceGate(Protocol):
    """Admission, as the sequences of one call meet it."""

    def admit(self, request: SequenceRequest) -> AbstractAsyncContextManager[ReportOutput]:
        """Waits for the sequence's turn. It is in the engine during the block."""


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
    top_tokens: Sequence[Token]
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
    # True for each of `best_of` after the first. Their prompt is billed once.
    repeats_prompt: bool = False


class Sink(NamedTuple, Generic[Item]):
    """A stream's way to its caller that never waits, for the engine to use from its own task.

    Each item goes either here or out of the stream's generator, and they reach the caller in order.
    """

    is_ready: Callable[[], bool]
    send: Callable[[Item], None]


class Generation(Protocol):
    """One completion for LMI or TGI, token by token."""

    prompt: list[int]
    # The prompt's tokens with their log-probs, from the first step on, if the parameters ask for them.
    # They are decoded as they are read, which can be done once.
    prefill: Iterable[Token]

    def steps(self, sink: Sink[Step] | None = None) -> AsyncGenerator[Step, None]:
        """Runs the completion. The last step, and no other, has a `finish`."""


class OpenAIRequest(Protocol):
    """A valid body for OpenAI's completions or chat completions."""

    @property
    def choices(self) -> int:
        """How many completions it asks for, over all its prompts."""

    async def respond(self, sink: Sink[bytes] | None = None) -> Json | AsyncGenerator[Json | bytes, None]:
        """Runs the request. Returns the reply, or the chunks of a streamed one, which may be encoded."""


Api = Literal["responses", "messages", "count_tokens", "tokenize", "detokenize"]
# Is given a body's conversation as chat messages, before their images are read. May rewrite or refuse them.
CheckMessages = Callable[[list[Json]], Awaitable[None]]


class ApiRequest(Protocol):
    """A valid body for one of vLLM's other APIs. It asks for one completion at most."""

    async def respond(self, check: CheckMessages) -> Json | AsyncGenerator[Json, None]:
        """Runs the request. Returns the reply, or the events of a streamed one, each with its `type`."""


# A text, a pair of texts, or token ids with their special tokens.
PoolingInput = str | tuple[str, str] | list[int]


@dataclass(frozen=True)
class PoolingOptions:
    """How the inputs of one call to embed or classify become tokens, and then results."""

    # Without it, an input that is too long is refused.
    truncate: bool = True
    # The end of a text that is cut off. Of a pair, the longer text is cut first.
    truncation_side: Literal["left", "right"] = "right"
    # A limit below the pooler's own, special tokens included.
    max_tokens: int | None = None
    # One of the pooler's prompts, in place of its default.
    prompt_name: str | None = None
    add_special_tokens: bool = True
    # Whether to leave out a last layer that normalises.
    unnormalized: bool = False


class Pooled(NamedTuple):
    """The results of one call to embed or classify, in the order of its inputs."""

    # Embeddings or logits, as the pooler's last layer gives them: finite, float32, [inputs, size].
    values: "Tensor"
    # How many tokens the model was given of each input.
    tokens: list[int]


class EngineSession(Protocol):
    """The base model or one adapter, for the length of one call."""

    @property
    def tokenizer(self) -> object:
        """transformers' tokenizer, which a model.py's input formatter is given."""

    @property
    def usage(self) -> TokenUsage:
        """What the engine has been sent and has made so far, whether or not the caller has read it."""

    async def encode(self, text: str, keep_last: int | None) -> list[int]:
        """The text's token ids, or only the last `keep_last` of them."""

    def generation(self, prompt: list[int], params: GenerationParams) -> Generation: ...

    @property
    def pooler(self) -> PoolerConfig | None:
        """None where the engine generates, and where it classifies and this model has no head."""

    async def pool(self, inputs: Sequence[PoolingInput], options: PoolingOptions) -> Pooled:
        """Embeds or classifies with the `pooler`, each input as a sequence. Checks all before it runs any."""

    def parse_openai(self, body: Json, *, chat: bool) -> OpenAIRequest:
        """Validates the body. This blocks for as long as the body is large, and any thread may call it."""

    def parse(self, api: Api, body: Json) -> ApiRequest:
        """As `parse_openai`, for the other APIs."""

    def describe_tokenizer(self) -> Json:
        """The tokenizer's settings and chat template, as in tokenizer_config.json."""

    async def locate_tokens(
        self, text: str, keep_last: int | None, *, add_special_tokens: bool
    ) -> EncodedArray:
        """The reply of TGI's /tokenize: each token, with its place in the text."""

    async def close(self) -> None:
        """Aborts whatever of this call is still running, so that its adapter may be unloaded."""


class Engine(Protocol):
    """The running model. The caller decides which adapters are in host memory, and how many run at once."""

    @property
    def task(self) -> Task: ...

    @property
    def max_model_len(self) -> int: ...

    @property
    def max_input_tokens(self) -> int: ...

    @property
    def failure(self) -> str | None:
        """Why the engine has died, or None while it lives."""

    @property
    def batch_limits(self) -> BatchLimits: ...

    @property
    def queued_sequences(self) -> int:
        """How many sequences it had been sent and found no room for in its last step."""

    def session(
        self, name: str, adapter: HostAdapterHandle | None, tenant: str, gate: SequenceGate
    ) -> EngineSession:
        """`name` is the model's name in replies. No two names and no two tenants share a prefix cache."""

    async def load(self, prepared: PreparedAdapter) -> HostAdapterHandle:
        """Reads an adapter into host memory. Raises DamagedFile, or the adapter's refusal."""

    async def unload(self, adapter: HostAdapterHandle) -> None: ...

    async def pin(
        self, slots: Sequence[HostAdapterHandle], vocabulary_slots: Sequence[HostAdapterHandle]
    ) -> None:
        """Names the adapters that are the last to be evicted from each kind of slot."""

    async def count(self) -> AdapterCounts: ...
