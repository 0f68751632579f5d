"""Makes a replica's stand-in engine embed or classify. An adapter's text names its pooler."""

import asyncio
import zlib

import torch

from lorahost.checkpoint.pooling.pooler import PoolerConfig, PoolerLayer
from lorahost.engine.interface import Pooled, TokenUsage
from lorahost.errors import InvalidRequest
from lorahost.tasks import Task
from tests.service.conftest import sequence_request


def _classifier(*labels, **more):
    return PoolerConfig(task=Task.CLASSIFICATION, modes=("cls",), size=len(labels), labels=labels, **more)


POOLERS = {
    "plain": PoolerConfig(task=Task.EMBEDDING, modes=("mean",), size=6, max_tokens=20),
    "unit": PoolerConfig(
        task=Task.EMBEDDING, modes=("mean",), size=4, layers=[PoolerLayer(kind="normalize")]
    ),
    "wide": PoolerConfig(task=Task.EMBEDDING, modes=("lasttoken",), size=4096),
    "mood": _classifier("sad", "calm", "glad"),
    "tags": _classifier("new", "urgent", problem_type="multi_label_classification"),
    "price": _classifier("price", problem_type="regression"),
    "ranker": _classifier("LABEL_0"),
    "raw-ranker": _classifier("LABEL_0", activation="identity"),
    "headless": None,
    # As `MergingReplica` names its merges.
    "1 mood": _classifier("sad", "calm", "glad"),
    "1 unit": PoolerConfig(task=Task.EMBEDDING, modes=("mean",), size=4),
}


def output_of(model, given):
    """What the last layer of this pooler gives for one input."""
    seed = torch.Generator().manual_seed(zlib.crc32(repr((model, given)).encode()))
    values = 3 * torch.randn(POOLERS[model].size, generator=seed)
    return torch.nn.functional.normalize(values, dim=0) if POOLERS[model].layers else values


class Session:
    """A character is a token. `calls` gets the model, the inputs and the options of each batch."""

    tokenizer = None

    def __init__(self, model, gate, calls):
        self.pooler, self.usage = POOLERS[model], TokenUsage()
        self._model, self._gate, self._calls = model, gate, calls

    async def pool(self, inputs, options):
        self._calls.append((self._model, list(inputs), options))
        if "refused" in inputs:
            raise InvalidRequest(f"Input {inputs.index('refused')} is refused.")
        tokens = [sum(map(len, one)) if isinstance(one, tuple) else len(one) for one in inputs]
        await asyncio.gather(*map(self._run, tokens))
        return Pooled(torch.stack([output_of(self._model, one) for one in inputs]), tokens)

    async def _run(self, tokens):
        async with self._gate.admit(sequence_request(tokens, 1)):
            self.usage += TokenUsage(prompt=tokens)

    async def close(self):
        pass


async def pooling(replica, base):
    """Gives the replica this base, and each pooler of its task but a merge's as an adapter of that name."""
    engine, task = replica.engine, POOLERS[base].task if POOLERS[base] else Task.CLASSIFICATION
    engine.task, engine.max_model_len, engine.max_input_tokens, replica.calls = task, 64, 64, []

    def session(_name, adapter, _tenant, gate):
        return Session(engine.loaded[adapter.lora_id] if adapter else base, gate, replica.calls)

    engine.session = session
    for name, pooler in POOLERS.items():
        if (pooler.task if pooler else Task.CLASSIFICATION) is task and " " not in name:
            await replica.register(name, preload=False)
    return replica
