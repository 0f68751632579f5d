"""Formats the log-probs of an OpenAI reply in slices, after vLLM has built the rest of it."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from pydantic import BaseModel
from vllm.entrypoints.openai.completion.protocol import CompletionLogProbs

from lorahost.engine.encoded_json import EncodedArray
from lorahost.engine.frontend.packed_logprobs import Scores
from lorahost.engine.frontend.vllm_errors import validation_errors
from lorahost.engine.pacing import SLICE_LOGPROBS, Pacer
from lorahost.text import Json

Positions = Iterable[Scores | None]

# JSON has no minus infinity. vLLM writes the same.
_IMPOSSIBLE = -9999.0


class _Deferred(NamedTuple):
    """A call of vLLM's function that formats log-probs."""

    create: Callable[..., BaseModel]
    token_ids: Sequence[int]
    positions: Sequence[Scores | None]
    has_text_offsets: bool


class _PromptLogprobs(EncodedArray):
    """Positions whose keys an output formatter reads as token ids, although JSON has made strings of them."""

    def __iter__(self) -> Iterator[object]:
        for position in super().__iter__():
            yield {int(id_): one for id_, one in position.items()} if isinstance(position, dict) else position


class DeferredLogprobs:
    """The log-probs of one call that vLLM has left out of its reply or chunks, and that `fill` puts in."""

    def __init__(self) -> None:
        self._deferred: dict[int, _Deferred] = {}
        self._keys = itertools.count()
        # By choice, the length of the tokens' text so far.
        self._text_offsets: defaultdict[int, int] = defaultdict(int)
        self._pacer = Pacer()

    @property
    def has_deferred(self) -> bool:
        return bool(self._deferred)

    def defer(
        self,
        placeholder: type[BaseModel],
        create: Callable[..., BaseModel],
        *,
        token_ids: Sequence[int],
        top_logprobs: Sequence[Scores | None],
        **options: object,
    ) -> BaseModel:
        """Takes the place of `create`, and returns a `placeholder` that has only a key."""
        key = next(self._keys)
        has_text_offsets = placeholder is CompletionLogProbs
        self._deferred[key] = _Deferred(partial(create, **options), token_ids, top_logprobs, has_text_offsets)
        return placeholder.model_validate({"deferred": key})

    async def fill(self, choice: Json, prompt: Positions | None = None) -> None:
        """Replaces the choice's placeholder, if it has one. `prompt` is what vLLM was kept from echoing."""
        if not choice.get("logprobs"):
            return
        create, token_ids, own, has_text_offsets = self._deferred.pop(choice["logprobs"]["deferred"])
        positions = itertools.chain(prompt or (), own) if len(token_ids) > len(own) else own
        arrays: defaultdict[str, EncodedArray] = defaultdict(EncodedArray)
        done, index = 0, choice["index"]
        for scores, size in _slices(positions):
            offset = {"initial_text_offset": self._text_offsets[index]} if has_text_offsets else {}
            # vLLM refuses here if it has no tokenizer to name the tokens with.
            with validation_errors():
                part = create(token_ids=token_ids[done : done + len(scores)], top_logprobs=scores, **offset)
            if isinstance(part, CompletionLogProbs):
                self._text_offsets[index] += sum(map(len, part.tokens))
            for name, items in part.model_dump().items():
                arrays[name].extend(items)
            done += len(scores)
            await self._pacer.add(size)
        choice["logprobs"] = dict(arrays)

    async def prompt_logprobs(self, prompt: Positions) -> EncodedArray:
        """The value of vLLM's own field `prompt_logprobs`."""
        array = _PromptLogprobs()
        for scores, size in _slices(prompt):
            array.extend([position and _dump(position) for position in scores])
            await self._pacer.add(size)
        return array


def _slices(positions: Positions) -> Iterator[tuple[list[Scores | None], int]]:
    """The decoded positions in runs, each with its number of log-probs. The last run may be empty."""
    run: list[Scores | None] = []
    size = 0
    for position in positions:
        run.append(scores := position and dict(position))
        if (size := size + len(scores or ())) >= SLICE_LOGPROBS:
            yield run, size
            run, size = [], 0
    yield run, size


def _dump(scores: Scores) -> dict[int, Json]:
    return {id_: vars(one) | {"logprob": max(one.logprob, _IMPOSSIBLE)} for id_, one in scores.items()}
