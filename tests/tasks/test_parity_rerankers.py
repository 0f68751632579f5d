"""Scores of pairs on ms-marco-MiniLM-L6-v2, judged by sentence-transformers' CrossEncoder."""

from functools import cache

import pytest

from tests.tasks.bases import ms_marco
from tests.tasks.parity import PoolingServer, assert_parity, question
from tests.tasks.rerankers import NAMES, logits, reference, reranker, scores
from tests.tasks.texts import DOCUMENTS, LONG_PAIRS, PAIRS, QUERY


@cache
def questions():
    asked = []
    for name in (None, *NAMES):
        model = reference(name)
        raw, activated, long = logits(model, PAIRS), scores(model, PAIRS), logits(model, LONG_PAIRS)
        asked += [
            question(name, long[:, None], PoolingServer.predict, LONG_PAIRS, ["LABEL_0"], raw_scores=True),
            question(name, activated, PoolingServer.pair_scores, PAIRS),
            question(name, activated, PoolingServer.rerank, QUERY, DOCUMENTS),
            question(name, raw, PoolingServer.tei_rerank, QUERY, DOCUMENTS, raw_scores=True),
            question(name, raw, PoolingServer.pair_scores, PAIRS, use_activation=False),
        ]
    return asked


@pytest.mark.parametrize("form", ["plain", "tp1"])
def test_ms_marco(form, stored_as):
    with PoolingServer(stored_as(ms_marco(), form), {name: reranker(name) for name in NAMES}) as server:
        assert_parity(server, questions())
