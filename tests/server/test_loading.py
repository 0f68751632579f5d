"""Loading chunks and plain files, and what stops a start-up."""

import json
import shutil
import socket

import pytest

from tests.server.conftest import Tenants, assert_close
from tests.support.commands import lorahost
from tests.support.models import edit_json, make_model
from tests.support.server import Server, upload
from tests.support.zoo import SOUND, make_lora

CHUNK = "shards/pp0-tp0/0.chunk"


def flip_a_bit(folder):
    data = bytearray((folder / CHUNK).read_bytes())
    data[len(data) // 2] ^= 1
    (folder / CHUNK).write_bytes(data)


def rename_a_tensor(folder):
    path = folder / "shards/manifest.json"
    path.write_text(path.read_text().replace("model.norm.weight", "model.other.weight"))


def as_aws_would(folder):
    (folder / "shards").rename(folder / "sagemaker-fast-model-loader-1")


def as_tensorrt_would(folder):
    (folder / "config.json").write_text(json.dumps({"architecture": "Gemma2ForCausalLM", "mapping": {}}))


# What is changed, the options, and what the last line must hold
BEFORE_THE_ENGINE = {
    "degree": (None, {"tensor_parallel_size": 2}, "--tensor-parallel-degree 2"),
    "dtype": (None, {"dtype": "fp16"}, "option.dtype=float32"),
    "quantisation": (None, {"quantize": "awq"}, "Remove option.quantize"),
    "edited_config": (
        lambda folder: edit_json(folder / "config.json", quantization_config={"quant_method": "awq"}),
        {},
        "quantization_config",
    ),
    "missing_chunk": (lambda folder: (folder / CHUNK).unlink(), {}, "0.chunk is missing"),
    "short_chunk": (lambda folder: (folder / CHUNK).write_bytes(b"x"), {}, "0.chunk has 1 bytes"),
    "newer_format": (
        lambda folder: edit_json(folder / "shards/manifest.json", format=2),
        {},
        "Upgrade lorahost",
    ),
    "huge_manifest": (
        lambda folder: (folder / "shards/manifest.json").write_bytes(b" " * (2**26 + 1)),
        {},
        "limit",
    ),
    "aws": (as_aws_would, {}, "Shard the original model again"),
    "tensorrt": (as_tensorrt_would, {}, "Bring the Hugging Face checkpoint"),
    "own_option": (None, {"max_loras": "many"}, "option.max_loras='many' (from OPTION_MAX_LORAS)"),
    "vllm_option": (None, {"enable_prefix_caching": "maybe"}, "option.enable_prefix_caching"),
}


@pytest.mark.parametrize("fault", BEFORE_THE_ENGINE)
def test_refused_by_serve_and_by_check_before_the_engine(fault, folder):
    change, options, reason = BEFORE_THE_ENGINE[fault]
    if change:
        change(folder)
    variables = {f"OPTION_{name.upper()}": str(value) for name, value in options.items()}
    (folder / "serving.properties").write_text("option.load_format=sagemaker_fast_model_loader")
    # Python's own report of each import shows that torch was never loaded.
    server = Server(folder, variables=variables | {"PYTHONPROFILEIMPORTTIME": "1"}, cold=True)
    assert reason in server.refusal()
    assert "lorahost.settings" in server.output and " torch\n" not in server.output
    assert reason in lorahost("check", folder, variables=variables, status=1).last_line


@pytest.mark.parametrize(("change", "reason"), [(flip_a_bit, CHUNK), (rename_a_tensor, "model.norm.weight")])
def test_damage_is_found_while_loading(change, reason, folder):
    change(folder)
    last = Server(folder).refusal()
    assert reason in last and "lorahost shard" in last


def test_only_a_deep_check_reads_the_chunks(folder):
    assert "checksums are right" in lorahost("check", folder, "--deep").output
    flip_a_bit(folder)
    assert "sizes are right" in lorahost("check", folder).output
    assert CHUNK in lorahost("check", folder, "--deep", status=1).last_line


def test_chunks_come_from_s3_through_throttling_and_resets(folder, tenants, prefix, s3):
    upload(folder / "shards", f"{prefix}/shards")
    shutil.rmtree(folder / "shards")
    faults = [(503, "SlowDown"), "reset", (500, "InternalError"), "reset"]
    s3.fault = lambda _, path: faults.pop() if faults and path.endswith(".chunk") else None
    with Server(folder, variables=s3.variables | {"SM_FAST_MODEL_LOADER_S3_URI": prefix}) as server:
        tenants.assert_served(server, None, None)
    assert not faults


def test_an_unsharded_model_streams_from_s3_once_for_two_ranks(prefix, s3, tmp_path):
    # Large enough for each rank to fetch a part.
    tenants = Tenants(make_model(tmp_path / "base", intermediate_size=2048), tmp_path)
    upload(tenants["a"], f"{prefix}/adapters/a")
    options = {"dtype": "fp32", "tensor_parallel_degree": 2, "variables": s3.variables}
    with Server(model_id=upload(tenants.base, prefix), **options) as server:
        tenants.assert_served(server, None, None)
        tenants.assert_served(server, "a", "a")
        assert sum(path.stat().st_size for path in server.cache.rglob("model/*.safetensors")) < 2**13
    sent = sum(size for path, size in s3.sent if path.endswith("/model.safetensors"))
    assert 1 <= sent / (tenants.base / "model.safetensors").stat().st_size <= 1.05


def test_without_a_tokenizer_logprobs_are_refused_unless_they_name_tokens_by_id(folder):
    body = {"prompt": [5, 6, 7], "max_tokens": 2, "logprobs": 1}
    with Server(folder, skip_tokenizer_init=True) as server:
        for stream in (False, True):
            reply = server.post("/v1/completions", body | {"stream": stream})
            assert (reply.status_code, "skip_tokenizer_init" in reply.text) == (400, True), reply.text
        assert server.post("/v1/completions", body | {"return_tokens_as_token_ids": True}).ok


def test_vllms_own_options_reach_it(folder, tenants):
    options = {"hf_overrides": '{"rms_norm_eps": 0.5}', "max_logprobs": 3, "max_model_len": "1k"}
    with Server(folder, **options) as server:
        with pytest.raises(AssertionError):
            assert_close(server.logprobs(), tenants.expected(None), 0.1)
        assert "max allowed: 3" in server.post("/v1/completions", {"prompt": "a", "logprobs": 4}).text
        assert server.call("GET", "/info").json()["max_total_tokens"] == 1000


def test_start_up_adapters_that_cannot_be_served_stop_it(folder, tenants):
    make_lora(tenants.base, folder / "adapters/wide", r=32)
    assert "option.max_lora_rank=32" in Server(folder, max_lora_rank=16).refusal()
    assert "Two adapters are named 'wide'" in Server(folder, lora_adapters=f"wide={tenants['a']}").refusal()
    (folder / "adapters/wide/adapter_model.safetensors").write_bytes(b"")
    assert "Adapter 'wide'" in Server(folder).refusal()


@pytest.mark.parametrize("option", ["model_id={}", "lora_adapters=a={}"])
def test_a_name_too_long_for_a_file_is_refused_as_any_missing_one(option, folder):
    (folder / "serving.properties").write_text("option." + option.format("ÿ" * 200))
    refused = lorahost("check", folder, status=1)
    assert "Traceback" not in refused.output and "ÿÿÿ" in refused.last_line


def test_a_port_in_use_and_a_start_that_takes_too_long(folder, prefix, s3):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in lorahost("serve", folder, "--port", taken.getsockname()[1], status=1).last_line
    s3.fault = lambda _, path: "stall" if path.endswith(".chunk") else None
    slow = Server(model_id=upload(folder, prefix), model_loading_timeout=3, variables=s3.variables)
    assert "option.model_loading_timeout=3" in slow.refusal()


def test_check_gives_the_servers_verdicts(folder, tenants, tmp_path):
    tenants.beside(folder, "a")
    converted, dora = (SOUND[kind](tenants.base, tmp_path / kind).src for kind in ("pissa", "dora"))
    assert "PiSSA" in lorahost("check", folder, converted).output
    output = lorahost("check", folder, dora, tmp_path / "absent", status=1).output
    assert "OK: a\n" in output and f"REFUSED: {dora}" in output and "option.adapter_features=dora" in output


def test_check_against_peft(folder, tenants):
    arguments = ("check", folder, tenants["a"], "--against-peft", "--prompt", "Some words to score")
    assert "--peft-base" in lorahost(*arguments, status=1).last_line
    words = lorahost(*arguments, "--peft-base", tenants.base).last_line.split()
    assert 0 < float(words[-4]) < 1e-3 and float(words[-1].rstrip(")")) > 0.1
