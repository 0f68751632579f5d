"""Classifiers with 1, 2 and 5 labels on bases that have no head, judged by PEFT."""

from functools import cache

import pytest

from tests.tasks import bases
from tests.tasks.classifiers import NAMES, PAD, RECIPES, activated, classifier, reference
from tests.tasks.parity import PoolingServer, assert_parity, question
from tests.tasks.texts import LONG_PAIRS, LONG_TEXT, PAIRS, TEXTS

TASK = "text-classification"
# A decoder classifies by its last token that is not padding, and each adapter has its own token for that.
INPUTS = [*TEXTS, f"Ends with {PAD}{PAD}", f"Has {PAD} within", "Ends with <|endoftext|>"]


@cache
def questions_for(base):
    questions, others = [], [*PAIRS[2:], LONG_TEXT, LONG_PAIRS[-1]]
    for name in NAMES[base]:
        model, labels = reference(base, name), RECIPES[name].labels
        logits = model.logits(INPUTS)
        questions += [
            question(name, model.logits(others), PoolingServer.predict, others, labels, raw_scores=True),
            question(name, activated(name, logits), PoolingServer.classify, INPUTS),
            question(name, logits, PoolingServer.classify, INPUTS, use_activation=False),
        ]
    return questions


@pytest.mark.parametrize(
    ("base", "form"),
    [
        *[("llama", form) for form in ("plain", "tp1", "tp2")],
        *[(base, form) for base in ("bert", "minilm") for form in ("plain", "tp1")],
        *[(base, "plain") for base in ("masked_bert", "xlm_roberta", "modernbert")],
    ],
)
def test_each_adapter_brings_its_own_head(base, form, stored_as):
    folder = stored_as(getattr(bases, base)(), form, f"--task={TASK}")
    adapters = {name: classifier(base, name) for name in NAMES[base]}
    with PoolingServer(folder, adapters, task=TASK) as server:
        assert_parity(server, questions_for(base))
        for name in adapters:
            best = reference(base, name).logits(TEXTS).argmax(-1)
            rows = server.answer("/classify", name, input=TEXTS)["data"]
            assert [row["label"] for row in rows] == [RECIPES[name].labels[number] for number in best]
        without_adapter = server.post("/classify", {"input": TEXTS})
        assert 400 <= without_adapter.status_code < 500 and "head" in without_adapter.text
