"""Shard, serve, register from S3, and get PEFT's answers in a busy batch."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.server.conftest import Tenants, assert_close
from tests.support.commands import shard
from tests.support.models import (
    edit_json,
    largest_difference,
    load_model,
    make_model,
    quantise,
    token_logprobs,
)
from tests.support.server import PROMPT, Server, together, upload
from tests.support.zoo import load_peft, make_lora

DJL_PROPERTIES = """\
option.load_format=sagemaker_fast_model_loader
option.tensor_parallel_degree=1
option.max_model_len=16000
serving.max_model_len=16000
option.enable_lora=true
option.max_loras=10
"""
LLAMA3_ROPE = {
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
OLD_ROPE = {"rope_parameters": ..., "rope_theta": 500000.0}
SPELLINGS = {
    "null_architectures": {"architectures": None},
    "early_class_name": {"architectures": ["LLaMAForCausalLM"], "rope_scaling": None, **OLD_ROPE},
    "rope_type": {"rope_scaling": {"rope_type": "llama3", **LLAMA3_ROPE}, **OLD_ROPE},
    "type": {"architectures": ..., "rope_scaling": {"type": "linear", "factor": 4.0}, **OLD_ROPE},
    "both": {"rope_scaling": {"type": "dynamic", "rope_type": "llama3", **LLAMA3_ROPE}, **OLD_ROPE},
}


@pytest.mark.parametrize(("model", "degree"), [("HuggingFaceTB/SmolLM2-135M-Instruct", 1), ("llama", 2)])
def test_a_busy_batch_gives_pefts_logprobs(model, degree, tiny, tmp_path, prefix):
    is_real = "/" in model
    wanted = ["*.json", "model.safetensors", "merges.txt"]
    base = Path(snapshot_download(model, allow_patterns=wanted)) if is_real else tiny(model)
    tenants = Tenants(base, tmp_path / "tenants")
    folder = tenants.beside(shard(model if is_real else base, tmp_path / "model", degree), "a", "b")
    assert not list(folder.glob("*.safetensors"))
    expected = {name: tenants.expected(name) for name in (None, "a", "b", "c")}
    tenants.model.cache_clear()
    assert all(largest_difference(expected[name], expected[None]) > 0.1 for name in "abc")

    with Server(folder, max_loras=2, max_model_len=4096, cold=is_real) as server:
        server.register("c", upload(tenants["c"], prefix), pin=True)
        running, lines = server.stream("c", 4000)
        next(lines)
        names = [None, "a", "b", "c"] * 3
        for name, found in zip(names, together(server.logprobs, names), strict=True):
            assert_close(found, expected[name])
        assert server.metric("lorahost_in_flight") == 1
        running.close()

        body = {"prompt": PROMPT, "echo": True, "logprobs": 0, "max_tokens": 1}
        reply = server.runtime().invoke_endpoint(
            EndpointName="e", InferenceComponentName="c", Body=json.dumps(body)
        )
        assert_close(
            json.load(reply["Body"])["choices"][0]["logprobs"]["token_logprobs"][1:-1], expected["c"]
        )


def test_adapters_beside_the_chunks_with_the_first_reports_settings(folder, tenants):
    tenants.beside(folder, "a", "b")
    (folder / "serving.properties").write_text(DJL_PROPERTIES)
    for stray in (
        "shards/pp0-tp0/99.chunk",
        "shards/pp0-tp7/0.chunk",
        "adapters/README.md",
        "model.safetensors",
    ):
        (folder / stray).parent.mkdir(exist_ok=True)
        (folder / stray).write_text("stray")
    (folder / "adapters/.ipynb_checkpoints").mkdir()
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    with Server(folder) as server:
        for name in (None, "a", "b"):
            tenants.assert_served(server, name, name)
        assert server.call("GET", "/info").json()["max_total_tokens"] == 16000
        assert all(f"{phase}=" in server.output for phase in ("imports", "engine", "weights_within_engine"))
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before


def test_awq_sharded_for_two_ranks_serves_adapters_from_s3(tiny, tmp_path, prefix):
    floats = ["model.layers.1.mlp.down_proj"]
    packed, twin = quantise(tiny("llama"), tmp_path / "awq", tmp_path / "twin", in_floats=floats)
    adapters = {
        "a": make_lora(twin, tmp_path / "a"),
        "dora": make_lora(twin, tmp_path / "dora", use_dora=True),
    }
    shard(packed, prefix, 2, dtype="bfloat16")
    for name, adapter in adapters.items():
        upload(adapter, f"{prefix}/adapters/{name}")
    (tmp_path / "model").mkdir()
    properties = DJL_PROPERTIES.replace("degree=1", "degree=2") + f"option.model_id={prefix}\n"
    (tmp_path / "model/serving.properties").write_text(properties)
    with Server(tmp_path / "model") as server:
        plain = token_logprobs(load_model(twin), PROMPT)
        for name, adapter in adapters.items():
            expected = token_logprobs(load_peft(twin, adapter), PROMPT)
            assert_close(server.logprobs(name), expected, largest_difference(expected, plain) / 10)
        assert not [path for path in server.cache.rglob("*") if path.suffix == ".chunk"]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_of_a_llama_config_scores_as_transformers_does(spelling, tenants, tmp_path):
    source = shutil.copytree(tenants.base, tmp_path / "source")
    edit_json(source / "config.json", **SPELLINGS[spelling])
    ids = PROMPT * 10
    expected = token_logprobs(load_peft(source, tenants["a"]), ids)
    assert (largest_difference(expected, tenants.expected("a", ids)) > 0.1) == (
        spelling != "null_architectures"
    )
    with Server(tenants.beside(shard(source, tmp_path / "model"), "a")) as server:
        assert_close(server.logprobs("a", ids), expected)
        assert_close(server.logprobs(None, ids), token_logprobs(load_model(source), ids))


def test_a_model_shorter_than_max_model_len_starts_with_a_warning(tmp_path):
    model = make_model(tmp_path / "model", max_position_embeddings=256)
    (model / "config.json").write_text((model / "config.json").read_text(), encoding="utf-8-sig")
    with Server(model, max_model_len=16000) as server:
        assert server.call("GET", "/info").json()["max_total_tokens"] == 256
        assert "option.max_model_len=16000 is more" in server.output
        assert "option.enable_lora=true" in server.register("a", "/a", status=400).text
        assert "option.enable_lora=true" in server.score("a").text
