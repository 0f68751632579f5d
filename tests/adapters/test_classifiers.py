"""Classifiers, once prepared, give PEFT's logits under their own labels, or are refused."""

import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from lorahost.adapters.limits import unsupported_by_settings
from lorahost.errors import AdapterRefused, CheckpointError
from lorahost.settings import Settings
from lorahost.tasks import Task
from tests.adapters.interpreter import pool_prepared
from tests.support import zoo_pooling as zoo
from tests.support.models import edit_json


def lora(task_type="SEQ_CLS", **options):
    return peft.LoraConfig(task_type=task_type, r=2, **options)


# Name -> the base, the number of labels, and the adapter
SOUND = {
    "bert": ("bert", 5, lora()),
    "dora_on_the_pooler": ("bare_bert", 1, lora(target_modules="all-linear", use_dora=True)),
    "pissa_on_the_pooler": ("bert", 2, lora(target_modules=["dense"], init_lora_weights="pissa")),
    "saved_pooler": ("masked_bert", 2, lora(modules_to_save=["pooler"], bias="all")),
    "ia3": (
        "bert",
        2,
        peft.IA3Config(task_type="SEQ_CLS", target_modules=["key", "dense"], feedforward_modules=["dense"]),
    ),
    "another_count": ("sentiment", 4, lora(target_modules=["dense"], lora_bias=True)),
    "the_bases_head": ("sentiment", 2, lora(None)),
    "lora_on_the_head": (
        "sentiment",
        2,
        lora(None, target_modules=["query", "classifier"], bias="lora_only"),
    ),
    "roberta": ("roberta", 3, lora(target_modules=["query", "dense"], bias="all")),
    "lora_on_robertas_head": (
        "roberta_classifier",
        3,
        lora(None, target_modules=["dense", "out_proj"], use_dora=True),
    ),
    "modernbert": ("modernbert", 3, lora(target_modules="all-linear")),
    "modernberts_saved_head": (
        "modernbert_classifier",
        2,
        lora(target_modules=["Wqkv"], modules_to_save=["head"]),
    ),
    "llama": ("llama", 5, lora(target_modules="all-linear")),
    "lora_on_the_score": ("llama_classifier", 1, lora(None, target_modules=["score"], lora_bias=True)),
    "tied_qwen3": ("qwen3", 1, lora(target_modules=["q_proj", "embed_tokens"])),
    "trained_tokens": ("qwen3", 2, lora(target_modules=["v_proj"], trainable_token_indices=[64, 65])),
}


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", SOUND)
def test_a_prepared_classifier_gives_pefts_logits(name, bases, prepare, tmp_path):
    family, count, config = SOUND[name]
    model = zoo.classifier_on(bases.folder(family), num_labels=count)
    untuned = zoo.logits_of(model, bases.folder(family))
    expected = zoo.logits_of(zoo.tune(model, config, tmp_path), bases.folder(family))
    prepared = prepare(tmp_path, bases.classifying(family)).prepared
    assert_close(pool_prepared(bases.classifying(family), prepared, zoo.INPUTS), expected)
    assert (expected - untuned).abs().max() > 0.02
    assert (prepared.summary.format, prepared.summary.task) == (3, Task.CLASSIFICATION)


@pytest.mark.parametrize(
    "family", ["sentiment", "roberta_classifier", "modernbert_classifier", "llama_classifier"]
)
def test_a_bases_own_head_gives_transformers_logits(family, bases):
    inputs = [*zoo.INPUTS, "padded<|endoftext|><|endoftext|>"]
    expected = zoo.logits_of(zoo.classifier_on(bases.folder(family)), bases.folder(family), inputs)
    assert_close(pool_prepared(bases.classifying(family), None, inputs), expected)


def test_an_added_pad_token_needs_no_language_model_head(bases, prepare, tmp_path):
    model = zoo.classifier_on(bases.folder("llama"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(bases.folder("llama"))
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.config.pad_token_id = tokenizer.pad_token_id
    tuned = zoo.tune(model, lora(), tmp_path, save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path)
    model.config.save_pretrained(tmp_path)
    inputs, base = ["a [PAD] within", "at the end[PAD]"], bases.classifying("llama")
    prepared = prepare(tmp_path, base).prepared
    assert_close(pool_prepared(base, prepared, inputs), zoo.logits_of(tuned, tmp_path, inputs))
    assert (prepared.summary.features, prepared.summary.replaced_rows) == (("tokens",), 1)


def edit_tensors(folder, change):
    path = folder / "adapter_model.safetensors"
    save_file(change(load_file(path)), path)


def test_keys_are_read_with_or_without_their_prefixes(bases, classifier, prepare):
    digest = prepare(classifier, bases.classifying("bert")).prepared.digest
    # Old releases of PEFT left the head out of the config.
    edit_json(classifier / "adapter_config.json", modules_to_save=None)
    for prefix in ("base_model.model.", "bert."):
        edit_tensors(classifier, lambda own, cut=prefix: {key.removeprefix(cut): own[key] for key in own})
        assert prepare(classifier, bases.classifying("bert")).prepared.digest == digest


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("masked_bert", {}, 'pooler.dense.weight, which transformers would fill at random.* "pooler"'),
        ("bert", {"weight": None, "bias": None}, "classifier.weight, which transformers would fill"),
        ("bert", {"bias": None}, "classifier.bias, which transformers would fill"),
        ("sentiment", {"bias": None}, r"saved bias .* \[2\]"),
        ("bert", {"weight": torch.ones(3, 7)}, r"shape \[3, 7\]"),
        ("bert", {"weight": torch.ones(0)}, "ZeRO-3"),
        ("bert", {"bias": torch.full((3,), torch.inf)}, "NaN or infinity"),
        ("bert", {"weight": torch.ones(50_001, zoo.HIDDEN)}, "50,001 labels"),
        ("llama", {}, "score.weight, which transformers would fill"),
    ],
)
def test_a_head_that_cannot_be_exact_is_refused(family, change, message, bases, classifier, prepare):
    named = {f"base_model.model.classifier.{part}": tensor for part, tensor in change.items()}
    edit_tensors(classifier, lambda own: {key: one for key, one in (own | named).items() if one is not None})
    with pytest.raises(AdapterRefused, match=message):
        prepare(classifier, bases.classifying(family))


NAMES = ("spam", "a, b", "naïve 其他")
BY_ID = {"2": NAMES[2], "0": NAMES[0], "1": NAMES[1]}
BY_NAME = {NAMES[1]: 1, NAMES[0]: 0, NAMES[2]: 2}
NUMBERED = {str(number): f"LABEL_{number}" for number in range(3)}


@pytest.mark.parametrize(
    "files",
    [
        {"config.json": {"id2label": BY_ID}},
        {"config.json": {"id2label": NUMBERED, "label2id": BY_NAME}},
        {"config.json": {"id2label": NUMBERED}, "labels.json": list(NAMES)},
        {"labels.json": {"id2label": BY_ID}},
        {"id2label.json": BY_ID, "label2id.json": BY_NAME},
        {"labels.txt": "\r\n".join([*NAMES, ""]).encode("utf-16")},
    ],
)
def test_labels_come_from_the_files_beside_it(files, bases, classifier, prepare):
    zoo.write_files(classifier, files)
    preparation = prepare(classifier, bases.classifying("bert"))
    assert (zoo.pooler_of(preparation).config.labels, preparation.warnings) == (NAMES, [])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"labels.txt": "a\nb\n"}, "labels.txt names 2 labels, and the head has 3"),
        ({"labels.txt": "a\n\nc\n"}, "Label 1 in labels.txt is ''"),
        ({"labels.json": ["a", "b", "c" * 257]}, "1 to 256 characters"),
        ({"labels.json": ["a", "b", "\ud800"]}, "labels.json"),
        ({"labels.json": ["a", "b", "c"], "config.json": {"id2label": BY_ID}}, "name different labels"),
        ({"id2label.json": {"1": "a", "2": "b", "3": "c"}}, "must be 0 to 2, and one is '3'"),
        ({"label2id.json": {"a": 0, "b": 0, "c": 1}}, "two labels the same id"),
        ({"config.json": {"problem_type": "ranking"}}, "problem_type"),
        ({"config.json": "{"}, "not valid JSON"),
        ({"config.json": {"sbert_ce_default_activation_function": "torch.nn.Tanh"}}, "torch.nn.Tanh"),
    ],
)
def test_labels_that_do_not_fit_are_refused(files, message, bases, classifier, prepare):
    zoo.write_files(classifier, files)
    with pytest.raises(AdapterRefused, match=message):
        prepare(classifier, bases.classifying("bert"))


def test_the_bases_names_hold_only_for_the_bases_head(bases, prepare, tmp_path):
    base, folder = bases.classifying("sentiment"), bases.folder("sentiment")
    zoo.tune(zoo.classifier_on(folder), lora(None), tmp_path / "same")
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path / "same")
    same = prepare(tmp_path / "same", base)
    assert (same.prepared.files, same.warnings, base.pooler.config.labels) == ((), [], ("bad", "good"))
    assert same.depends_on == ("tokenizer", "weights")

    zoo.tune(zoo.classifier_on(folder), lora(None, target_modules=["dense"]), tmp_path / "pooler")
    assert zoo.pooler_of(prepare(tmp_path / "pooler", base)).config.labels == ("bad", "good")

    zoo.tune(zoo.classifier_on(folder), lora(), tmp_path / "trained")
    trained = prepare(tmp_path / "trained", base)
    assert zoo.pooler_of(trained).config.labels == ("LABEL_0", "LABEL_1")
    assert "LABEL_0 to LABEL_1, as its head is not the base's" in trained.warnings[0]


def test_problem_type_and_activation_are_its_own_or_those_of_a_base_of_its_size(bases, prepare, tmp_path):
    folder = shutil.copytree(bases.folder("llama_classifier"), tmp_path / "base")
    edit_json(folder / "config.json", sbert_ce_default_activation_function="torch.nn.modules.linear.Identity")
    base = zoo.opened(folder)

    def read(count, **config):
        zoo.tune(zoo.classifier_on(folder, num_labels=count), lora(), tmp_path / "adapter")
        zoo.write_files(tmp_path / "adapter", {"config.json": config})
        found = zoo.pooler_of(prepare(tmp_path / "adapter", base)).config
        return found.problem_type, found.activation

    assert read(1) == (None, "identity")
    assert read(2) == (None, None)
    assert read(1, sentence_transformers={"activation_fn": "torch.nn.Sigmoid"}) == (None, "sigmoid")
    assert read(1, problem_type="multi_label_classification") == ("multi_label_classification", None)
    with pytest.raises(AdapterRefused, match="needs two"):
        read(1, problem_type="single_label_classification")


def test_a_base_that_cannot_classify_exactly_is_refused(bases, tmp_path):
    assert bases.classifying("bert").pooler is None
    folder = shutil.copytree(bases.folder("bare_bert"), tmp_path / "base")
    edit_json(folder / "config.json", architectures=["BertForSequenceClassification"])
    with pytest.raises(CheckpointError, match=r"lack classifier\.weight"):
        zoo.opened(folder)
    edit_json(folder / "config.json", model_type="electra")
    with pytest.raises(CheckpointError, match="model_type 'electra' is not implemented"):
        zoo.opened(folder)


def test_ia3_cannot_scale_the_input_that_query_key_and_value_share(bases, tmp_path):
    unsupported = unsupported_by_settings(Settings(folder=tmp_path), bases.classifying("bert").layout)
    assert {key.rpartition(".")[2] for key in unsupported} == {
        f"{name}:input_scale" for name in ("query", "key", "value")
    }
