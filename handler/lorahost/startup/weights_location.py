"""Tells this machine's workers where the weights are."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from lorahost.checkpoint.model_files import ModelFiles
from lorahost.checkpoint.prefetch import create_shared_memory
from lorahost.checkpoint.stream_plan import BLOCK_BYTES, BLOCKS_FOR_A_RANK
from lorahost.engine.worker_env import WeightsLocation, WorkerEnv
from lorahost.startup.prefetch_process import shared_memory_budget

_FEWEST_BLOCKS = 2


@contextmanager
def publish_weights(
    model: ModelFiles, staged: Path, env: WorkerEnv, prefetched: str | None, ranks_of_engine: int
) -> Iterator[None]:
    """The workers must load within the block. `ranks_of_engine` counts one engine's on this machine."""
    ranks = ranks_of_engine * env.engines
    with ExitStack() as held:
        if model.chunks:
            weights = WeightsLocation(location=model.chunks.location, prefetched=prefetched)
        elif model.streamed_from:
            descriptor, ring = create_shared_memory()
            held.callback(os.close, descriptor)
            affordable = max(_FEWEST_BLOCKS, shared_memory_budget() // BLOCK_BYTES)
            weights = WeightsLocation(
                location=model.streamed_from.location,
                files=model.files_to_stream(staged),
                ring_blocks=min(BLOCKS_FOR_A_RANK * ranks, affordable),
                ring=ring,
                ranks=ranks,
            )
        else:
            weights = WeightsLocation(location=os.fspath(staged))
        env.weights_file.write_text(weights.model_dump_json())
        yield
