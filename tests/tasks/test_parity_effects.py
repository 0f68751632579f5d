"""Each adapter's low-rank part moves its answers so far that a server which left it out would fail."""

import pytest
from peft.helpers import rescale_adapter_scale

from tests.tasks import classifiers, embedders, rerankers
from tests.tasks.parity import TOLERANCE, difference
from tests.tasks.texts import PAIRS, TEXTS


def assert_matters(model, answers):
    adapted = answers()
    with rescale_adapter_scale(model, 0.0):
        assert 100 * TOLERANCE < difference(answers(), adapted) < 100


@pytest.mark.parametrize("base", embedders.NAMES)
def test_embedders(base):
    for name in embedders.NAMES[base]:
        model = embedders.reference(base, name)
        assert_matters(model, lambda model=model: embedders.embed(model, TEXTS))


def test_rerankers():
    for model in map(rerankers.reference, rerankers.NAMES):
        assert_matters(model, lambda model=model: rerankers.logits(model, PAIRS))


@pytest.mark.parametrize("base", classifiers.NAMES)
def test_classifiers(base):
    for name in classifiers.NAMES[base]:
        one = classifiers.reference(base, name)
        assert_matters(one.model, lambda one=one: one.logits(TEXTS))
