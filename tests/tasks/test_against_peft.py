"""`lorahost check --against-peft` for the tasks that pool. Each test starts an engine."""

import re

import pytest

from tests.support.commands import lorahost
from tests.tasks import bases
from tests.tasks.classifiers import classifier
from tests.tasks.embedders import embedder
from tests.tasks.rerankers import reranker

_LINE = re.compile(r"^(.+): largest [a-z ]+ difference from PEFT (\S+)(?: \(its effect: (\S+)\))?$", re.M)
# Pooling goes wrong in the engine's front end alone.
_SHIFTED = """
from lorahost.checkpoint.pooling.pooler import Pooler
apply = Pooler.apply
Pooler.apply = lambda self, pooled, **_: apply(self, pooled.roll(1, -1))
"""


def compared(base, task, *arguments, features="", **options):
    variables = {"OPTION_TASK": task, "OPTION_DTYPE": "float32", "OPTION_ADAPTER_FEATURES": features}
    variables = {name: value for name, value in variables.items() if value}
    command = lorahost("check", base, *arguments, "--against-peft", variables=variables, **options)
    lines = _LINE.findall(command.output)
    return {subject: (float(difference), float(effect or 1)) for subject, difference, effect in lines}


def assert_exact(found, subjects):
    assert list(found) == list(map(str, subjects))
    assert all(difference < 1e-3 and effect > 0.02 for difference, effect in found.values()), found


@pytest.mark.parametrize(
    ("base", "task", "make", "names"),
    [
        ("minilm", "", lambda name: embedder("minilm", name), ("trained", "all-linear", "dense")),
        ("ms_marco", "", reranker, ("sigmoid", "all-linear")),
        ("llama", "text-classification", lambda name: classifier("llama", name), ("stars", "padded")),
    ],
)
def test_given_adapters(base, task, make, names):
    adapters = list(map(make, names))
    assert_exact(compared(getattr(bases, base)(), task, *adapters), adapters)


@pytest.mark.parametrize(
    ("base", "task", "has_pooler"),
    [
        ("masked_bert", "text-classification", False),
        ("ms_marco", "", True),
        ("qwen3", "", True),
        ("llama", "text-embedding", True),
    ],
)
def test_random_adapters(base, task, has_pooler):
    features = ("dora", "ia3", "bias", "norms", "tokens", "vocabulary")
    found = compared(getattr(bases, base)(), task, features=",".join(features))
    assert_exact(
        found, ["base"] * has_pooler + [f"random {kind}" for kind in ("lora", "embedding", *features)]
    )


def test_a_fault_in_pooling_shows():
    found = compared(bases.bert(), "text-embedding", before=_SHIFTED, status=1)
    assert found["base"][0] > 0.1 and found["random lora"][0] > 0.1
