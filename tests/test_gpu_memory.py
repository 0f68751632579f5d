"""What fits on a GPU, for published models' configs."""

import pytest
import torch
import transformers
from safetensors.torch import save_file

from lorahost.adapters.gpu_memory import GpuMemory
from lorahost.adapters.reservation import reserve
from lorahost.checkpoint.layout import build_empty_model, read_layout
from lorahost.checkpoint.model_files import open_model
from lorahost.commands.check_instance import memory_rows, what_will_not_fit
from lorahost.deploy.instances import gpus_of
from lorahost.settings import load_settings
from tests.support.commands import lorahost, shard
from tests.support.zoo import SOUND

GIB = 2**30
CONFIGS = {
    "Qwen3-30B-A3B": transformers.Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"], num_hidden_layers=48, head_dim=128,
        max_position_embeddings=40960,
    ),
    "Llama-3-8B": transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"], vocab_size=128256, intermediate_size=14336, num_key_value_heads=8,
        max_position_embeddings=8192,
    ),
    "Gemma-2-2B": transformers.Gemma2Config(architectures=["Gemma2ForCausalLM"]),
    "DeepSeek": transformers.DeepseekV3Config(architectures=["DeepseekV3ForCausalLM"], num_hidden_layers=4),
    "Qwen3-Next": transformers.Qwen3NextConfig(architectures=["Qwen3NextForCausalLM"], num_hidden_layers=8),
    "Falcon-H1": transformers.FalconH1Config(architectures=["FalconH1ForCausalLM"], num_hidden_layers=2),
}  # fmt: skip
NO_NEED = {"experts": 0, "embedding": 0}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Each has a config, and a weight so that it counts as a model."""
    root = tmp_path_factory.mktemp("configs")
    for name, config in CONFIGS.items():
        config.save_pretrained(root / name)
        save_file({"weight": torch.zeros(1, dtype=torch.bfloat16)}, root / name / "model.safetensors")
    return root


def plan(folder, instance, needed=NO_NEED, **options):
    settings = load_settings(folder, flags={name: str(value) for name, value in options.items()}).settings
    layout = read_layout(folder)
    memory = GpuMemory(settings, open_model(settings), layout, gpus_of(instance))
    return memory, memory.fit(reserve(settings, layout, []), needed)


@pytest.mark.parametrize("name", ["Qwen3-30B-A3B", "Llama-3-8B", "Gemma-2-2B"])
def test_the_weights_are_transformers_count(name, folders):
    memory, _ = plan(folders / name, "ml.p5.4xlarge")
    assert memory.weights == 2 * build_empty_model(folders / name).num_parameters()


@pytest.mark.parametrize(
    ("name", "degree", "tokens", "size"),
    [
        ("Llama-3-8B", 1, 1, 128 * 1024),
        ("Llama-3-8B", 4, 1, 32 * 1024),
        # Each of its 4 key-value heads is then on two ranks.
        ("Qwen3-30B-A3B", 8, 1, 96 * 1024 // 4),
        ("Gemma-2-2B", 1, 8192, 13 * (8192 + 4096) * 4096),
        ("DeepSeek", 8, 1, 4 * 576 * 2),
        ("Falcon-H1", 1, 1, 2 * 8 * 2 * 128 * 2),
        ("Qwen3-Next", 1, 1, 2 * 2 * 2 * 256 * 2),
    ],
)
def test_the_kv_cache(name, degree, tokens, size, folders):
    memory, _ = plan(folders / name, "ml.p5.48xlarge", tensor_parallel_degree=degree)
    assert memory.kv_cache_for(tokens) == size


def test_qwen3_30b_fits_80_gb_at_the_defaults(folders):
    memory, reserved = plan(folders / "Qwen3-30B-A3B", "ml.p5.4xlarge")
    assert (reserved.rank, reserved.optional_ranks) == (64, {"experts": 16, "embedding": 64})
    assert memory.slots(reserved)["experts"] == 48 * 128 * 3 * (2048 + 768) * 16 * 2 * 4
    assert memory.left_for_kv_cache(reserved) > 6 * GIB
    assert what_will_not_fit(memory, reserved) is None


@pytest.mark.parametrize(
    ("instance", "needed", "options", "rank"),
    [
        ("ml.p5e.48xlarge", 0, {"tensor_parallel_degree": 1}, 64),
        ("ml.p5.4xlarge", 0, {"max_loras": 8}, 8),
        ("ml.p5.4xlarge", 0, {"max_loras": 16, "max_lora_rank": 16}, 0),
        ("ml.p5.4xlarge", 20, {"max_model_len": "8K"}, 32),
        ("ml.p5.4xlarge", 0, {"max_expert_lora_rank": 64}, 64),
        ("ml.p5.4xlarge", 0, {"max_expert_lora_rank": 5}, 8),
    ],
)
def test_experts_get_what_is_set_or_needed_or_else_what_fits(instance, needed, options, rank, folders):
    _, reserved = plan(folders / "Qwen3-30B-A3B", instance, NO_NEED | {"experts": needed}, **options)
    assert reserved.optional_ranks["experts"] == rank


def test_layers_that_are_not_targeted_take_nothing(folders):
    memory, reserved = plan(folders / "Qwen3-30B-A3B", "ml.p5.4xlarge", lora_target_modules="o_proj")
    assert memory.slots(reserved) == {"linear": 48 * (4096 + 2048) * 64 * 2 * 4}


@pytest.mark.parametrize(
    ("name", "instance", "options", "words"),
    [
        ("Qwen3-30B-A3B", "ml.g6.2xlarge", {}, "The weights do not fit"),
        ("Qwen3-30B-A3B", "ml.p5.4xlarge", {"max_expert_lora_rank": 64}, "option.max_expert_lora_rank=64"),
        ("Llama-3-8B", "ml.g6.2xlarge", {"max_loras": 32}, "largest are for linear layers"),
        ("Llama-3-8B", "ml.g6.2xlarge", {"max_loras": 9}, "Set option.max_model_len=4096,"),
        (
            "Llama-3-8B",
            "ml.g6.2xlarge",
            {"kv_cache_memory_bytes": "8G"},
            "option.kv_cache_memory_bytes is more",
        ),
        ("Llama-3-8B", "ml.g6.2xlarge", {"tensor_parallel_degree": 2}, "this instance has 1"),
    ],
)
def test_what_will_not_fit_is_named(name, instance, options, words, folders):
    assert words in what_will_not_fit(*plan(folders / name, instance, **options))


def test_every_engine_needs_its_gpus_and_every_node_its_share(folders):
    def refusal(**options):
        return what_will_not_fit(*plan(folders / "Qwen3-30B-A3B", "ml.p5.48xlarge", **options))

    assert "set up for 16 GPUs" in refusal(tensor_parallel_degree=4, data_parallel_size=4)
    two_nodes = {"nnodes": "2", "master_addr": "first"}
    assert refusal(tensor_parallel_degree=4, pipeline_parallel_degree=4, **two_nodes) is None


def test_an_encoder_has_no_kv_cache_and_no_head(tmp_path):
    # One request would take 137 GiB of it.
    config = transformers.BertConfig(architectures=["BertModel"], max_position_embeddings=4_000_000)
    config.save_pretrained(tmp_path)
    save_file({"weight": torch.zeros(1, dtype=torch.bfloat16)}, tmp_path / "model.safetensors")
    settings, layout = load_settings(tmp_path).settings, read_layout(tmp_path, pools=True)
    memory = GpuMemory(settings, open_model(settings), layout, gpus_of("ml.g6.2xlarge"))
    reserved = reserve(settings, layout, [])
    assert what_will_not_fit(memory, reserved) is None
    assert dict(memory_rows(memory, reserved))["KV cache"].startswith("none")
    assert memory.slots(reserved)["embedding"] == settings.max_loras * 64 * (30522 + 768) * 2


def test_the_command_prints_the_sizes_and_judges_adapters_by_them(tiny, tmp_path):
    base = tiny("mixtral")
    adapter = SOUND["experts"](base, tmp_path / "experts").src
    variables = {"OPTION_ENABLE_LORA": "true", "OPTION_MAX_EXPERT_LORA_RANK": "0"}
    words = ("check", base, adapter, "--instance-type", "ml.g6.2xlarge")
    output = " ".join(lorahost(*words, variables=variables, status=1).output.split())
    for part in (
        "Set option.max_expert_lora_rank=",
        "OK: ml.g6.2xlarge",
        "Weights 0.01 GiB",
        "for linear layers",
        "GiB left",
    ):
        assert part in output


def test_float32_with_adapters_is_refused_for_a_gpu_only(tiny, tmp_path):
    folder, on = shard(tiny("llama"), tmp_path / "model"), {"OPTION_ENABLE_LORA": "true"}
    refused = lorahost("check", folder, "--instance-type", "ml.g6.2xlarge", variables=on, status=1)
    assert "Shard the model with --dtype bfloat16" in refused.last_line
    lorahost("check", folder, "--instance-type", "ml.g6.2xlarge")
    assert "no GPU" in lorahost("check", folder, "--instance-type", "ml.c6i.large", variables=on).output
    assert (
        "Try ml.g6.2xlarge" in lorahost("check", folder, "--instance-type", "g6.2xlarge", status=1).last_line
    )
