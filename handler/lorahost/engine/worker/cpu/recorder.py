"""Notes the steps of one forward pass, for a graph to replay.

A pass can be replayed only if it computes with nothing but our kernels, vLLM's attention and its embedding.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from vllm.model_executor.layers.attention import attention
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from lorahost.engine.worker.cpu import kernels
from lorahost.engine.worker.cpu.kernels import Launch
from lorahost.engine.worker.trace.markers import Arguments, Named

_ALLOCATIONS = {"aten::empty", "aten::new_empty", "aten::empty_like"}
# These look up the running step's metadata themselves.
_ATTENTION: dict[str, Callable[..., object]] = {
    "vllm::unified_kv_cache_update": attention.unified_kv_cache_update,
    "vllm::unified_attention_with_output": attention.unified_attention_with_output,
}


class PythonCall(NamedTuple):
    """A function that leaves its result in one of its arguments."""

    function: Callable[..., object]
    arguments: Sequence[object]

    @property
    def tensors(self) -> list[Tensor]:
        return [one for one in self.arguments if isinstance(one, Tensor)]


def memory_of(tensor: Tensor) -> int:
    """The address that a tensor shares with all its views."""
    return tensor.untyped_storage().data_ptr()


class Recorder(TorchDispatchMode):
    """Sees the launches and torch's operators in a forward pass, but not what Python decides between them."""

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[Launch | PythonCall] = []
        # The tensors that the pass was given or made, by their memory. Kept, so that none is used twice.
        self.activations = {memory_of(one): one for one in inputs}
        # The first thing in the pass that cannot be replayed.
        self.unknown: str | None = None
        self._is_embedding = False

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as hooks:
            for module in model.modules():
                if isinstance(module, VocabParallelEmbedding):
                    hooks.enter_context(module.register_forward_pre_hook(self._begin_embedding))
                    hooks.enter_context(module.register_forward_hook(self._end_embedding))
            hooks.callback(kernels.recorder.reset, kernels.recorder.set(self))
            with self:
                yield

    def add_launch(self, launch: Launch) -> None:
        if not self._is_embedding:
            self.steps.append(launch)

    def add_unknown(self, name: str) -> None:
        self.unknown = self.unknown or name

    def __torch_dispatch__(
        self, op: Any, _: object, args: Arguments = (), kwargs: Named | None = None
    ) -> Any:
        result, name = op(*args, **kwargs or {}), op._schema.name
        if self._is_embedding or self.unknown:
            return result
        if name in _ALLOCATIONS:
            self.activations[memory_of(result)] = result
        elif name in _ATTENTION and not kwargs:
            # An empty tensor only orders the two calls for torch.compile.
            arguments = tree_map_only(Tensor, lambda one: one if one.numel() else None, args)
            self.steps.append(PythonCall(_ATTENTION[name], arguments))
        elif op._schema.is_mutable or not _is_view(result, args):
            self.add_unknown(name)
        return result

    def _begin_embedding(self, *_: object) -> None:
        self._is_embedding = True

    def _end_embedding(self, module: nn.Module, arguments: Arguments, rows: Tensor) -> None:
        self._is_embedding = False
        self.activations[memory_of(rows)] = rows
        self.steps.append(PythonCall(partial(_embed, module), (rows, *arguments)))


def _embed(module: nn.Module, rows: Tensor, *ids: Tensor) -> None:
    rows.copy_(module(*ids))


def _is_view(result: object, arguments: Arguments) -> bool:
    source, outputs = arguments[0] if arguments else None, tree_leaves(result)
    return (
        isinstance(source, Tensor)
        and bool(outputs)
        and all(isinstance(one, Tensor) and memory_of(one) == memory_of(source) for one in outputs)
    )
