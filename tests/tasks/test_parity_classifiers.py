"""Classifiers with 1, 2 and 5 labels in one batch, judged by PEFT."""

import shutil
from functools import cache

import pytest

from tests.support.models import edit_json
from tests.tasks import bases
from tests.tasks.classifiers import NAMES, PAD, RECIPES, WITH_HEAD, classifier, reference
from tests.tasks.parity import PoolingServer, assert_answers, assert_parity, question
from tests.tasks.texts import LONG_PAIRS, LONG_TEXT, PAIRS, TEXTS

TASK = "text-classification"
# A decoder classifies by its last token that is not padding, and each adapter has its own token for that.
INPUTS = [*TEXTS, f"Ends with {PAD}{PAD}", f"Has {PAD} within", "Ends with <|endoftext|>"]
# A separator within a text does not begin BERT's second segment.
OTHER_INPUTS = [*PAIRS[2:], ("One [SEP] text", "and </s> another"), LONG_TEXT, LONG_PAIRS[-1]]


def adapters_of(base):
    return {name: classifier(base, name) for name in NAMES[base]}


@cache
def questions_for(base, name):
    model = reference(base, name)
    logits, others = model.logits(INPUTS), model.logits(OTHER_INPUTS)
    return [
        question(name, others, PoolingServer.predict, OTHER_INPUTS, model.labels, raw_scores=True),
        question(name, model.activated(logits), PoolingServer.classify, INPUTS),
        question(name, logits, PoolingServer.classify, INPUTS, use_activation=False),
    ]


@pytest.mark.parametrize(
    ("base", "form"),
    [
        *[("llama", form) for form in ("plain", "tp1", "tp2")],
        *[(base, form) for base in ("bert", "minilm") for form in ("plain", "tp1")],
        *[(base, "plain") for base in ("masked_bert", "xlm_roberta", "modernbert")],
    ],
)
def test_on_a_base_with_no_head(base, form, stored_as):
    folder = stored_as(getattr(bases, base)(), form, f"--task={TASK}")
    with PoolingServer(folder, adapters_of(base), task=TASK) as server:
        assert_parity(server, [one for name in NAMES[base] for one in questions_for(base, name)])
        for name in NAMES[base]:
            best = reference(base, name).logits(TEXTS).argmax(-1)
            rows = server.answer("/classify", name, input=TEXTS)["data"]
            assert [row["label"] for row in rows] == [RECIPES[name].labels[number] for number in best]
        without_adapter = server.post("/classify", {"input": TEXTS})
        assert 400 <= without_adapter.status_code < 500 and "head" in without_adapter.text


@pytest.mark.parametrize("base", WITH_HEAD)
def test_beside_a_base_with_three_labels(base, stored_as):
    with PoolingServer(stored_as(getattr(bases, base)(), "tp1"), adapters_of(base)) as server:
        assert_parity(server, [one for name in (None, *NAMES[base]) for one in questions_for(base, name)])


def test_camembert_is_served_as_roberta_is_and_padding_within_an_input_is_refused(tmp_path):
    """transformers' positions skip the padding token, and vLLM's count it."""
    base = shutil.copytree(bases.xlm_roberta_with_head(), tmp_path / "base")
    edit_json(
        base / "config.json", model_type="camembert", architectures=["CamembertForSequenceClassification"]
    )
    logits = reference("xlm_roberta_with_head", None).logits(TEXTS)
    with PoolingServer(base) as server:
        assert_answers(server, [question(None, logits, PoolingServer.classify, TEXTS, use_activation=False)])
        reply = server.post("/classify", {"input": ["Fine", "Has <pad> within"]})
        assert reply.status_code == 400 and "Input 1 holds the padding token '<pad>'" in reply.text
