"""Writes a stream's tokens to its caller from the task that reads the engine's outputs.

vLLM would build half a dozen objects for each token and wake the caller's task, which costs more than writing
the token does. It still counts every token, and handles a sequence's first and last output, and any that
comes while the caller is behind.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.output_processor import OutputProcessor, OutputProcessorOutput, RequestState
from vllm.v1.metrics.stats import IterationStats
from vllm.v1.serial_utils import MsgpackDecoder

from lorahost.engine import patch_table
from lorahost.engine.frontend.output_queue import OutputQueue


class DirectReader(NamedTuple):
    """A stream of one sequence that can take an output without waiting. No token that it reads may end it."""

    is_ready: Callable[[], bool]
    read: Callable[[RequestState, EngineCoreOutput], None]


class _Diversion(NamedTuple):
    reader: DirectReader
    queue: OutputQueue


class DirectOutputs:
    """Takes over vLLM's processing of outputs, for the requests that have a `DirectReader`."""

    def __init__(self, processor: OutputProcessor) -> None:
        self._processor, self._process = processor, processor.process_outputs
        # By our id of the request.
        self._diversions: dict[str, _Diversion] = {}
        patch_table.PROCESS_OUTPUTS.apply_to(processor, self._process_outputs)

    def divert(self, request_id: str, reader: DirectReader, queue: OutputQueue) -> None:
        """`queue` gets the outputs that the reader does not."""
        self._diversions[request_id] = _Diversion(reader, queue)

    def forget(self, request_id: str) -> None:
        self._diversions.pop(request_id, None)

    def _process_outputs(
        self, outputs: list[EngineCoreOutput], time: float, statistics: IterationStats | None, **named: Any
    ) -> OutputProcessorOutput:
        if self._diversions:
            outputs = [output for output in outputs if not self._read(output, time, statistics)]
        return self._process(outputs, time, statistics, **named)

    def _read(self, output: EngineCoreOutput, time: float, statistics: IterationStats | None) -> bool:
        """Returns whether the output has been dealt with."""
        if output.finish_reason is not None or output.num_nans_in_logits or not output.new_token_ids:
            return False
        state = self._processor.request_states.get(output.request_id)
        # With an interval vLLM holds tokens back, and must see them all.
        if not state or state.is_prefilling or state.stream_interval > 1:
            return False
        if not (diversion := self._diversions.get(state.external_req_id)):
            return False
        reader, queue = diversion
        if not (queue.is_awaited() and reader.is_ready()):
            return False
        self._processor._update_stats_from_output(state, output, time, statistics)
        try:
            reader.read(state, output)
        except Exception as error:  # noqa: BLE001
            # The caller's task raises and logs it. Here it would end every stream.
            queue.put(error)
        return True


def decode_arrays_directly(decoder: MsgpackDecoder) -> None:
    """Makes each small array of the engine's outputs in one call. A token with a log-prob has three."""

    def decode(kind: type, fields: Any) -> Any:
        # A large array has the number of another frame in place of its bytes.
        if kind is np.ndarray and not isinstance(fields[2], int):
            return np.ndarray(fields[1], fields[0], fields[2])
        return decoder.dec_hook(kind, fields)

    inner = decoder.decoder
    patch_table.OUTPUT_DECODER.apply_to(
        decoder, type(inner)(inner.type, ext_hook=inner.ext_hook, dec_hook=decode)
    )
