"""The arithmetic of merges, and what is refused, without an engine."""

import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

from lorahost.adapters.merge_job import MergeJob, merge_key
from lorahost.adapters.prepared import write_prepared
from lorahost.adapters.recipe import Recipe
from lorahost.checkpoint.pooling.pooler import POOLER_FILE
from lorahost.errors import AdapterRefused, InvalidRequest
from lorahost.preparer.process import PrepareJob, run_job
from lorahost.tasks import Task
from tests.adapters.conftest import base_of
from tests.adapters.interpreter import apply_prepared
from tests.support import zoo_pooling
from tests.support.merge_reference import lorax_merge, peft_cat
from tests.support.models import largest_difference, load_model, token_logprobs
from tests.support.server import PROMPT
from tests.support.zoo import SOUND, make_lora
from tests.support.zoo_peft import edit_tensors


class Workshop:
    """Prepares and merges as the preparer's children do."""

    def __init__(self, tiny, root):
        self.tiny, self.root = tiny, root

    def folder(self):
        return Path(tempfile.mkdtemp(dir=self.root))

    def run(self, src, family="llama", max_size=2**28):
        base = base_of(self.tiny(family)) if isinstance(family, str) else family
        return run_job(PrepareJob(src, "It", self.folder()), base, max_size)

    def prepare(self, folder, family="llama"):
        return self.run(str(folder), family)

    @cache  # noqa: B019
    def kind(self, kind, family="llama"):
        return self.prepare(SOUND[kind](self.tiny(family), self.folder()).src, family)

    def merge(self, parts, weights, strategy="cat", family="llama", max_rank=64, max_size=2**28, **fields):
        ids = [f"part{number}" for number in range(len(parts))]
        recipe = Recipe.read({"ids": ids, "weights": weights, "merge_strategy": strategy} | fields)
        files, scalings = zip(*((part.prepared, part.scaling) for part in parts), strict=True)
        return self.run(MergeJob(recipe, files, scalings, max_rank), family, max_size).prepared


@pytest.fixture(scope="module")
def shop(tiny, tmp_path_factory):
    return Workshop(tiny, tmp_path_factory.mktemp("merges"))


@pytest.fixture(scope="module")
def three(shop, tiny):
    """Of one rank, with three scalings that are no powers of two. Only the first has every module."""
    options = [
        {"lora_alpha": 13, "target_modules": ["k_proj", "v_proj", "embed_tokens"]},
        {"lora_alpha": 7, "target_modules": ["k_proj", "v_proj"], "use_rslora": True},
        {"lora_alpha": 29, "target_modules": ["v_proj", "embed_tokens"]},
    ]
    return [make_lora(tiny("llama"), shop.folder(), seed=n, r=5, **own) for n, own in enumerate(options)]


def assert_same_tensors(found, expected):
    torch.testing.assert_close(load_file(found.path), load_file(expected.path), check_dtype=False)


def test_cat_is_pefts_at_any_ranks(shop, tiny, three):
    base, weights = tiny("llama"), [0.7, -1.5, 2]
    wide = make_lora(base, shop.folder(), seed=9, r=12, target_modules=["v_proj", "lm_head", "down_proj"])
    folders = [three[0], wide, three[2]]
    merged = shop.merge(list(map(shop.prepare, folders)), weights)
    expected = token_logprobs(peft_cat(base, folders, weights), PROMPT)
    assert largest_difference(token_logprobs(apply_prepared(base, merged), PROMPT), expected) < 1e-4
    assert largest_difference(token_logprobs(load_model(base), PROMPT), expected) > 0.1
    assert merged.summary.rank == 22


@pytest.mark.parametrize(
    ("family", "kinds"),
    [
        ("llama", ["patterns", "pissa", "lora_bias", "mlx"]),
        ("qwen2", ["bias_all", "lora_bias"]),
        ("mixtral", ["experts", "experts_one_by_one"]),
        ("llama", ["embedding_and_head"]),
    ],
)
def test_cat_adds_up_what_its_parts_change(shop, tiny, family, kinds):
    parts, weights = [shop.kind(kind, family) for kind in kinds], [0.5, -2, 1, 3][: len(kinds)]
    base = load_model(tiny(family)).state_dict()

    def changes(prepared):
        own = apply_prepared(tiny(family), prepared).state_dict()
        return {name: tensor - base.get(name, 0) for name, tensor in own.items()}

    each = [changes(part.prepared) for part in parts]
    found = changes(shop.merge(parts, weights, family=family))
    assert found.keys() == {name for one in each for name in one}
    for name, change in found.items():
        expected = sum(weight * one.get(name, 0) for weight, one in zip(weights, each, strict=True))
        torch.testing.assert_close(change, expected, atol=1e-5, rtol=0)


def test_a_weight_of_one_is_the_adapter_and_a_weight_of_zero_takes_no_rank(shop):
    plain, wide = shop.kind("plain"), shop.kind("rank_13")
    assert shop.merge([plain, wide], [1, 0], max_rank=8).digest == plain.prepared.digest


@pytest.mark.parametrize(
    "fields",
    [
        {"merge_strategy": "linear"},
        {"merge_strategy": "ties", "density": 0.7},
        {"merge_strategy": "ties", "density": 0.4, "majority_sign_method": "frequency"},
        {"merge_strategy": "ties", "density": 1},
        {"merge_strategy": "dare_linear", "density": 0.3},
        {"merge_strategy": "dare_ties", "density": 0.6},
    ],
    ids=lambda fields: "-".join(map(str, fields.values())),
)
def test_loraxs_strategies_work_on_the_saved_matrices(shop, three, fields):
    parts, weights = list(map(shop.prepare, three)), [0.9, -0.4, 1.7]
    digests = [part.prepared.digest for part in parts]
    expected = shop.prepare(lorax_merge(shop.folder(), three, digests, weights, **fields))
    assert_same_tensors(shop.merge(parts, weights, **fields), expected.prepared)


def test_a_module_that_the_first_part_lacks_still_gets_its_scaling(shop, three):
    first, second = shop.prepare(three[1]), shop.prepare(three[2])
    key = "model.embed_tokens:b"
    found = load_file(shop.merge([first, second], [1, 0.5], "linear").path)[key]
    saved = load_file(three[2] / "adapter_model.safetensors")
    expected = saved["base_model.model.model.embed_tokens.lora_embedding_B"] * 0.5 * 7 / 5**0.5
    torch.testing.assert_close(found, expected)


def test_values_of_16_bits_that_cancel_elect_the_positive_sign(shop, tiny):
    folders = [
        edit_tensors(
            make_lora(tiny("llama"), shop.folder(), r=5, lora_alpha=alpha, target_modules=["v_proj"]),
            lambda tensors, sign=sign: {key: sign * value.bfloat16() for key, value in tensors.items()},
        )
        for alpha, sign in ((13, 1), (29, -1))
    ]
    expected = shop.prepare(lorax_merge(shop.folder(), folders, ["", ""], [1, 2], "ties", 1))
    merged = shop.merge(list(map(shop.prepare, folders)), [1, 2], "ties", density=1)
    assert_same_tensors(merged, expected.prepared)


def test_dare_is_the_same_each_time_and_draws_for_each_part(shop):
    plain = shop.kind("plain")
    merges = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        merges.append(shop.merge([plain, plain], [1, 1], "dare_linear", density=0.5))
    assert merges[0].digest == merges[1].digest
    entries = torch.cat([tensor.flatten() for tensor in load_file(merges[0].path).values()])
    assert (entries == 0).float().mean() == pytest.approx(0.25, abs=0.02)


def test_equal_tokens_and_tokenizers_are_kept(shop):
    part = shop.kind("added_tokens_trained")
    merged = shop.merge([part, part], [0.25, 0.25])
    assert (merged.files, merged.summary.vocab_size) == (
        part.prepared.files,
        part.prepared.summary.vocab_size,
    )
    rows = "model.embed_tokens:rows"
    assert torch.equal(load_file(merged.path)[rows], load_file(part.prepared.path)[rows])


@pytest.mark.parametrize(
    ("kind", "strategy", "reason"),
    [
        ("dora", "cat", "Part 2 is a DoRA"),
        ("ia3", "linear", "Part 2 is an IA3"),
        ("saved_norms", "cat", "Part 2 replaces norms"),
        ("saved_head", "cat", "Part 2 replaces the whole embedding or head"),
        ("added_tokens_trained", "cat", "Parts 1 and 2 differ in the size of their vocabulary"),
        ("trained_tokens", "cat", "Parts 1 and 2 differ in their added or retrained tokens"),
        ("rank_13", "linear", r"equal ranks, and these are \[8, 13\]. Use .*cat"),
        ("lora_bias", "ties", "Part 2 changes biases, for which `ties` has no rule. Use .*cat"),
        ("patterns", "linear", "more than one scaling. Use .*cat"),
        ("pissa", "linear", "converted"),
        ("mlx", "linear", "converted"),
        ("adalora", "linear", "converted"),
        ("other_fusion", "linear", "converted"),
    ],
)
def test_what_cannot_be_merged_exactly_is_refused(shop, kind, strategy, reason):
    with pytest.raises(AdapterRefused, match=reason):
        shop.merge([shop.kind("plain"), shop.kind(kind)], [1, 1], strategy)


def test_other_refusals(shop, tiny):
    plain, experts = shop.kind("plain"), shop.kind("experts", "mixtral")
    untrained = edit_tensors(
        make_lora(tiny("llama"), shop.folder()),
        lambda tensors: {key: value * ("0.mlp.up_proj.lora_B" not in key) for key, value in tensors.items()},
    )
    for parts, options, reason in (
        ([plain, shop.prepare(untrained)], {"strategy": "linear"}, "Part 2 has pairs with a half of zeros"),
        ([replace(plain, scaling=None), plain], {"strategy": "linear"}, "or update that adapter"),
        ([experts, experts], {"strategy": "linear", "family": "mixtral"}, "Part 1 changes experts"),
        ([shop.kind("added_tokens_lora")], {}, "both tokens of its own and a low-rank pair"),
        ([plain] * 3, {"max_rank": 16}, "add up to 24, .* option.max_lora_rank=32"),
        ([plain] * 2, {"max_size": plain.prepared.size}, "option.max_adapter_size"),
    ):
        with pytest.raises(AdapterRefused, match=reason):
            shop.merge(parts, [1] * len(parts), **options)


def test_files_must_agree_and_the_task_is_kept(shop, tiny):
    layout = base_of(tiny("llama")).layout

    def part(files, peak=1.0):
        pair = {"a": torch.ones(1, 256), "b": torch.full((256, 1), peak)}
        prepared = write_prepared(
            shop.folder() / "part",
            {"model.layers.0.self_attn.o_proj": pair},
            base=layout.fingerprint,
            base_vocab_size=layout.vocab_size,
            vocab_size=layout.vocab_size,
            files=files,
            task=Task.CLASSIFICATION,
        )
        return replace(shop.kind("plain"), prepared=prepared)

    merged = shop.merge([part({POOLER_FILE: b"head"})] * 2, [1, 2])
    assert (merged.read_file(POOLER_FILE), merged.summary.task) == (b"head", Task.CLASSIFICATION)
    for name, what in (
        (POOLER_FILE, "pooler or head"),
        ("model.py", "model.py"),
        ("vocab.json", "tokenizer"),
    ):
        for other in ({name: b"other"}, {}):
            with pytest.raises(AdapterRefused, match=f"Parts 1 and 2 differ in their {what}"):
                shop.merge([part(other), part({name: b"own"})], [1, 1])
    with pytest.raises(AdapterRefused, match="not finite"):
        shop.merge([part({}, 1e38)], [100])


def test_a_classifier_is_merged_unless_it_has_pairs_in_its_head(shop, bases):
    base, folder = bases.classifying("bert"), shop.folder()
    plain = shop.prepare(bases.classifier, base)
    assert shop.merge([plain, plain], [0.5, 0.5], "linear", base).digest == plain.prepared.digest
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["dense"])
    zoo_pooling.tune(zoo_pooling.classifier_on(bases.folder("bert"), num_labels=3), config, folder)
    with pytest.raises(AdapterRefused, match="Part 1 has low-rank pairs in its head"):
        shop.merge([shop.prepare(folder, base)], [0.5], "cat", base)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"ids": [], "weights": []}, "ids"),
        ({"ids": ["a", 5]}, "ids.1"),
        ({"ids": ["a"] * 65}, "too long"),
        ({"weights": None}, "weights: Field required"),
        ({"weights": [1]}, "one weight for each id"),
        ({"weights": [1, float("nan")]}, "weights.1"),
        ({"weights": [float("inf"), 1]}, "weights.0"),
        ({"weights": [1, -1e30]}, "weights.1"),
        ({"weights": [1, 10**400]}, "weights.1"),
        ({"weights": [1, True]}, "weights.1"),
        ({"merge_strategy": "svd"}, "'cat', 'linear'"),
        ({"density": -0.1}, "density"),
        ({"strategy": "cat"}, "strategy: Extra"),
    ],
)
def test_a_bad_recipe_is_refused(changes, reason):
    with pytest.raises(InvalidRequest, match=reason):
        Recipe.read({"ids": ["a", "b"], "weights": [1, 1]} | changes)


def test_a_key_has_all_that_decides_the_bytes_and_no_more():
    def key(digests="xy", scalings=(1.0, 2.0), **fields):
        return merge_key(Recipe.read({"ids": ["a", "b"], "weights": [1, 1]} | fields), digests, scalings)

    assert key() == key(ids=["c", "d"], merge_strategy="LINEAR", density=0.3, majority_sign_method=None)
    assert key(merge_strategy="cat") == key(merge_strategy="cat", scalings=(None, 4.0))
    assert key(merge_strategy="cat") != key(merge_strategy="cat", scalings=(1.0, "in_head"))
    ties = {"merge_strategy": "ties"}
    others = [key("yx"), key(scalings=(2.0, 2.0)), key(weights=[1, 2]), key(**ties), key(**ties, density=0.5)]
    assert len({key(), *others, key(**ties, majority_sign_method="frequency")}) == 7
