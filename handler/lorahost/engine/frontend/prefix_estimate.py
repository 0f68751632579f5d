"""Guesses how much of a prompt is in vLLM's prefix cache, which vLLM says only once it has read the prompt.

Admission sends the engine a step's worth of prompt tokens at a time. If it counted a long shared prefix in
full for every request, steps would stay nearly empty.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from itertools import takewhile

_SMALLEST_BLOCK = 64


class PrefixEstimate:
    """The hashes of the prompt blocks that were sent last, as many as the KV cache holds."""

    def __init__(self, block_size: int, cache_tokens: int) -> None:
        self._block = max(block_size, _SMALLEST_BLOCK)
        self._most = cache_tokens // self._block
        self._recent: OrderedDict[int, None] = OrderedDict()

    def hashes(self, prompt: Sequence[int], scope: Hashable) -> list[int]:
        """One for each whole block, which covers all before it. The last token is never cached."""
        chain = [hash(scope)]
        for start in range(0, len(prompt) - self._block, self._block):
            chain.append(hash((chain[-1], *prompt[start : start + self._block])))
        return chain[1:]

    def send(self, hashes: Sequence[int]) -> int:
        """Notes a prompt as sent, and returns how many of its tokens were sent lately."""
        known = len(list(takewhile(self._recent.__contains__, hashes)))
        # vLLM too evicts the end of a prompt before its start.
        for block in reversed(hashes):
            self._recent[block] = None
            self._recent.move_to_end(block)
        while len(self._recent) > self._most:
            self._recent.popitem(last=False)
        return known * self._block
