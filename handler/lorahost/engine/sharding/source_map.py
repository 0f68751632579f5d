"""Where each of transformers' parameters lies in a rank's tensors, to read it back from chunks."""

from collections.abc import Iterator
from itertools import accumulate

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import ColumnParallelLinear, QKVParallelLinear, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from lorahost.checkpoint.base_weights import without_wrappers
from lorahost.checkpoint.layout import Layout
from lorahost.checkpoint.manifest import Piece
from lorahost.engine.worker.lora.adapted_linear import source_sizes
from lorahost.engine.worker.module_map import VllmModuleMap


class SourceMap:
    """The pieces of one rank: which block of each source parameter its tensors hold.

    They are predicted from the layers' types, and kept only if a sample of the source confirms them.
    """

    def __init__(self, model: nn.Module, layout: Layout | None) -> None:
        self._predicted: dict[str, tuple[str, Tensor, list[Piece]]] = {}
        self._samples: dict[str, list[Tensor]] = {}
        module_map = VllmModuleMap(model)
        for source_name in layout.modules if layout else ():
            ref = module_map.find(source_name)
            for leaf in ("weight", "bias"):
                tensor = getattr(module_map.modules[ref.name], leaf, None) if ref else None
                if (
                    ref
                    and isinstance(tensor, Tensor)
                    and tensor.is_floating_point()
                    and tensor.ndim in (1, 2)
                ):
                    pieces = list(_predict(module_map.modules[ref.name], ref.member, tensor))
                    name = f"{source_name}.{leaf}"
                    self._predicted[without_wrappers(name)] = (name, tensor, pieces)

    def sample(self, name: str, source: Tensor) -> None:
        """Keeps one column of each piece: enough to show a model that reorders or rescales as it loads."""
        if (key := without_wrappers(name)) in self._predicted:
            _, tensor, pieces = self._predicted[key]
            columns = source.reshape(len(source), -1)
            self._samples[key] = [
                columns[p.row : p.row + p.stop - p.start, p.column : p.column + 1].to(tensor.dtype, copy=True)
                for p in pieces
            ]

    def confirmed_pieces(self, state: dict[str, Tensor]) -> dict[str, tuple[Piece, ...]]:
        stored_as = {tensor.data_ptr(): name for name, tensor in state.items()}
        found = {}
        for key, samples in self._samples.items():
            name, tensor, pieces = self._predicted[key]
            first = tensor.detach().reshape(len(tensor), -1)[:, :1]
            if all(torch.equal(first[p.start : p.stop], own) for p, own in zip(pieces, samples, strict=True)):
                found[name] = tuple(
                    p.model_copy(update={"tensor": stored_as[tensor.data_ptr()]}) for p in pieces
                )
        return found


def _predict(layer: nn.Module, member: int | None, tensor: Tensor) -> Iterator[Piece]:
    def piece(start: int, size: int, row: int = 0, column: int = 0) -> Piece:
        return Piece(tensor="", start=start, stop=start + size, row=row, column=column)

    if isinstance(layer, VocabParallelEmbedding):
        yield piece(0, layer.shard_indices.num_org_elements, layer.shard_indices.org_vocab_start_index)
    elif isinstance(layer, RowParallelLinear) and tensor.ndim == 2:
        yield piece(0, len(tensor), column=layer.tp_rank * tensor.shape[1])
    elif isinstance(layer, ColumnParallelLinear):
        sizes = layer.output_partition_sizes
        starts, offsets = [0, *accumulate(sizes)], [0, *accumulate(source_sizes(layer))]
        for index in range(len(sizes)) if member is None else [member]:
            copies = layer.num_kv_head_replicas if isinstance(layer, QKVParallelLinear) and index else 1
            offset = offsets[index] if member is None else 0
            yield piece(starts[index], sizes[index], offset + layer.tp_rank // copies * sizes[index])
    else:
        yield piece(0, len(tensor))
