"""Each thing that a body can ask, the tasks that can answer it, and how a body's fields tell them apart."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from lorahost.api.pooling import djl_format, tei_format, vllm_format
from lorahost.api.pooling.bodies import given_fields
from lorahost.api.pooling.runner import PoolingRunner
from lorahost.api.task_check import wrong_task
from lorahost.errors import MalformedRequest
from lorahost.service.service import Service
from lorahost.tasks import Task
from lorahost.text import Json


class Operation(NamedTuple):
    """One kind of body, with its reply."""

    reply: Callable[[PoolingRunner, Json], Awaitable[object]]
    tasks: tuple[Task, ...]


_EMBEDS, _CLASSIFIES = (Task.EMBEDDING,), (Task.CLASSIFICATION,)

OPENAI_EMBEDDINGS = Operation(vllm_format.embeddings, _EMBEDS)
VLLM_CLASSIFY = Operation(vllm_format.classify, _CLASSIFIES)
VLLM_SCORE = Operation(vllm_format.score, _CLASSIFIES + _EMBEDS)
VLLM_RERANK = Operation(vllm_format.rerank, _CLASSIFIES + _EMBEDS)
TEI_EMBED = Operation(tei_format.embed, _EMBEDS)
LORAX_EMBED = Operation(tei_format.embed_as_lorax, _EMBEDS)
TEI_SIMILARITY = Operation(tei_format.similarity, _EMBEDS)
TEI_PREDICT = Operation(tei_format.predict, _CLASSIFIES)
# TEI's and DJL's callers expect a cross-encoder, so a cosine would be a wrong answer that looks right.
TEI_RERANK = Operation(tei_format.rerank, _CLASSIFIES)
DJL_CLASSIFY = Operation(djl_format.classify, _CLASSIFIES)
DJL_PAIR = Operation(djl_format.score_pair, _CLASSIFIES)
DJL_PAIRS = Operation(djl_format.score_pairs, _CLASSIFIES)
DJL_TEXTS = Operation(djl_format.score_texts, _CLASSIFIES)


def operation_of(service: Service, body: Json, *, prefers_tei: bool) -> Operation:
    """For a route that takes any body. One that is both DJL's and TEI's is DJL's, unless it `prefers_tei`."""
    fields, embeds = given_fields(body), service.engine.task is Task.EMBEDDING
    if fields.keys() & {"prompt", "messages", "max_new_tokens"}:
        raise wrong_task(service, Task.GENERATION)
    if "input" in fields:
        return OPENAI_EMBEDDINGS if embeds else VLLM_CLASSIFY
    if "inputs" in fields:
        return _for_inputs(fields, embeds=embeds, prefers_tei=prefers_tei)
    if "texts" in fields:
        return TEI_RERANK if prefers_tei or fields.keys() - {"query", "texts"} else DJL_TEXTS
    if "query" in fields:
        return VLLM_RERANK
    if any(first in fields for first, _ in vllm_format.SCORE_FIELDS):
        return VLLM_SCORE
    if any(second in fields for _, second in djl_format.PAIR_FIELDS):
        return DJL_PAIR
    raise MalformedRequest(
        "The body needs `inputs` or `input`; or `query` with `documents` or `texts`; or `text` with "
        "`text_pair`. docs/tasks.md has the bodies."
    )


def _for_inputs(fields: Json, *, embeds: bool, prefers_tei: bool) -> Operation:
    inputs = fields["inputs"]
    first = inputs[0] if isinstance(inputs, list) and inputs else None
    if isinstance(inputs, dict) and "source_sentence" in inputs:
        return TEI_SIMILARITY
    if isinstance(first, dict):
        return DJL_PAIRS
    if embeds:
        return TEI_EMBED
    return TEI_PREDICT if prefers_tei or len(fields) > 1 or isinstance(first, list) else DJL_CLASSIFY
