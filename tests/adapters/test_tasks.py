"""Adapters and servers of different tasks, and prepared format 3."""

import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lorahost.adapters.limits import AdapterLimits
from lorahost.adapters.prepared import open_prepared
from lorahost.adapters.reservation import reserve
from lorahost.checkpoint.model_files import open_model
from lorahost.checkpoint.pooling.config_files import read_config
from lorahost.checkpoint.pooling.labels import ClassifierConfig, read_labels
from lorahost.checkpoint.pooling.pooler import POOLER_FILE, Pooler
from lorahost.commands.check import check
from lorahost.errors import AdapterRefused, CheckpointError
from lorahost.preparer.identify_base import identify_base
from lorahost.settings import Settings
from lorahost.tasks import Task
from tests.support import zoo_pooling as zoo
from tests.support.models import edit_json

CONFIG = "adapter_config.json"


def test_an_adapter_is_told_the_task_that_it_needs(bases, classifier, embedder, adapter, prepare):
    def needs(task, folder, base):
        with pytest.raises(AdapterRefused, match=rf"it needs option\.task={task}"):
            prepare(folder, base)

    needs(Task.CLASSIFICATION, classifier, "llama")
    needs(Task.CLASSIFICATION, classifier, bases.embedding("bert"))
    needs(Task.EMBEDDING, embedder, bases.classifying("bert"))
    needs(Task.EMBEDDING, bases.embedder, bases.classifying("sentiment"))
    needs(Task.GENERATION, adapter, bases.embedding("llama"))
    edit_json(classifier / CONFIG, task_type=None)
    needs(Task.CLASSIFICATION, classifier, bases.embedding("bert"))
    edit_json(adapter / CONFIG, task_type=None, auto_mapping={"base_model_class": "LlamaForCausalLM"})
    needs(Task.GENERATION, adapter, bases.classifying("llama"))


def test_one_that_a_generating_server_took_before_keeps_its_digest(adapter, prepare):
    before = prepare(adapter)
    edit_json(adapter / CONFIG, task_type="FEATURE_EXTRACTION")
    zoo.write_files(adapter, {"modules.json": "damaged", "labels.json": bytes(2**24 + 1)})
    after = prepare(adapter)
    assert (after.prepared.digest, after.depends_on) == (before.prepared.digest, ())
    assert "It is meant for option.task=text-embedding" in after.warnings[0]
    assert b"task" not in after.prepared.header().raw


def test_a_prepared_adapter_is_refused_by_a_server_of_another_task(bases, prepare, tmp_path):
    layout = bases.embedding("bert").layout
    prepared = prepare(bases.embedder, bases.embedding("bert")).prepared

    def judge(task):
        reserved = reserve(Settings(folder=tmp_path), layout, [])
        AdapterLimits(layout, reserved, "float32", False, {}, task).check(prepared)

    judge(Task.EMBEDDING)
    with pytest.raises(AdapterRefused, match=r"prepared for option\.task=text-embedding"):
        judge(Task.CLASSIFICATION)


def test_the_stored_sample_of_format_3_is_still_read():
    prepared = open_prepared(Path(__file__).parents[1] / "stored/prepared-3.safetensors")
    assert (prepared.summary.format, prepared.summary.task) == (3, Task.CLASSIFICATION)
    pooler = Pooler.load(prepared.read_file(POOLER_FILE))
    assert (pooler.config.modes, pooler.config.labels) == (("cls",), ("spam", "a, b", "naïve"))
    assert pooler.config.problem_type == "multi_label_classification"
    # From the pooler and the classifier of PEFT's model.
    expected = torch.tensor([[1.07157, 1.67368, -1.20821]])
    torch.testing.assert_close(pooler.apply(torch.linspace(-1, 1, 16)[None]), expected, atol=1e-4, rtol=0)


def test_a_bases_identity_covers_its_head_and_labels(bases, tmp_path):
    def identity(folder):
        model, base = open_model(Settings(folder=folder)), zoo.opened(folder)
        return identify_base(model, base.folder, base.layout)

    original, folder = identity(bases.folder("sentiment")), tmp_path / "other"
    shutil.copytree(bases.folder("sentiment"), folder)
    edit_json(folder / "config.json", id2label={0: "no", 1: "yes"})
    assert original.differences(identity(folder)) == ["tokenizer"]
    model = zoo.classifier_on(bases.folder("sentiment"))
    model.classifier.bias.data += 1
    model.save_pretrained(folder)
    assert original.differences(identity(folder)) == ["weights"]


def test_check_shows_the_task_pooling_and_labels(bases, classifier, tmp_path):
    def verdicts(folder, *adapters, **options):
        given = Settings(folder=folder, cache_dir=tmp_path, **options)
        return list(check(given, list(map(str, adapters)), deep=False, checked=print))

    zoo.write_files(classifier, {"labels.txt": "a\nb\nc"})
    base, own, other = verdicts(bases.folder("sentiment"), classifier, bases.embedder, enable_lora=True)
    rows = {"Task": "text-classification", "Pooling": "cls, then linear, then tanh, then linear"}
    assert dict(base.rows).items() >= (rows | {"Labels": "2: ['bad', 'good']"}).items()
    assert (dict(own.rows)["Labels"], own.refusal) == ("3: ['a', 'b', 'c']", None)
    assert "option.task=text-embedding" in other.refusal

    folder = shutil.copytree(bases.folder("bert"), tmp_path / "base")
    zoo.write_files(folder, {"modules.json": zoo.modules_json("WeightedLayerPooling")})
    with pytest.raises(CheckpointError, match="WeightedLayerPooling"):
        verdicts(folder)


_WORDS = st.sampled_from(
    ["0", "1", "text", "query", "cls", "path", "type", "id2label", "torch.nn.Tanh", "\ud800"]
)
_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | _WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_WORDS, inner, max_size=3),
    max_leaves=5,
)
_FIELDS = {
    "1_Pooling/config.json": ["embedding_dimension", "pooling_mode", "include_prompt"],
    "2_Dense/config.json": ["bias", "activation_function", "module_output_name"],
    "sentence_bert_config.json": ["max_seq_length", "modality_config", "tokenizer_args", "transformer_task"],
    "config_sentence_transformers.json": ["prompts", "default_prompt_name", "truncate_dim", "model_type"],
    "modules.json": [None],
}


@settings(max_examples=60)
@given(place=st.sampled_from([(file, key) for file in _FIELDS for key in _FIELDS[file]]), value=_JSON)
def test_any_value_in_a_pooling_file_is_read_or_refused(place, value, bases, prepare, tmp_path_factory):
    folder, (file, key) = tmp_path_factory.mktemp("any"), place
    shutil.copytree(bases.with_modules, folder, dirs_exist_ok=True)
    if key and (folder / file).exists():
        edit_json(folder / file, **{key: value})
    else:
        zoo.write_files(folder, {file: {key: value} if key else value})
    try:
        pooler = zoo.pooler_of(prepare(folder, bases.embedding("bert"), label="it"))
    except AdapterRefused as refusal:
        assert str(folder.parent) not in str(refusal) and len(str(refusal)) < 2000
    else:
        pooled = torch.ones(1, zoo.HIDDEN * len(pooler.config.modes))
        assert pooler.apply(pooled).shape == (1, pooler.config.size)


@given(
    file=st.sampled_from(["labels.json", "id2label.json", "labels.txt", "config.json"]),
    value=_JSON | st.binary(),
)
def test_any_label_file_gives_names_or_is_refused(file, value, tmp_path_factory):
    folder = tmp_path_factory.mktemp("labels")
    zoo.write_files(folder, {file: value.encode(errors="surrogatepass") if isinstance(value, str) else value})
    try:
        labels = read_labels(folder, read_config(folder, "config.json", ClassifierConfig))
    except CheckpointError as error:
        assert file in str(error)
    else:
        assert all(0 < len(name.encode()) <= 1024 for name in (labels.names if labels else ()))
