"""Poolers that are read from sentence-transformers' files give that library's numbers. No engine runs."""

import json
import shutil
import tempfile
from pathlib import Path

import peft
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from torch import nn

from lorahost.errors import AdapterRefused, CheckpointError
from lorahost.preparer.prepare import prepare_adapter
from lorahost.tasks import Task
from tests.adapters.interpreter import pool_prepared
from tests.support import zoo_pooling as zoo
from tests.support.models import CHAT_TEMPLATE, edit_json

SIZE = zoo.HIDDEN
TEXTS = [*zoo.TEXTS, "MIXED Case " * 20]
PAIRS = [("Is it warm?", "It snows."), ("why " * 40, "because " * 9)]
PROMPTS = {"prompts": {"query": "ask: ", "document": "text: "}, "default_prompt_name": "document"}
# Name -> the modules after the Transformer, and the model's options
MODELS = {
    **{mode: lambda mode=mode: ([modules.Pooling(SIZE, mode)], {}) for mode in modules.Pooling.POOLING_MODES},
    "all_modes_without_the_prompt": lambda: (
        [modules.Pooling(SIZE, modules.Pooling.POOLING_MODES[::-1], include_prompt=False)],
        PROMPTS,
    ),
    "layers": lambda: (
        [
            modules.Pooling(SIZE, ("max", "cls")),
            modules.Dense(2 * SIZE, 12),
            modules.Dropout(),
            modules.LayerNorm(12),
            *(modules.Dense(12, 12, activation_function=one) for one in (nn.GELU(), nn.SiLU(), nn.ReLU())),
            modules.Dense(12, 9, bias=False, activation_function=nn.Sigmoid()),
            modules.Dense(9, 9, activation_function=None),
            modules.Normalize(),
        ],
        PROMPTS | {"truncate_dim": 5},
    ),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")
    return {name: zoo.make_base(root / name, name) for name in ("bert", "qwen3", "sentiment")}


def prepare(folder, base):
    return prepare_adapter(str(folder), base, Path(tempfile.mkdtemp(dir=folder.parent)), max_size=2**28)


@torch.no_grad()
def move(model):
    torch.manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter) * 0.2)


def assert_embeds_alike(base, prepared, reference):
    for name in (None, "query"):
        expected = reference.encode(TEXTS, prompt_name=name, convert_to_tensor=True)
        torch.testing.assert_close(pool_prepared(base, prepared, TEXTS, name), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["bert", "qwen3"])
@pytest.mark.parametrize("name", MODELS)
def test_a_base_and_an_adapter_with_these_modules(name, family, made, tmp_path):
    later, options = MODELS[name]()
    model = SentenceTransformer(modules=[modules.Transformer(str(made[family])), *later], **options)
    model.max_seq_length = 30
    model.save(str(tmp_path / "whole"), create_model_card=False)
    assert_embeds_alike(zoo.opened(tmp_path / "whole"), None, SentenceTransformer(str(tmp_path / "whole")))

    model.add_adapter(peft.LoraConfig(task_type="FEATURE_EXTRACTION", target_modules="all-linear"))
    move(model)
    model.save(str(tmp_path / "adapter"), create_model_card=False)
    base = zoo.opened(made[family], Task.EMBEDDING)
    prepared = prepare(tmp_path / "adapter", base).prepared
    assert_embeds_alike(base, prepared, SentenceTransformer(str(tmp_path / "adapter")))
    assert prepared.files == ("pooler.safetensors",)


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_a_base_with_none_of_its_files(family, made):
    assert_embeds_alike(
        zoo.opened(made[family], Task.EMBEDDING), None, SentenceTransformer(str(made[family]))
    )


def test_the_spellings_of_older_releases(made, tmp_path):
    folder = shutil.copytree(made["qwen3"], tmp_path / "base")
    flags = {f"pooling_mode_{name}": True for name in ("lasttoken", "mean_tokens", "max_tokens")}
    files = {
        "modules.json": zoo.modules_json("Pooling", "Dense", "Normalize"),
        "1_Pooling/config.json": {"word_embedding_dimension": SIZE, "pooling_mode_cls_token": False, **flags},
        "2_Dense/config.json": {"in_features": 3 * SIZE, "out_features": 7, "bias": False},
        "sentence_bert_config.json": {"max_seq_length": 50, "do_lower_case": True},
    }
    zoo.write_files(folder, files)
    torch.save({"linear.weight": torch.randn(7, 3 * SIZE) * 0.1}, folder / "2_Dense/pytorch_model.bin")
    assert_embeds_alike(zoo.opened(folder), None, SentenceTransformer(str(folder)))


def test_an_adapter_that_pools_as_the_base_does_carries_no_files(made, tmp_path):
    parts = [modules.Transformer(str(made["bert"])), modules.Pooling(SIZE), modules.Normalize()]
    SentenceTransformer(modules=parts, **PROMPTS).save(str(tmp_path / "base"), create_model_card=False)
    model, base = SentenceTransformer(str(tmp_path / "base")), zoo.opened(tmp_path / "base")
    model.add_adapter(peft.LoraConfig())
    move(model)
    model.save(str(tmp_path / "adapter"), create_model_card=False)
    preparation = prepare(tmp_path / "adapter", base)
    assert (preparation.prepared.files, preparation.depends_on) == ((), ("tokenizer",))
    assert_embeds_alike(base, preparation.prepared, model)


def test_peft_around_a_whole_model(made, tmp_path):
    model, base = SentenceTransformer(str(made["bert"])), zoo.opened(made["bert"], Task.EMBEDDING)
    zoo.tune(model, peft.LoraConfig(target_modules=["query", "dense"]), tmp_path / "adapter")
    assert_embeds_alike(base, prepare(tmp_path / "adapter", base).prepared, model)


def assert_scores_alike(base, prepared, reference):
    expected = reference.predict(PAIRS, activation_fn=nn.Identity(), convert_to_tensor=True)
    found = pool_prepared(base, prepared, PAIRS)
    torch.testing.assert_close(found, expected.reshape(len(PAIRS), -1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("saved", [None, ["classifier"]])
def test_a_cross_encoders_adapter(saved, made, tmp_path):
    model = CrossEncoder(str(made["sentiment"]), max_length=40, activation_fn=nn.Softmax(-1), **PROMPTS)
    config = peft.LoraConfig(task_type="FEATURE_EXTRACTION", target_modules=["dense"], modules_to_save=saved)
    model.add_adapter(config)
    move(model)
    model.save(str(tmp_path / "adapter"), create_model_card=False)
    base = zoo.opened(made["sentiment"])
    preparation = prepare(tmp_path / "adapter", base)
    assert_scores_alike(base, preparation.prepared, model)
    assert zoo.pooler_of(preparation).config.activation == "softmax"
    with pytest.raises(AdapterRefused, match=r"CrossEncoder, so it needs option\.task=text-classification"):
        prepare(tmp_path / "adapter", zoo.opened(made["bert"], Task.EMBEDDING))


def test_a_cross_encoder_whose_head_is_modules(made, tmp_path):
    head = modules.Dense(SIZE, 1, activation_function=None, module_output_name="scores")
    parts = [
        modules.Transformer(str(made["bert"])),
        modules.Pooling(SIZE, "cls"),
        modules.LayerNorm(SIZE),
        head,
    ]
    CrossEncoder(modules=parts).save(str(tmp_path / "base"), create_model_card=False)
    model, base = CrossEncoder(str(tmp_path / "base")), zoo.opened(tmp_path / "base", Task.CLASSIFICATION)
    assert_scores_alike(base, None, model)
    with pytest.raises(CheckpointError, match=r"Set option\.task=text-classification"):
        zoo.opened(tmp_path / "base", Task.EMBEDDING)

    zoo.tune(model[0].auto_model, peft.LoraConfig(target_modules=["dense"]), tmp_path / "bare")
    prepared = prepare(tmp_path / "bare", base).prepared
    assert_scores_alike(base, prepared, model)
    assert prepared.files == ()

    model = CrossEncoder(str(tmp_path / "base"))
    model.add_adapter(peft.LoraConfig())
    move(model)
    model.save(str(tmp_path / "adapter"), create_model_card=False)
    assert_scores_alike(base, prepare(tmp_path / "adapter", base).prepared, model)


def test_inputs_that_go_through_a_chat_template_are_refused(made, tmp_path):
    folder = shutil.copytree(made["qwen3"], tmp_path / "chat")
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    SentenceTransformer(str(folder)).save(str(tmp_path / "embedder"), create_model_card=False)
    with pytest.raises(CheckpointError, match="chat template"):
        zoo.opened(tmp_path / "embedder")

    # The fix that the message gives.
    path = tmp_path / "embedder/sentence_bert_config.json"
    edit_json(path, modality_config={"text": json.loads(path.read_text())["modality_config"]["text"]})
    assert_embeds_alike(
        zoo.opened(tmp_path / "embedder"), None, SentenceTransformer(str(tmp_path / "embedder"))
    )


def test_a_reranker_that_scores_by_a_tokens_logit_is_refused(made, tmp_path):
    folder = shutil.copytree(made["qwen3"], tmp_path / "causal")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save_pretrained(folder)
    CrossEncoder(str(folder)).save(str(tmp_path / "reranker"), create_model_card=False)
    with pytest.raises(CheckpointError, match=r"transformer_task .* is 'text-generation'"):
        zoo.opened(tmp_path / "reranker", Task.CLASSIFICATION)
