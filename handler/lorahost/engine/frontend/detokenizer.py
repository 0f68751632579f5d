"""From token ids to text, one token at a time, so that a stream's lines add up to the plain answer."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from transformers import TokenizersBackend
from vllm.tokenizers import TokenizerLike

_UNFINISHED = "\ufffd"
# More than any character's bytes: what is still unfinished by then never will be.
_MOST_PENDING = 32
# The length of each token's text on its own, for the tokens that have been seen.
_token_lengths: WeakKeyDictionary[TokenizerLike, dict[int, int]] = WeakKeyDictionary()


class Detokenizer:
    """An incremental decoder, which gives the text that each next token adds.

    A token's text depends on the one before it, and a character may span several tokens.
    """

    def __init__(self, tokenizer: TokenizerLike, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        # vLLM's threads work on copies of it, and its own detokenizer uses it in the event loop too.
        self._backend = tokenizer.backend_tokenizer if isinstance(tokenizer, TokenizersBackend) else None
        self._lengths = _token_lengths.setdefault(tokenizer, {})
        endings = (list(prompt[-count:]) for count in range(1, 9))
        self._context = next((ids for ids in endings if _UNFINISHED not in self.text_of(ids)), [])
        self._context_length = len(self.text_of(self._context))
        self._pending: list[int] = []

    def text_of(self, ids: Sequence[int]) -> str:
        if self._backend is not None:
            return str(self._backend.decode(ids, skip_special_tokens=False))
        # The embedding may have more rows than the tokenizer has tokens.
        tokens = filter(None, self._tokenizer.convert_ids_to_tokens(list(ids)))
        return str(self._tokenizer.convert_tokens_to_string(list(tokens)))

    def peek(self, token: int) -> str:
        """The text that this token would add, without adding it."""
        return self._after_context([token])

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self._after_context(self._pending)
        if not text or (text.endswith(_UNFINISHED) and len(self._pending) < _MOST_PENDING):
            return ""
        self._context, self._pending = self._pending, []
        self._context_length = self._length_of(self._context)
        return text

    def flush(self) -> str:
        text, self._pending = self._after_context(self._pending), []
        return text

    def _length_of(self, ids: list[int]) -> int:
        if len(ids) != 1:
            return len(self.text_of(ids))
        if (length := self._lengths.get(ids[0])) is None:
            length = self._lengths[ids[0]] = len(self.text_of(ids))
        return length

    def _after_context(self, ids: list[int]) -> str:
        return self.text_of(self._context + ids)[self._context_length :]


class StopSequences:
    """A filter that ends a text at the first stop sequence. It holds back what might be the start of one."""

    def __init__(self, sequences: Sequence[str], *, keep: bool) -> None:
        self._sequences, self._keep = sequences, keep
        self._tail = ""
        self.found = False

    def add(self, text: str, *, last: bool) -> str:
        if not self._sequences:
            return text
        window = self._tail + text
        matches = [(at + len(stop), at) for stop in self._sequences if (at := window.find(stop)) >= 0]
        self.found = bool(matches)
        shown_already = len(self._tail) if self._keep else 0
        if matches:
            end, start = min(matches)
            return window[shown_already : end if self._keep else start]
        earliest = max(0, len(window) - max(map(len, self._sequences), default=0))
        starts = (at for at in range(earliest, len(window)) if self._may_start(window[at:]))
        held = len(window) if last else next(starts, len(window))
        self._tail = window[held:]
        return text if self._keep else window[:held]

    def _may_start(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._sequences)
