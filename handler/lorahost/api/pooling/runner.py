"""Runs the inputs of one call on the adapters that it names, whatever the format of its body."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from lorahost.api.call import Call
from lorahost.api.leases import Selection, check_one_for_each, lease_listed, together
from lorahost.api.pooling.bodies import PoolingBody
from lorahost.api.pooling.encoding import numbers
from lorahost.api.pooling.outputs import (
    Activation,
    ActivationRule,
    Floats,
    activated,
    activation_of,
    normalized,
)
from lorahost.checkpoint.pooling.pooler import PoolerConfig
from lorahost.engine.interface import PoolingInput, PoolingOptions
from lorahost.errors import InvalidRequest, WrongTask, safe_repr
from lorahost.service.resolvers.resolver import AdapterRef
from lorahost.service.service import Lease, Service
from lorahost.tasks import Task
from lorahost.text import Json

Body = TypeVar("Body", bound=PoolingBody)
# Refuses a pooler that cannot answer, or returns what is done to its rows.
Plan = Callable[[PoolerConfig], Callable[[Floats], Floats]]
# More are normalised or activated in a thread, so that the event loop goes on.
_FEW_NUMBERS = 2**17


class Results(NamedTuple):
    """A row for each input, and the pooler that gave it. Rows of different adapters may differ in length."""

    rows: list[Floats]
    poolers: list[PoolerConfig]
    tokens: int

    def ranked_labels(self, index: int) -> list[tuple[str, float]]:
        """Each label of one input with its score, the best first."""
        scored = zip(self.poolers[index].labels, numbers(self.rows[index]), strict=True)
        return sorted(scored, key=lambda pair: -pair[1])


class Scores(NamedTuple):
    """One number for each pair of texts."""

    values: list[float]
    tokens: int

    def ranked(self) -> list[int]:
        """The pairs' indices, the best first."""
        return sorted(range(len(self.values)), key=lambda index: -self.values[index])


@dataclass(frozen=True)
class PoolingRunner:
    """One call's way to the model. It runs one batch of inputs."""

    service: Service
    call: Call
    selection: Selection

    def read(self, kind: type[Body], body: Json) -> Body:
        return kind.read(body, self.service.settings)

    async def embed(
        self,
        inputs: Sequence[PoolingInput],
        options: PoolingOptions,
        *,
        normalize: bool | None,
        normalizes_by_default: bool,
        dimensions: int | None = None,
    ) -> Results:
        """Without `normalize` or the option, a route that has no default follows the pooler's last layer."""
        asked = self.service.settings.normalize if normalize is None else normalize

        def plan(pooler: PoolerConfig) -> Callable[[Floats], Floats]:
            if dimensions and dimensions > pooler.size:
                raise InvalidRequest(
                    f"`dimensions` is {dimensions}, and this model's embeddings have {pooler.size}. Ask for "
                    "that many at most."
                )
            # Such a pooler has normalised them, which only a cut undoes.
            by_default = normalizes_by_default or (dimensions and pooler.ends_normalized)
            to_unit = by_default if asked is None else asked
            return lambda rows: normalized(rows[:, :dimensions]) if to_unit else rows[:, :dimensions]

        return await self._run(inputs, replace(options, unnormalized=asked is False), plan)

    async def classify(
        self, inputs: Sequence[PoolingInput], options: PoolingOptions, activation: Activation | ActivationRule
    ) -> Results:
        return await self._run(inputs, options, lambda pooler: _activating(pooler, activation))

    async def score(
        self,
        pairs: Sequence[tuple[str, str]],
        options: PoolingOptions,
        activation: Activation | ActivationRule,
    ) -> Scores:
        """By a classifier's only label, or by the cosine of the two embeddings."""
        if self.service.engine.task is Task.EMBEDDING:
            return await self._cosines(pairs, options)

        def plan(pooler: PoolerConfig) -> Callable[[Floats], Floats]:
            if pooler.size != 1:
                raise WrongTask(
                    f"Scoring and reranking need a head with one label, and this one has {pooler.size}. "
                    'For every label\'s score of a pair, send /predict {"inputs": [["FIRST", "SECOND"]]}.'
                )
            return _activating(pooler, activation)

        results = await self._run(pairs, options, plan)
        return Scores([numbers(row)[0] for row in results.rows], results.tokens)

    async def _cosines(self, pairs: Sequence[tuple[str, str]], options: PoolingOptions) -> Scores:
        import numpy

        if self.selection.each:
            raise InvalidRequest("A cosine compares the embeddings of one adapter. Name one, not a list.")
        # A query is embedded once, however many documents it has.
        texts = list(dict.fromkeys(text for side in zip(*pairs, strict=True) for text in side))
        results = await self._run(texts, options, lambda _pooler: normalized)
        rows = dict(zip(texts, results.rows, strict=True))
        cosines = numpy.array([(rows[first] * rows[second]).sum() for first, second in pairs])
        return Scores(numbers(cosines), results.tokens)

    async def _run(self, inputs: Sequence[PoolingInput], options: PoolingOptions, plan: Plan) -> Results:
        lease, each, name = self.selection
        if not each:
            return await _run_on(lease, name, inputs, options, plan)
        check_one_for_each(each, len(inputs))
        places: dict[AdapterRef | None, list[int]] = {}
        for index, ref in enumerate(each):
            places.setdefault(ref, []).append(index)

        async def run_own(ref: AdapterRef | None) -> tuple[Results, str]:
            async with lease_listed(self.service, self.call, ref) as own:
                label, its_inputs = ref.name if ref else name, [inputs[index] for index in places[ref]]
                try:
                    return await _run_on(own, label, its_inputs, options, plan), own.version or "base"
                except InvalidRequest as error:
                    # The engine numbers only the inputs that it was given.
                    raise type(error)(f"Among the inputs of {safe_repr(label)}: {error}") from None

        done = dict(zip(places, await together(map(run_own, places)), strict=True))
        self.call.answered_by([done[ref][1] for ref in each])
        rows = {ref: iter(results.rows) for ref, (results, _) in done.items()}
        return Results(
            [next(rows[ref]) for ref in each],
            [done[ref][0].poolers[0] for ref in each],
            sum(results.tokens for results, _ in done.values()),
        )


def _activating(pooler: PoolerConfig, asked: Activation | ActivationRule) -> Callable[[Floats], Floats]:
    return lambda logits: activated(logits, activation_of(pooler, asked))


async def _run_on(
    lease: Lease, name: str, inputs: Sequence[PoolingInput], options: PoolingOptions, plan: Plan
) -> Results:
    if (pooler := lease.session.pooler) is None:
        subject = (
            f"Neither {safe_repr(name)} nor the base model has a"
            if lease.version
            else "The base model has no"
        )
        raise WrongTask(
            f"{subject} head to classify with. Name an adapter that has one: PEFT saves it for "
            "task_type=SEQ_CLS."
        )
    finish = plan(pooler)
    lease.gate.expect(len(inputs))
    pooled = await lease.session.pool(inputs, options)
    values = pooled.values.numpy()
    rows = finish(values) if values.size <= _FEW_NUMBERS else await asyncio.to_thread(finish, values)
    return Results(list(rows), [pooler] * len(inputs), sum(pooled.tokens))
