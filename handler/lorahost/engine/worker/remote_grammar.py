"""The engine's end of a matcher process, as a structured output backend of vLLM."""

import select
import time
import weakref
from array import array

import numpy as np
import torch
from vllm.v1.structured_output.backend_types import (
    StructuredOutputBackend,
    StructuredOutputGrammar,
    StructuredOutputOptions,
)

from lorahost.engine.grammar_protocol import LONGEST_MESSAGE, TOKEN_TYPE, new_socket


class RemoteGrammar(StructuredOutputGrammar):
    """One sequence's matcher process, which ends with this object. Only `has_mask` ever waits for it."""

    def __init__(self, address: str) -> None:
        self.is_slow = self.has_failed = False
        self._mask: bytes | None = None
        self._socket, self._replies = new_socket(), select.poll()
        weakref.finalize(self, self._socket.close)
        self._socket.setblocking(False)
        self._socket.connect(bytes.fromhex(address))
        self._replies.register(self._socket, select.POLLIN)

    def has_mask(self, deadline: float = 0) -> bool:
        """Whether the next token's mask is here, by that `time.monotonic`. A slow matcher gets no time."""
        if self._mask is None and not self.has_failed:
            seconds = 0 if self.is_slow else max(deadline - time.monotonic(), 0)
            if self._replies.poll(1000 * seconds):
                self._receive()
        return self._mask is not None

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        if not tokens:
            return True
        # The matcher's own refusal would come too late for a sequence's last token.
        byte, bit = divmod(tokens[0], 8)
        if self._mask is None or byte >= len(self._mask) or not self._mask[byte] >> bit & 1:
            return False
        self._mask = None
        try:
            self._socket.send(array(TOKEN_TYPE, tokens))
        except ConnectionError:
            self.has_failed = True
        return True

    def fill_bitmask(self, bitmask: torch.Tensor, batch_index: int) -> None:
        row = bitmask.numpy()[batch_index].view(np.uint8)
        # Without a mask any token will do, as the scheduler drops it.
        mask = b"\xff" if self._mask is None else self._mask
        row[:] = np.frombuffer(mask.ljust(len(row), b"\0"), np.uint8, len(row))

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        """Keeps no draft tokens, as the step would have to wait for a mask after each."""
        return []

    def is_terminated(self) -> bool:
        """Past its grammar's end, the matcher itself allows every token."""
        return False

    def rollback(self, num_tokens: int) -> None:
        raise NotImplementedError("vLLM rolls back only draft tokens.")

    def reset(self) -> None:
        raise NotImplementedError("vLLM never resets a grammar.")

    def _receive(self) -> None:
        try:
            reply = self._socket.recv(LONGEST_MESSAGE)
        except ConnectionError:
            reply = b""
        if reply:
            self.is_slow |= bool(reply[0])
            self._mask = reply[1:]
        else:
            self.has_failed = True


class RemoteBackend(StructuredOutputBackend):
    """The backend for requests whose grammar the server has replaced with the address of its process."""

    def compile_grammar(
        self, request_type: StructuredOutputOptions, grammar_spec: str, stop_token_ids: set[int] | None = None
    ) -> RemoteGrammar:
        return RemoteGrammar(grammar_spec)

    def allocate_token_bitmask(self, max_num_seqs: int) -> torch.Tensor:
        return torch.full((max_num_seqs, -(-self.vocab_size // 32)), -1, dtype=torch.int32)

    def destroy(self) -> None:
        """It holds nothing."""
