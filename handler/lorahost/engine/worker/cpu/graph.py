"""Replays a recorded forward pass in later steps, as a CUDA graph does on a GPU.

A step of a few tokens would otherwise spend more time in the model's Python than on its weights. As with
vLLM's torch.compile, the one pass that is recorded stands for any number of tokens.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import groupby

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lorahost.engine.worker.cpu.kernels import CallList, Launch
from lorahost.engine.worker.cpu.recorder import PythonCall, Recorder, memory_of

log = logging.getLogger(__name__)

# In a step of more tokens, the time in Python no longer counts.
MOST_TOKENS = 256
# How many sizes of step a graph keeps its views for.
_KEPT_SIZES = 32


class CannotReplay(Exception):
    """Why a model's steps cannot be replayed."""


class _Buffers:
    """Room for each activation at MOST_TOKENS rows. Those that are never needed at once share a buffer."""

    def __init__(
        self, activations: Mapping[int, Tensor], uses: Sequence[Sequence[Tensor]], tokens: int
    ) -> None:
        self._tokens = tokens
        self._buffers: dict[int, Tensor] = {}
        last_use = {memory_of(one): step for step, tensors in enumerate(uses) for one in tensors}
        free: list[Tensor] = []
        for step, tensors in enumerate(uses):
            sizes = {memory_of(one): self._row_bytes(one) * MOST_TOKENS for one in tensors}
            if not sizes.keys() <= activations.keys():
                raise CannotReplay("it keeps activations between steps")
            for memory in sizes.keys() - self._buffers.keys():
                place = next((n for n, one in enumerate(free) if len(one) == sizes[memory]), None)
                new = partial(torch.empty, sizes[memory], dtype=torch.uint8)
                self._buffers[memory] = new() if place is None else free.pop(place)
            free += [self._buffers[memory] for memory in sizes if last_use[memory] == step]

    def _row_bytes(self, tensor: Tensor) -> int:
        size = tensor.stride(0) * tensor.itemsize
        if len(tensor) != self._tokens or size * self._tokens != tensor.untyped_storage().nbytes():
            raise CannotReplay("it has activations with other rows than one for each token")
        return size

    def moved(self, tensor: Tensor, tokens: int = MOST_TOKENS) -> Tensor:
        """The view of its buffer that the recorded tensor was of its own memory."""
        buffer = self._buffers[memory_of(tensor)].view(tensor.dtype)
        return buffer.as_strided((tokens, *tensor.shape[1:]), tensor.stride(), tensor.storage_offset())


class Graph:
    """A recorded pass, for any number of tokens up to MOST_TOKENS."""

    def __init__(self, recorder: Recorder, inputs: Mapping[str, Tensor], output: object) -> None:
        if recorder.unknown:
            raise CannotReplay(f"it uses {recorder.unknown}")
        if not isinstance(output, Tensor):
            raise CannotReplay("it returns more than its hidden states")
        uses = [[one for one in step.tensors if one is not None] for step in recorder.steps]
        buffers = _Buffers(recorder.activations, [list(inputs.values()), *uses, [output]], len(output))
        if inputs["positions"].ndim != 1:
            raise CannotReplay("it has several positions for each token")
        self.inputs = {name: buffers.moved(one) for name, one in inputs.items()}
        self._output = buffers.moved(output)
        self._steps = list(_joined(recorder.steps, buffers))
        self._calls_for = lru_cache(_KEPT_SIZES)(self._bind)

    def replay(self, inputs: Mapping[str, Tensor], tokens: int) -> Tensor:
        for name, buffer in self.inputs.items():
            buffer[:tokens] = inputs[name]
        for call in self._calls_for(tokens):
            call()
        return self._output[:tokens].clone()

    def _bind(self, tokens: int) -> list[Callable[[], object]]:
        def first_rows(one: object) -> object:
            return one[:tokens] if isinstance(one, Tensor) else one

        return [
            partial(step.run, tokens)
            if isinstance(step, CallList)
            else partial(step.function, *map(first_rows, step.arguments))
            for step in self._steps
        ]


def _joined(steps: Sequence[Launch | PythonCall], buffers: _Buffers) -> Iterator[CallList | PythonCall]:
    """The steps on their buffers, with each run of launches as one."""
    move = partial(tree_map_only, Tensor, buffers.moved)
    for kind, run in groupby(steps, type):
        if kind is Launch:
            yield CallList(
                [one._replace(tensors=move(one.tensors)) for one in run if isinstance(one, Launch)]
            )
        else:
            yield from (
                one._replace(arguments=move(one.arguments)) for one in run if isinstance(one, PythonCall)
            )


class GraphRunner:
    """Runs a model's forward pass: in Python until a step has been recorded, and then from the graph."""

    def __init__(self, model: nn.Module, is_plain_step: Callable[[], bool]) -> None:
        """A plain step is one whose adapters make the layers compute nothing but low-rank terms."""
        self._model, self._is_plain_step = model, is_plain_step
        self._has_tried = False
        self.graph: Graph | None = None

    def __call__(self, **named: object) -> object:
        inputs = {name: one for name, one in named.items() if isinstance(one, Tensor)}
        tokens = inputs["positions"].shape[-1]
        has_only_tensors = all(one is None or name in inputs for name, one in named.items())
        if tokens <= MOST_TOKENS and has_only_tensors and self._is_plain_step():
            if self.graph and self.graph.inputs.keys() == inputs.keys():
                return self.graph.replay(inputs, tokens)
            # With one token, a tensor's layout does not show where the next token's row would be.
            if not self._has_tried and tokens > 1:
                self._has_tried = True
                return self._record(named, {name: one.clone() for name, one in inputs.items()})
        return self._model(**named)

    def _record(self, named: Mapping[str, object], inputs: Mapping[str, Tensor]) -> object:
        recorder = Recorder(inputs.values())
        with recorder.watching(self._model):
            output = self._model(**{**named, **inputs})
        try:
            self.graph = Graph(recorder, inputs, output)
            log.info("Steps of up to %d tokens are replayed from a graph.", MOST_TOKENS)
        except CannotReplay as reason:
            log_no_graph(str(reason))
        return output


def log_no_graph(reason: str) -> None:
    log.info("This model's steps run in Python, not from a graph, as %s.", reason)
