"""An adapter that embeds is pooled by its own sentence-transformers files or the base's, or is refused."""

import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import save
from tokenizers import processors

from lorahost.errors import AdapterRefused
from lorahost.preparer.convert import adapter_pooler
from tests.adapters.interpreter import pool_prepared
from tests.support import zoo_pooling as zoo

POOLING, DENSE, TRANSFORMER = "1_Pooling/config.json", "2_Dense/config.json", "sentence_bert_config.json"
MODEL, WEIGHTS = "config_sentence_transformers.json", "2_Dense/model.safetensors"


@torch.no_grad()
def states_of(model, folder, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return [model(**tokenizer(text, return_tensors="pt", **options))[0][0] for text in zoo.TEXTS]


@pytest.mark.parametrize("family", ["bert", "roberta", "qwen3"])
def test_without_files_it_pools_as_the_base_does(family, bases, prepare, tmp_path):
    folder, base = bases.folder(family), bases.embedding(family)
    config = peft.LoraConfig(task_type="FEATURE_EXTRACTION", r=2, target_modules="all-linear")
    states = states_of(zoo.tune(transformers.AutoModel.from_pretrained(folder), config, tmp_path), folder)
    expected = torch.stack([one[-1] if family == "qwen3" else one.mean(0) for one in states])
    preparation = prepare(tmp_path, base)
    found = pool_prepared(base, preparation.prepared, zoo.TEXTS)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert (found - pool_prepared(base, None, zoo.TEXTS)).abs().max() > 0.1
    assert (preparation.prepared.files, preparation.depends_on, preparation.warnings) == ((), (), [])


def test_its_own_files_count(bases, embedder, prepare):
    model = peft.PeftModel.from_pretrained(
        transformers.AutoModel.from_pretrained(bases.folder("bert")), embedder
    )
    states = states_of(model, bases.folder("bert"), truncation=True, max_length=12)
    expected = torch.nn.functional.normalize(torch.stack([(2 * one[0, :4] + 1).tanh() for one in states]))
    preparation = prepare(embedder, bases.embedding("bert"))
    found = pool_prepared(bases.embedding("bert"), preparation.prepared, zoo.TEXTS)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)

    zoo.write_files(embedder, {POOLING: {"embedding_dimension": zoo.HIDDEN, "pooling_mode": ["max"]}})
    changed = prepare(embedder, bases.embedding("bert"))
    assert zoo.pooler_of(changed).config.modes == ("max",)
    assert changed.source_hash != preparation.source_hash


def elsewhere(path):
    first, pooling = zoo.modules_json("Pooling")
    return [first, pooling | {"path": path}]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"modules.json": ..., TRANSFORMER: ...}, "1_Pooling but no modules.json"),
        ({POOLING: ...}, "1_Pooling/config.json is missing"),
        ({WEIGHTS: ...}, "2_Dense/model.safetensors is missing"),
        ({"modules.json": elsewhere("../1_Pooling")}, "Name its folder"),
        ({"modules.json": zoo.modules_json()}, "no Pooling"),
        ({"modules.json": zoo.modules_json("Pooling", "Router")}, "'Router', which is not implemented"),
        ({"modules.json": zoo.modules_json("Dense", "Pooling")}, "'Dense', which is not implemented there"),
        ({"modules.json": [{"path": "", "type": "custom_st.Transformer"}]}, "custom_st.Transformer"),
        ({"modules.json": zoo.modules_json("Pooling", *["Normalize"] * 20)}, "more than 16"),
        ({POOLING: {"embedding_dimension": 384}}, "size 384"),
        ({POOLING: {"embedding_dimension": zoo.HIDDEN, "pooling_mode": "median"}}, "pooling_mode"),
        ({POOLING: {"embedding_dimension": zoo.HIDDEN, "pooling_mode_median": True}}, "pooling_mode_median"),
        ({DENSE: {"use_residual": True}}, "use_residual"),
        ({DENSE: {"activation_function": "mine.Tanh"}}, "mine.Tanh"),
        ({DENSE: {"module_input_name": "token_embeddings"}}, "token_embeddings"),
        ({DENSE: {"bias": False}}, "must hold"),
        ({DENSE: {"bias": False}, WEIGHTS: save({"linear.weight": torch.ones(4, 5)})}, r"shape \[4, 5\]"),
        ({WEIGHTS: save({"linear.bias": torch.tensor([torch.nan])})}, "NaN"),
        ({WEIGHTS: "version https://git-lfs.github.com/spec/v1"}, "LFS pointer"),
        ({TRANSFORMER: {"query_length": 32}}, "query_length"),
        ({TRANSFORMER: {"config_args": {"is_causal": False}}}, "is_causal"),
        ({TRANSFORMER: {"modality_config": {"message": {}}}}, "chat template"),
        ({MODEL: {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        ({MODEL: {"default_prompt_name": "absent"}}, "not among its prompts"),
        ({MODEL: {"prompts": {"query": "a" * 8193}}}, "at most 8192"),
    ],
)
def test_files_that_cannot_be_honoured_are_refused(files, message, bases, embedder, prepare):
    zoo.write_files(embedder, files)
    with pytest.raises(AdapterRefused, match=message):
        prepare(embedder, bases.embedding("bert"))


def test_its_layers_are_bounded(bases, embedder, prepare, monkeypatch):
    monkeypatch.setattr(adapter_pooler, "MAX_POOLER_BYTES", 600)
    with pytest.raises(AdapterRefused, match="the limit is 600"):
        prepare(embedder, bases.embedding("bert"))


def test_a_tokenizer_is_carried_only_if_it_gives_other_tokens(bases, embedder, prepare, tmp_path):
    def is_carried(folder=embedder, family="bert"):
        return "tokenizer.json" in prepare(folder, bases.embedding(family)).prepared.files

    zoo.write_files(embedder, {"vocab.txt": "\n".join(zoo.TOKENS)})
    assert not is_carried()
    zoo.write_files(embedder, {"vocab.txt": "\n".join([*zoo.TOKENS[:-1], "other"])})
    assert is_carried()
    zoo.write_files(embedder, {"vocab.txt": ...})
    transformers.AutoTokenizer.from_pretrained(bases.folder("bert"), do_lower_case=False).save_pretrained(
        embedder
    )
    assert is_carried()

    model, folder = transformers.AutoModel.from_pretrained(bases.folder("qwen3")), tmp_path / "ended"
    zoo.tune(model, peft.LoraConfig(target_modules=["v_proj"]), folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(bases.folder("qwen3"))
    tokenizer.save_pretrained(folder)
    assert not is_carried(folder, "qwen3")
    end = (tokenizer.eos_token, tokenizer.eos_token_id)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(f"$A {end[0]}", None, [end])
    tokenizer.save_pretrained(folder)
    assert is_carried(folder, "qwen3")


def test_a_base_with_the_same_files_leaves_it_nothing_to_carry(bases, embedder, prepare, tmp_path):
    folder = shutil.copytree(embedder, tmp_path / "base", ignore=shutil.ignore_patterns("adapter_*"))
    shutil.copytree(bases.folder("bert"), folder, dirs_exist_ok=True)
    preparation = prepare(embedder, zoo.opened(folder))
    assert (preparation.prepared.files, preparation.depends_on) == ((), ("tokenizer", "weights"))
