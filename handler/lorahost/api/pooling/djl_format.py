"""DJL's bodies to classify and to rerank. Its body to embed is TEI's."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from lorahost.api.pooling.bodies import PoolingBody, TextOrTexts, Texts, batch_of, listed
from lorahost.api.pooling.encoding import encoded_rows
from lorahost.api.pooling.runner import PoolingRunner
from lorahost.engine.interface import PoolingOptions
from lorahost.text import Json

PAIR_FIELDS = (("text", "text_pair"), ("key", "value"))


class TextsBody(PoolingBody):
    """Texts to classify."""

    inputs: TextOrTexts


class PairBody(PoolingBody, extra="forbid"):
    """One pair to score, under either of its two sets of names."""

    text: str | None = None
    text_pair: str | None = None
    key: str | None = None
    value: str | None = None

    @model_validator(mode="after")
    def _check_pair(self) -> Self:
        self.pair()
        return self

    def pair(self) -> tuple[str, str]:
        given = self.model_dump(exclude_none=True)
        for first, second in PAIR_FIELDS:
            if given.keys() == {first, second}:
                return given[first], given[second]
        raise ValueError("A pair needs `text` and `text_pair`, or else `key` and `value`")


class PairsBody(PoolingBody):
    """Pairs to score. A body that is a bare list arrives as `inputs`."""

    inputs: Annotated[
        Annotated[list[PairBody], Field(fail_fast=True)],
        batch_of('a list of {"text": "A", "text_pair": "B"}'),
    ]


class QueryBody(PoolingBody):
    """Texts to score against one query."""

    query: str
    texts: Texts


async def classify(runner: PoolingRunner, body: Json) -> object:
    given = runner.read(TextsBody, body).inputs
    results = await runner.classify(listed(given), PoolingOptions(), "by_labels")

    def classes(index: int) -> list[Json]:
        return [{"className": label, "probability": score} for label, score in results.ranked_labels(index)]

    return classes(0) if isinstance(given, str) else await encoded_rows(results.rows, classes)


async def score_pair(runner: PoolingRunner, body: Json) -> list[float]:
    return (await _scored(runner, [runner.read(PairBody, body).pair()]))[0]


async def score_pairs(runner: PoolingRunner, body: Json) -> list[list[float]]:
    return await _scored(runner, [one.pair() for one in runner.read(PairsBody, body).inputs])


async def score_texts(runner: PoolingRunner, body: Json) -> list[list[float]]:
    asked = runner.read(QueryBody, body)
    return await _scored(runner, [(asked.query, text) for text in asked.texts])


async def _scored(runner: PoolingRunner, pairs: list[tuple[str, str]]) -> list[list[float]]:
    return [[score] for score in (await runner.score(pairs, PoolingOptions(), "by_labels")).values]
