"""Every sound adapter, once prepared, gives PEFT's log-probs."""

from functools import cache

import pytest
import torch

from tests.adapters.interpreter import apply_prepared
from tests.support.models import FAMILIES, load_model
from tests.support.zoo import SOUND, load_peft

PROMPT = (17, 250, 3, 99, 128, 42, 280, 7, 64, 200, 11, 31)
# Other kinds run on one untied and one tied family, taken in turn.
ON_EVERY_FAMILY = ("plain", "other_fusion", "embedding_and_head", "ia3", "everything")


@torch.no_grad()
def logprobs(model, ids):
    return model(input_ids=torch.tensor([ids])).logits[0].log_softmax(-1)


@cache
def base_logprobs(folder):
    return logprobs(load_model(folder), PROMPT)


def assert_exact(prepared, base_folder, reference, extra_ids=()):
    ids = [*PROMPT, *extra_ids, 1]
    expected = logprobs(load_peft(base_folder, reference), ids)
    found = logprobs(apply_prepared(base_folder, prepared), ids)
    assert found.shape == expected.shape
    assert (found - expected).abs().max() < 1e-4
    effect = (expected[: len(PROMPT), :300] - base_logprobs(base_folder)[:, :300]).abs().max()
    assert 0.1 < effect < 10


def build_cases(name, tiny, folder):
    """From each group of families, the first that the kind applies to."""
    turn = list(SOUND).index(name)
    groups = [["llama", "phi3", "mistral"], ["gemma2", "qwen2"]]
    groups = [group[turn % len(group) :] + group[: turn % len(group)] for group in groups]
    if name in ON_EVERY_FAMILY or name.startswith("experts"):
        groups = [[family] for family in FAMILIES]
    for group in groups:
        for family in group:
            if case := SOUND[name](tiny(family), folder / family):
                yield family, case
                break


@pytest.mark.parametrize("name", SOUND)
def test_prepared_adapter_gives_pefts_logprobs(name, tiny, prepare, tmp_path, subtests):
    cases = dict(build_cases(name, tiny, tmp_path))
    assert cases
    for family, case in cases.items():
        with subtests.test(family):
            preparation = prepare(case.src, family)
            summary = preparation.prepared.summary
            assert_exact(preparation.prepared, tiny(family), case.reference, case.extra_ids)
            assert (set(summary.features), summary.vocab_size) == (case.features, case.vocab_size)
            assert summary.rank <= 64 or name == "rank_128"
            assert not preparation.warnings
