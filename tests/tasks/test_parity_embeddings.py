"""Embeddings, judged by sentence-transformers with PEFT."""

from functools import cache

import pytest

from tests.tasks import bases
from tests.tasks.embedders import NAMES, concatenated, embed, embedder, reference
from tests.tasks.parity import TOLERANCE, PoolingServer, assert_answers, assert_parity, difference, question
from tests.tasks.texts import LONG_TEXT, PASSAGES, TEXTS

STEP_TOKENS = 64


def adapters_of(base):
    return {name: embedder(base, name) for name in NAMES[base]}


@cache
def questions_for(base):
    questions = []
    for name in (None, *NAMES[base]):
        model, long = reference(base, name), [LONG_TEXT, TEXTS[0]]
        unit = {"normalize_embeddings": True}
        questions += [
            question(name, embed(model, long, **unit), PoolingServer.embed, long, truncate=True),
            question(name, embed(model, TEXTS), PoolingServer.embeddings, TEXTS),
        ]
        if model.prompts.get("query"):
            expected = embed(model, TEXTS, prompt_name="query", **unit)
            questions.append(question(name, expected, PoolingServer.embed, TEXTS, prompt_name="query"))
    return questions


@pytest.mark.parametrize("form", ["plain", "tp1", "tp2"])
def test_minilm(form, stored_as):
    with PoolingServer(stored_as(bases.minilm(), form), adapters_of("minilm")) as server:
        assert_parity(server, questions_for("minilm"))


@pytest.mark.parametrize("form", ["plain", "tp1"])
def test_qwen3(form, stored_as):
    with PoolingServer(stored_as(bases.qwen3(), form), adapters_of("qwen3")) as server:
        assert_parity(server, questions_for("qwen3"))


def test_a_decoder_pools_over_several_steps_and_beside_its_prefix_cache():
    text = " ".join(PASSAGES[:6])
    # The same text again, and one that shares most of it.
    texts = [text, text, f"{text[:300]} and another end"]
    options = {"max_num_batched_tokens": STEP_TOKENS, "max_num_seqs": 8, "enable_prefix_caching": True}
    with PoolingServer(bases.qwen3(), adapters_of("qwen3"), **options) as server:
        for name in (None, *NAMES["qwen3"]):
            earlier = len(server.steps())
            for one in texts:
                expected = embed(reference("qwen3", name), [one])
                assert_answers(server, [question(name, expected, PoolingServer.embeddings, [one])])
            parts = [sequence for step in server.steps()[earlier:] for sequence in step]
            assert max(part.count for part in parts) == STEP_TOKENS < min(part.length for part in parts)
            if name in (None, "trained", "last"):
                # These need only the last token, so the cache spares the second and third their beginning.
                assert sum(part.start == 0 for part in parts) == 1
        assert server.metric("vllm:prefix_cache_hits_total") > 0
        assert_parity(server, questions_for("qwen3"))


def test_cat_is_pefts_weighted_adapter():
    recipes = [{"all-linear": 0.7, "narrow": -0.5}, {"all-linear": 1.0, "narrow": 1.0}, {"narrow": 0.4}]
    parts = {name: embedder("minilm", name) for name in ("all-linear", "narrow")}
    questions = [one for one in questions_for("minilm") if one.name in (None, *parts)]
    alone = [embed(reference("minilm", name), TEXTS) for name in (None, *parts)]
    with PoolingServer(bases.minilm(), parts, max_lora_rank=32) as server:
        for weights in recipes:
            expected = embed(concatenated("minilm", weights), TEXTS)
            assert min(difference(expected, other) for other in alone) > 50 * TOLERANCE
            merge = {"ids": list(weights), "weights": list(weights.values()), "merge_strategy": "cat"}
            questions.append(question(None, expected, PoolingServer.embeddings, TEXTS, merged_adapters=merge))
        assert_answers(server, questions)
