"""OpenAI's embeddings, and vLLM's bodies to classify, score and rerank."""

import time
from base64 import b64encode
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, NonNegativeInt, PositiveInt, model_validator

from lorahost.api.pooling.bodies import PoolingBody, TextOrTexts, TextsOrTokens, inputs_of, listed
from lorahost.api.pooling.encoding import encoded_ranks, encoded_rows, numbers
from lorahost.api.pooling.outputs import Activation, ActivationRule
from lorahost.api.pooling.runner import PoolingRunner
from lorahost.engine.interface import PoolingOptions
from lorahost.text import Json

# The names that a body to score may have for its two sides.
SCORE_FIELDS = (("queries", "documents"), ("queries", "items"), ("data_1", "data_2"), ("text_1", "text_2"))
_BYTE_ORDERS = {"native": "=", "little": "<", "big": ">"}
_FLOAT_TYPES = {"float32": "f4", "float16": "f2"}


def _check_token_limit(limit: int) -> int:
    if limit < 1 and limit != -1:
        raise ValueError("must be a number of tokens, or -1 for the model's limit")
    return limit


def _check_no_own_limit(limit: int) -> int:
    if limit:
        raise ValueError("is not supported. truncate_prompt_tokens limits both texts")
    return limit


class VllmPoolingBody(PoolingBody):
    """The fields of all vLLM's pooling routes. `model` names the adapter."""

    truncate_prompt_tokens: Annotated[int, AfterValidator(_check_token_limit)] | None = None
    truncation_side: Literal["left", "right"] = "right"
    use_activation: bool | None = None
    # As on TEI's routes. vLLM has no such field.
    prompt_name: str | None = None
    # These change no result.
    request_id: str | None = None
    priority: Literal[0] = 0
    padding: Literal["do_not_pad"] = "do_not_pad"

    def options(self, *, add_special_tokens: bool = True) -> PoolingOptions:
        limit = self.truncate_prompt_tokens
        return PoolingOptions(
            truncate=limit is not None,
            truncation_side=self.truncation_side,
            max_tokens=None if limit == -1 else limit,
            prompt_name=self.prompt_name,
            add_special_tokens=add_special_tokens,
        )

    @property
    def activation(self) -> Activation | ActivationRule:
        return "identity" if self.use_activation is False else "stated"


class ClassifyBody(VllmPoolingBody):
    """The body of vLLM's /classify."""

    input: TextsOrTokens
    add_special_tokens: bool = True


class EmbeddingsBody(ClassifyBody):
    """The body of OpenAI's /v1/embeddings, with vLLM's further fields."""

    dimensions: PositiveInt | None = None
    encoding_format: Literal["float", "base64"] = "float"
    # Of base64.
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "native"
    # vLLM's earlier name for `use_activation`.
    normalize: bool | None = None

    @model_validator(mode="after")
    def _check_one_wish(self) -> Self:
        if {self.normalize, self.use_activation} == {True, False}:
            raise ValueError("`normalize` and `use_activation` mean the same here, and differ. Give one")
        return self


class _PairsBody(VllmPoolingBody):
    """The fields that /score and /rerank share."""

    max_tokens_per_query: Annotated[int, AfterValidator(_check_no_own_limit)] = 0
    max_tokens_per_doc: Annotated[int, AfterValidator(_check_no_own_limit)] = 0


class ScoreBody(_PairsBody):
    """The body of vLLM's /score. Its first side has one text, or as many as its second."""

    queries: TextOrTexts | None = None
    documents: TextOrTexts | None = None
    items: TextOrTexts | None = None
    data_1: TextOrTexts | None = None
    data_2: TextOrTexts | None = None
    text_1: TextOrTexts | None = None
    text_2: TextOrTexts | None = None

    @model_validator(mode="after")
    def _check_sides(self) -> Self:
        self.pairs()
        return self

    def pairs(self) -> list[tuple[str, str]]:
        given = self.model_fields_set & {name for names in SCORE_FIELDS for name in names}
        names = next((names for names in SCORE_FIELDS if given == set(names)), None)
        if names is None:
            raise ValueError("The body needs `queries` and `documents`, or else `text_1` and `text_2`")
        first, second = (listed(getattr(self, name)) for name in names)
        if len(first) not in (1, len(second)):
            raise ValueError(
                f"`{names[0]}` has {len(first)} texts for {len(second)} in `{names[1]}`. Give one, or one "
                "for each"
            )
        return list(zip(first * len(second) if len(first) == 1 else first, second, strict=True))


class RerankBody(_PairsBody):
    """The body of vLLM's /rerank, which is also Jina's and Cohere's."""

    query: str
    documents: TextOrTexts
    # 0 is all.
    top_n: NonNegativeInt = 0
    return_documents: bool = True


async def embeddings(runner: PoolingRunner, body: Json) -> Json:
    asked = runner.read(EmbeddingsBody, body)
    rows, _, tokens = await runner.embed(
        inputs_of(asked.input),
        asked.options(add_special_tokens=asked.add_special_tokens),
        normalize=asked.normalize if asked.use_activation is None else asked.use_activation,
        normalizes_by_default=False,
        dimensions=asked.dimensions,
    )
    packed_as = _BYTE_ORDERS[asked.endianness] + _FLOAT_TYPES[asked.embed_dtype]

    def item(index: int) -> Json:
        row, as_floats = rows[index], asked.encoding_format == "float"
        embedding = numbers(row) if as_floats else b64encode(row.astype(packed_as).tobytes()).decode()
        return {"index": index, "object": "embedding", "embedding": embedding}

    return _listing(runner, "embd", await encoded_rows(rows, item), tokens)


async def classify(runner: PoolingRunner, body: Json) -> Json:
    asked = runner.read(ClassifyBody, body)
    options = asked.options(add_special_tokens=asked.add_special_tokens)
    rows, poolers, tokens = await runner.classify(inputs_of(asked.input), options, asked.activation)

    def item(index: int) -> Json:
        row, labels = rows[index], poolers[index].labels
        return {"index": index, "label": labels[row.argmax()], "probs": numbers(row), "num_classes": len(row)}

    return _listing(runner, "classify", await encoded_rows(rows, item), tokens)


async def score(runner: PoolingRunner, body: Json) -> Json:
    asked = runner.read(ScoreBody, body)
    scores = await runner.score(asked.pairs(), asked.options(), asked.activation)
    data = [{"index": index, "object": "score", "score": one} for index, one in enumerate(scores.values)]
    return _listing(runner, "score", data, scores.tokens)


async def rerank(runner: PoolingRunner, body: Json) -> Json:
    asked = runner.read(RerankBody, body)
    documents = listed(asked.documents)
    scores = await runner.score([(asked.query, one) for one in documents], asked.options(), asked.activation)

    def result(index: int) -> Json:
        shown = (
            {"document": {"text": documents[index], "multi_modal": None}} if asked.return_documents else {}
        )
        return {"index": index, **shown, "relevance_score": scores.values[index]}

    return {
        "id": f"score-{runner.call.id}",
        "model": runner.selection.name,
        "usage": {"prompt_tokens": scores.tokens, "total_tokens": scores.tokens},
        "results": await encoded_ranks(scores.ranked()[: asked.top_n or None], documents, result),
    }


def _listing(runner: PoolingRunner, prefix: str, data: object, tokens: int) -> Json:
    return {
        "id": f"{prefix}-{runner.call.id}",
        "object": "list",
        "created": int(time.time()),
        "model": runner.selection.name,
        "data": data,
        "usage": {
            "prompt_tokens": tokens,
            "total_tokens": tokens,
            "completion_tokens": 0,
            "prompt_tokens_details": None,
            "completion_tokens_details": None,
        },
    }
