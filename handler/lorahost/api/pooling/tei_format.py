"""The bodies of Text Embeddings Inference, with what InferenceClient and LoRAX's client add to them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PositiveInt

from lorahost.api.pooling.bodies import PoolingBody, Texts, TextsOrTokens, batch_of, inputs_of
from lorahost.api.pooling.encoding import encoded_ranks, encoded_rows, numbers
from lorahost.api.pooling.outputs import Activation, ActivationRule
from lorahost.api.pooling.runner import PoolingRunner, Results
from lorahost.engine.encoded_json import EncodedArray
from lorahost.engine.interface import PoolingInput, PoolingOptions
from lorahost.errors import InvalidRequest
from lorahost.text import Json

_OneOrTwo = Annotated[list[str], Field(min_length=1, max_length=2)]
# The `parameters` of the hub's API for text classification.
_HUB_PARAMETERS = {"top_k", "function_to_apply"}


class TeiBody(PoolingBody):
    """The fields of all TEI's routes."""

    truncate: bool = True
    truncation_direction: Literal["Right", "Left", "right", "left"] = "Right"
    prompt_name: str | None = None

    def options(self) -> PoolingOptions:
        return PoolingOptions(
            truncate=self.truncate,
            truncation_side="left" if self.truncation_direction.lower() == "left" else "right",
            prompt_name=self.prompt_name,
        )


class EmbedBody(TeiBody):
    """The body of TEI's /embed, and DJL's to embed."""

    inputs: TextsOrTokens
    normalize: bool | None = None
    dimensions: PositiveInt | None = None
    # InferenceClient can send it, and reads only floats.
    encoding_format: Literal["float"] = "float"


class Sentences(BaseModel, strict=True, extra="forbid"):
    """The `inputs` of /similarity."""

    source_sentence: str
    sentences: Texts


class SimilarityBody(TeiBody):
    """The body of TEI's /similarity."""

    inputs: Sentences


class PredictBody(TeiBody):
    """The body of TEI's /predict. Two strings in a flat list are a pair."""

    inputs: Annotated[
        str | Annotated[list[str | _OneOrTwo], Field(fail_fast=True)],
        batch_of('a string, a pair ["A", "B"], or a batch such as [["A"], ["A", "B"]]'),
    ]
    raw_scores: bool = False
    top_k: PositiveInt | None = None
    function_to_apply: Literal["sigmoid", "softmax", "none"] | None = None

    @property
    def activation(self) -> Activation | ActivationRule:
        if self.raw_scores or self.function_to_apply == "none":
            return "identity"
        return self.function_to_apply or "by_labels"


class TeiRerankBody(TeiBody):
    """The body of TEI's /rerank."""

    query: str
    texts: Texts
    raw_scores: bool = False
    return_text: bool = False


async def embed(runner: PoolingRunner, body: Json) -> EncodedArray:
    rows = (await _embedded(runner, runner.read(EmbedBody, body))).rows
    return await encoded_rows(rows, lambda index: numbers(rows[index]))


async def embed_as_lorax(runner: PoolingRunner, body: Json) -> Json:
    return {"embeddings": numbers((await _embedded(runner, runner.read(EmbedBody, body))).rows[0])}


def is_from_lorax(body: Json) -> bool:
    """Whether a body for /embed is LoRAX's: one text, and `parameters` that are null or name adapters."""
    parameters = body.get("parameters", {})
    names_adapters = isinstance(parameters, dict) and bool(
        parameters.keys() & {"adapter_id", "merged_adapters"}
    )
    return isinstance(body.get("inputs"), str) and (parameters is None or names_adapters)


async def similarity(runner: PoolingRunner, body: Json) -> list[float]:
    asked = runner.read(SimilarityBody, body)
    pairs = [(asked.inputs.source_sentence, sentence) for sentence in asked.inputs.sentences]
    return (await runner.score(pairs, asked.options(), "identity")).values


async def predict(runner: PoolingRunner, body: Json) -> object:
    asked = runner.read(PredictBody, body)
    inputs, is_batch = _inputs_to_predict(asked.inputs, as_hub=_is_for_hub(body))
    results = await runner.classify(inputs, asked.options(), asked.activation)

    def labels(index: int) -> list[Json]:
        best = results.ranked_labels(index)[: asked.top_k]
        return [{"score": score, "label": label} for label, score in best]

    return await encoded_rows(results.rows, labels) if is_batch else labels(0)


async def rerank(runner: PoolingRunner, body: Json) -> EncodedArray:
    asked = runner.read(TeiRerankBody, body)
    pairs = [(asked.query, text) for text in asked.texts]
    scores = await runner.score(pairs, asked.options(), "identity" if asked.raw_scores else "by_labels")

    def rank(index: int) -> Json:
        shown = {"text": asked.texts[index]} if asked.return_text else {}
        return {"index": index, **shown, "score": scores.values[index]}

    return await encoded_ranks(scores.ranked(), asked.texts, rank)


async def _embedded(runner: PoolingRunner, asked: EmbedBody) -> Results:
    return await runner.embed(
        inputs_of(asked.inputs),
        asked.options(),
        normalize=asked.normalize,
        normalizes_by_default=True,
        dimensions=asked.dimensions,
    )


def _is_for_hub(body: Json) -> bool:
    """Whether it is InferenceClient's, which always sends `parameters`, and reads the first of a batch."""
    parameters = body.get("parameters")
    return isinstance(parameters, dict) and (not parameters or bool(parameters.keys() & _HUB_PARAMETERS))


def _inputs_to_predict(given: str | list[Any], *, as_hub: bool) -> tuple[list[PoolingInput], bool]:
    """The inputs, and whether the reply is that of a batch."""
    items: list[Any] = [given] if isinstance(given, str) else given
    texts = sum(isinstance(item, str) for item in items)
    if not texts:
        return list(map(_text_or_pair, items)), True
    if texts < len(items) or (texts > 2 and not as_hub):
        raise InvalidRequest(
            'A flat list in `inputs` is one pair of texts. Send a batch as [["A"], ["B"], ["C"]].'
        )
    return (items, True) if as_hub else ([_text_or_pair(items)], False)


def _text_or_pair(texts: list[str]) -> PoolingInput:
    return texts[0] if len(texts) == 1 else (texts[0], texts[1])
