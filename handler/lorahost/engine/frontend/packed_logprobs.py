"""Keeps the engine's log-probs in arrays, and decodes a position's tokens only when it is read.

vLLM decodes every token and makes an object of it in the one task that handles all callers' outputs. A long
prompt stops the event loop for seconds, and the objects take thirty times the memory.
"""

from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import cast
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike
from vllm.logprobs import Logprob, PromptLogprobs
from vllm.tokenizers import TokenizerLike
from vllm.tokenizers.detokenizer_utils import convert_ids_list_to_tokens
from vllm.v1.engine.logprobs import LogprobsProcessor
from vllm.v1.outputs import LogprobsLists, LogprobsTensors

from lorahost.engine import patch_table

# The log-probs at one position, by token id.
Scores = Mapping[int, Logprob]

# A character has four bytes at most, so as many earlier tokens decide how a part of one reads.
_CONTEXT_TOKENS = 4
_token_texts: WeakKeyDictionary[TokenizerLike, dict[int, str]] = WeakKeyDictionary()


def pack_logprobs() -> None:
    """Makes vLLM use `PackingProcessor` for every later request."""
    patch_table.LOGPROBS_PROCESSOR.apply(PackingProcessor)


def _width(top: int) -> int | None:
    """What is kept of a row. The engine pads a step's rows to the widest that any request has asked for."""
    return None if top == -1 else top + 1


class _Table:
    """The log-probs of one prompt or completion. A row has the chosen token, and then the likeliest ones."""

    def __init__(self, tokenizer: TokenizerLike | None) -> None:
        self.ids, self.logprobs, self.ranks = array("i"), array("f"), array("i")
        self._row_starts = array("q", [0])
        # Not the request's own, which refers to this table and would make a cycle.
        self._decoder = LogprobsProcessor(tokenizer, None, None, None, None, None)
        self._last_read: tuple[int, Scores] = (-1, {})

    def append(self, ids: ArrayLike, logprobs: ArrayLike, ranks: ArrayLike, top: int) -> None:
        kept = np.s_[:, : _width(top)]
        rows = np.asarray(ids, np.int32)[kept]
        ends = len(self.ids) + rows.shape[1] * np.arange(1, len(rows) + 1, dtype=np.int64)
        self._row_starts.frombytes(ends.tobytes())
        self.ids.frombytes(rows.tobytes())
        self.logprobs.frombytes(np.asarray(logprobs, np.float32)[kept].tobytes())
        self.ranks.frombytes(np.asarray(ranks, np.int32).tobytes())

    def append_row(self, step: LogprobsLists, top: int) -> None:
        """As `append` for a step of one token, where that would spend its time in calls of numpy."""
        width = _width(top)
        self.ids.fromlist(step.logprob_token_ids[0, :width].tolist())
        self.logprobs.fromlist(step.logprobs[0, :width].tolist())
        self.ranks.append(step.sampled_token_ranks.item())
        self._row_starts.append(len(self.ids))

    def chosen(self, row: int) -> float:
        return self.logprobs[self._row_starts[row]]

    def read(self, row: int) -> Scores:
        if self._last_read[0] != row:
            span = slice(self._row_starts[row], self._row_starts[row + 1])
            ids = self.ids[span].tolist()
            ranks = (self.ranks[row], *range(1, len(ids)))
            scores = map(Logprob, self.logprobs[span], ranks, self._texts(row, ids))
            self._last_read = row, dict(zip(ids, scores, strict=True))
        return self._last_read[1]

    def _texts(self, row: int, ids: list[int]) -> Sequence[str | None]:
        if (tokenizer := self._decoder.tokenizer) is None:
            return [None] * len(ids)
        known = _token_texts.setdefault(tokenizer, {})
        new = [id_ for id_ in ids if id_ not in known]
        known.update(zip(new, convert_ids_list_to_tokens(tokenizer, new), strict=True))
        context = [self.ids[start] for start in self._row_starts[max(0, row - _CONTEXT_TOKENS) : row]]
        return self._decoder._verify_tokens([known[id_] for id_ in ids], ids, context)


class _Position(Scores):
    """One row of a table, which reads as the dict that vLLM would have made."""

    __slots__ = ("_row", "_table")

    def __init__(self, table: _Table, row: int) -> None:
        self._table, self._row = table, row

    def __getitem__(self, token: int) -> Logprob:
        return self._table.read(self._row)[token]

    def __iter__(self) -> Iterator[int]:
        return iter(self._table.read(self._row))

    def __len__(self) -> int:
        return len(self._table.read(self._row))

    def chosen(self) -> float:
        return self._table.chosen(self._row)


class _Prompt(_Table):
    """A prompt's positions. The first token has no log-probs."""

    def __len__(self) -> int:
        return 1 + len(self.ranks)

    def __iter__(self) -> Iterator[Scores | None]:
        yield None
        yield from (_Position(self, row) for row in range(len(self.ranks)))


def chosen_logprob(scores: Scores, token: int) -> float:
    """The log-prob of the token that was chosen at this position, without decoding the position."""
    return scores.chosen() if isinstance(scores, _Position) else scores[token].logprob


def has_nan(prompt_logprobs: PromptLogprobs | None) -> bool:
    return isinstance(prompt_logprobs, _Prompt) and bool(np.isnan(prompt_logprobs.logprobs).any())


class PackingProcessor(LogprobsProcessor):
    """The collector of one sequence's log-probs."""

    _samples: _Table | None = None
    _may_keep: Callable[[int], bool] | None = None

    def limit(self, may_keep: Callable[[int], bool]) -> None:
        """From now on `may_keep` is given the number of each step's log-probs, and may refuse them."""
        self._may_keep = may_keep

    @patch_table.SAMPLE_LOGPROBS.overrides
    def _update_sample_logprobs(self, logprobs_lists: LogprobsLists) -> None:
        assert self.logprobs is not None and self.num_logprobs is not None
        ids, logprobs, ranks, _ = logprobs_lists
        count = ids.size if self.num_logprobs == -1 else len(ids) * (self.num_logprobs + 1)
        if self._may_keep and not self._may_keep(count):
            return
        table = self._samples = self._samples or _Table(self.tokenizer)
        if len(ids) == 1:
            table.append_row(logprobs_lists, self.num_logprobs)
        else:
            table.append(ids, logprobs, ranks, self.num_logprobs)
        for row in range(len(self.logprobs), len(table.ranks)):
            self.logprobs.append(cast("dict[int, Logprob]", _Position(table, row)))
            self.cumulative_logprob = (self.cumulative_logprob or 0.0) + table.chosen(row)

    @patch_table.PROMPT_LOGPROBS.overrides
    def _update_prompt_logprobs(self, prompt_logprobs_tensors: LogprobsTensors) -> None:
        assert self.num_prompt_logprobs is not None
        held: object = self.prompt_logprobs
        prompt = held if isinstance(held, _Prompt) else _Prompt(self.tokenizer)
        ids, logprobs, ranks, *_ = prompt_logprobs_tensors
        prompt.append(ids.numpy(), logprobs.float().numpy(), ranks.numpy(), self.num_prompt_logprobs)
        self.prompt_logprobs = cast(PromptLogprobs, prompt)
