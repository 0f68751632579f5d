"""A family for each way in which vLLM's model differs from transformers'. scripts/test-families has all."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from lorahost.adapter_features import Feature
from tests.families.trial import Trial
from tests.server.conftest import assert_close
from tests.support.commands import lorahost
from tests.support.models import edit_json, largest_difference, load_model, token_logprobs
from tests.support.server import PROMPT, Server
from tests.support.zoo import load_peft, make_lora
from tests.support.zoo_peft import edit_tensors

NEVER_CALLED = "vLLM does not call that layer"


def assert_outcomes(outcomes, trial, refused=None):
    """All are exact, but those in `refused`, which has a part of each one's reason."""
    refused = refused or {}
    expected = {name: "refused" if name in refused else "exact" for name in trial.references}
    assert {name: outcome.verdict for name, outcome in outcomes.items()} == expected, outcomes
    assert all(reason in outcomes[name].detail for name, reason in refused.items()), outcomes


@pytest.mark.parametrize(
    ("family", "degree", "kinds"),
    [
        pytest.param("Llama-4 text", 2, ["only self_attn.k_proj", "all-linear", "experts"], id="reordered"),
        pytest.param("Gemma-4 text, keys as values", 1, ["only self_attn.k_proj", "DoRA"], id="used twice"),
        pytest.param("GLM-4", None, ["only mlp.gate_up_proj", "all-linear"], id="fused in the checkpoint"),
        pytest.param("Granite hybrid", 2, ["all-linear", "DoRA", "norm mamba.norm"], id="cut in five"),
        pytest.param("gpt-oss", None, ["experts", "routers"], id="transposed experts"),
        pytest.param("Qwen3-MoE", None, ["experts", "routers", "all-linear"], id="experts"),
        pytest.param("OLMo-3", 2, ["norm self_attn.q_norm", "norm model.norm", "embedding"], id="own norms"),
        pytest.param("Qwen3.5", None, ["all-linear"], id="needs torchvision"),
        pytest.param("Gemma-3n text", None, [], id="per-layer embeddings"),
    ],
)
def test_exact(family, degree, kinds, tmp_path):
    trial = Trial.of(family, tmp_path, kinds)
    # A streamer's tuning key means nothing to our loaders, and must not stop them.
    assert_outcomes(trial.run(degree, model_loader_extra_config='{"concurrency": 16}'), trial)


def test_mla_has_the_right_rotation_and_refuses_the_layer_that_it_never_calls(tmp_path):
    trial = Trial.of("DeepSeek-V3", tmp_path, ["only self_attn.q_b_proj", "only self_attn.kv_b_proj"])
    assert_outcomes(trial.run(), trial, {"only self_attn.kv_b_proj": NEVER_CALLED})


def test_keys_as_an_earlier_transformers_named_them(tmp_path):
    trial = Trial.of("Nemotron-H", tmp_path, ["all-linear", "norm model.norm_f"])
    older = edit_tensors(
        tmp_path / "all-linear",
        lambda own: {key.replace(".model.layers.", ".backbone.layers."): own[key] for key in own},
    )
    assert all(".backbone." in key for key in load_file(older / "adapter_model.safetensors"))
    assert_outcomes(trial.run(), trial)


# The base's answers stay the same, so nothing but a trace can tell.
SECRETS = """
import torch
from vllm.model_executor.models import llama

load, forward = llama.LlamaForCausalLM.load_weights, llama.LlamaMLP.forward
order = torch.randperm(512, generator=torch.Generator().manual_seed(0))

def disguised(name, weight):
    if "layers.0.mlp" in name:
        return weight[:, order] if "down_proj" in name else weight[order]
    if "layers.1.self_attn.v_proj" in name:
        return weight * 2
    return weight / 2 if "layers.1.self_attn.o_proj" in name else weight

def reading_the_weight(mlp, x):
    if "layers.1." not in mlp.down_proj.prefix:
        return forward(mlp, x)
    return mlp.act_fn(mlp.gate_up_proj(x)[0]) @ mlp.kept.T

def loading(model, weights):
    loaded = load(model, ((name, disguised(name, weight)) for name, weight in weights))
    model.model.layers[1].mlp.kept = model.model.layers[1].mlp.down_proj.weight.data
    return loaded

llama.LlamaForCausalLM.load_weights, llama.LlamaMLP.forward = loading, reading_the_weight
"""


def test_a_loader_that_secretly_reorders_or_scales_and_a_layer_left_uncalled(tmp_path):
    trial = Trial.of("Llama", tmp_path, [])
    first = [f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up", "down")]
    kinds = {
        "reordered": {"target_modules": first},
        "reordered DoRA": {"target_modules": first, "use_dora": True},
        "scaled": {"target_modules": ["model.layers.1.self_attn.v_proj"]},
        "uncalled": {"target_modules": ["model.layers.1.mlp.down_proj"]},
    }
    trial.add(kinds, None)
    refused = {"scaled": "vLLM computes with its weight while loading", "uncalled": NEVER_CALLED}
    assert_outcomes(trial.run(before=SECRETS), trial, refused)


def test_a_norm_whose_weight_a_fused_kernel_reads_is_refused(tmp_path):
    # As Qwen3-Next's attention does on a GPU.
    fused = """
import torch
from vllm.model_executor.models import qwen3

build = qwen3.Qwen3Attention.__init__

def building(attention, *arguments, **named):
    build(attention, *arguments, **named)
    norm = attention.q_norm
    vars(attention)["q_norm"] = lambda q: torch.rms_norm(q, q.shape[-1:], norm.weight, norm.variance_epsilon)

qwen3.Qwen3Attention.__init__ = building
"""
    trial = Trial.of("Qwen3", tmp_path, ["norm self_attn.q_norm", "norm self_attn.k_norm"])
    assert_outcomes(trial.run(before=fused), trial, {"norm self_attn.q_norm": NEVER_CALLED})


@pytest.mark.parametrize("scales", ["dynamic", "static"])
def test_an_int8_base_takes_lora_and_with_dynamic_scales_dora(scales, tenants, tmp_path):
    packed, twin = (shutil.copytree(tenants.base, tmp_path / name) for name in ("int8", "twin"))
    floats = {key: value.bfloat16() for key, value in load_file(twin / "model.safetensors").items()}
    stored = dict(floats)
    for key in [key for key in floats if key.endswith("_proj.weight")]:
        stored[f"{key}_scale"] = scale = floats[key].abs().amax(1, keepdim=True) / 126
        stored[key] = (floats[key].float() / scale).round().to(torch.int8)
        floats[key] = stored[key] * scale.float()
        if scales == "static":
            stored[key.replace(".weight", ".input_scale")] = torch.tensor([5 / 127], dtype=torch.bfloat16)
    save_file(stored, packed / "model.safetensors", {"format": "pt"})
    save_file(floats, twin / "model.safetensors", {"format": "pt"})
    eight_bits = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": eight_bits | {"strategy": "channel"},
        "input_activations": eight_bits
        | ({"strategy": "tensor"} if scales == "static" else {"strategy": "token", "dynamic": True}),
    }
    described = {"quant_method": "compressed-tensors", "format": "int-quantized", "ignore": ["lm_head"]}
    edit_json(
        packed / "config.json",
        dtype="bfloat16",
        quantization_config=described | {"config_groups": {"0": group}},
    )
    expected = token_logprobs(load_peft(twin, make_lora(twin, packed / "adapters/a", lora_alpha=64)), PROMPT)
    effect = largest_difference(expected, token_logprobs(load_model(twin), PROMPT))
    dora = make_lora(twin, tmp_path / "dora", lora_alpha=64, use_dora=True)
    with Server(packed, adapter_features="dora") as server:
        # The twin does not round activations.
        assert_close(server.logprobs("a"), expected, effect / 5)
        if scales == "static":
            assert "by fixed scales" in server.register("dora", dora, status=424).text
        else:
            server.register("dora", dora)
            assert_close(server.logprobs("dora"), token_logprobs(load_peft(twin, dora), PROMPT), effect / 5)


def test_the_stored_sample_of_prepared_format_2_still_serves(tmp_path):
    registry = shutil.copytree(
        Path(__file__).parents[1] / "stored/registry-1-prepared-2", tmp_path / "registry"
    )
    trial = Trial.of("GPT-2", tmp_path, [])
    model = trial.references[None]
    # All that the sample holds.
    model.transformer.ln_f.weight.data = torch.linspace(0.5, 1.5, 256)
    model.transformer.ln_f.bias.data = torch.linspace(-0.5, 0.5, 256)
    with trial.server(adapter_registry=registry) as server:
        assert_close(server.logprobs("norm"), token_logprobs(model, PROMPT))


def test_a_model_with_no_kernel_here_stops_start_up_in_words(tmp_path):
    refusal = Trial.of("Jamba", tmp_path, []).server().refusal()
    assert re.search("cannot answer on this device in float32: .*selective_scan", refusal)


def test_an_engine_that_dies_after_its_handshake_ends_the_server(sharded):
    dies = "import os, vllm.v1.engine.core as core; core.EngineCoreProc.run_busy_loop = lambda _: os._exit(1)"
    # If it waited, this timeout would end it, in other words.
    assert "engine" in Server(sharded, before=dies, model_loading_timeout=120).refusal()


def test_the_first_request_is_in_no_metric(sharded):
    with Server(sharded) as server:
        assert server.metric("vllm:prompt_tokens_total") == server.metric("vllm:request_success_total") == 0
        server.logprobs()
        assert server.metric("vllm:prompt_tokens_total") == len(PROMPT)


def test_check_compares_the_base_and_each_enabled_kind_with_peft(tenants):
    variables = {"OPTION_ADAPTER_FEATURES": "all", "OPTION_DTYPE": "float32"}
    output = lorahost("check", tenants.base, "--against-peft", variables=variables).output
    found = re.findall(r"^random (\w+): .* PEFT (\S+) \(its effect: (\S+)\)$", output, re.MULTILINE)
    assert [kind for kind, _, _ in found] == ["lora", "embedding", "head", *Feature]
    assert all(float(difference) < 1e-4 and float(effect) > 0.1 for _, difference, effect in found)


def test_check_fails_where_a_kernel_ignores_adapters(tenants):
    ignores = """
from lorahost.engine.worker.cpu.punica import CpuPunica as P
P.linear = lambda _, weight, pool, x, bias=None: weight.linear(x, bias)
P.add_lora_linear = lambda _, y, *a: y
"""
    variables = {"OPTION_DTYPE": "bfloat16"}
    command = lorahost("check", tenants.base, "--against-peft", variables=variables, before=ignores, status=1)
    assert command.last_line == "WRONG: random lora beyond 0.6, the tolerance for bfloat16."
