"""What an adapter costs, what it asks of the base, and the corners that the zoo leaves out."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import load_file

from lorahost.adapters.prepared import peak_of
from lorahost.errors import AdapterRefused
from tests.adapters.conftest import base_of
from tests.adapters.test_exact import assert_exact
from tests.support.models import VOCAB, edit_json, make_model
from tests.support.zoo import SOUND, make_lora
from tests.support.zoo_broken import PREFIX, edited, pickled, small
from tests.support.zoo_foreign import pairs_of, to_mlx, to_tensorrt, write_peft
from tests.support.zoo_peft import CONFIG, WEIGHTS, edit_tensors, write_tensors


def parts_of(preparation, module):
    tensors = load_file(preparation.prepared.path)
    return {key.partition(":")[2]: value for key, value in tensors.items() if key.startswith(f"{module}:")}


@pytest.mark.parametrize("name", ["plain", "dora", "lora_bias", "ia3", "trained_tokens", "other_fusion"])
def test_the_bases_weights_are_not_read(name, tiny, prepare, tmp_path):
    asked = []
    prepare(
        SOUND[name](tiny("llama"), tmp_path).src, replace(base_of(tiny("llama")), read_weight=asked.append)
    )
    assert asked == []


def test_pissa_is_refused_on_a_quantised_base(tiny, adapter, prepare):
    edit_json(adapter / CONFIG, init_lora_weights="pissa")
    with pytest.raises(AdapterRefused, match=r"PiSSA needs .* quantised"):
        prepare(adapter, replace(base_of(tiny("llama")), read_weight=lambda name: None))


@pytest.mark.parametrize("method", ["gaussian", "orthogonal", "mica", "nora"])
def test_initialisations_that_leave_the_base_alone(method, tiny, prepare, tmp_path):
    make_lora(tiny("llama"), tmp_path, init_lora_weights=method, lora_alpha=48, target_modules=["o_proj"])
    assert_exact(prepare(tmp_path).prepared, tiny("llama"), tmp_path)


def test_all_zero_adapter_is_prepared_with_a_warning(adapter, prepare):
    edit_tensors(adapter, lambda own: {key: value * ("lora_A" in key) for key, value in own.items()})
    preparation = prepare(adapter)
    assert not preparation.prepared.header().tensors
    assert "all zero" in preparation.warnings[0]


def test_selected_layers_without_tensors_stay_as_in_the_base(tiny, prepare, tmp_path):
    edit_json(small(tmp_path) / CONFIG, target_modules=["o_proj", "down_proj"])
    preparation = prepare(tmp_path)
    assert_exact(preparation.prepared, tiny("llama"), tmp_path)
    assert "2 layers that have no tensors" in preparation.warnings[0]


def test_unknown_fields_at_an_empty_value_are_harmless(adapter, plain, prepare):
    edit_json(adapter / CONFIG, new_config=None, use_new=False, new_pattern={}, fan_in_fan_out=None)
    assert prepare(adapter).prepared.digest == prepare(plain).prepared.digest


def test_patterns_match_the_names_of_the_model_that_was_trained(prepare, tmp_path):
    expected = small(tmp_path / "expected")
    edit_json(expected / CONFIG, alpha_pattern={"layers.1.self_attn.o_proj": 4})
    wrapped = shutil.copytree(expected, tmp_path / "wrapped")
    edit_tensors(
        wrapped, lambda own: {k.replace(".layers", ".language_model.layers"): v for k, v in own.items()}
    )
    edit_json(
        wrapped / CONFIG,
        target_modules=".*language_model.*o_proj",
        alpha_pattern={"^model.language_model.layers.1.*": 4},
    )
    assert prepare(wrapped).prepared.digest == prepare(expected).prepared.digest


@pytest.mark.parametrize(("changed", "parts"), [(0, set()), (256, {"rows", "row_ids"}), (257, {"weight"})])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_saved_head_costs_only_the_rows_that_differ(changed, parts, dtype, tiny, prepare, tmp_path):
    head = base_of(tiny("llama")).read_weight("lm_head.weight").to(dtype, copy=True)
    head[:changed, 0] += 1
    preparation = prepare(
        edited({f"{PREFIX}lm_head.weight": head}, modules_to_save=["lm_head"])(None, tmp_path)
    )
    assert parts_of(preparation, "lm_head").keys() == parts


def test_a_wider_copy_of_a_narrow_base_costs_nothing(tiny, prepare, tmp_path):
    base = base_of(tiny("llama"))
    src = edited({f"{PREFIX}lm_head.weight": base.read_weight("lm_head.weight")})(None, tmp_path)
    narrow = replace(base, read_weight=lambda name: base.read_weight(name).bfloat16())
    assert parts_of(prepare(src, narrow), "lm_head") == {}


def test_differing_copies_of_a_tied_matrix_are_refused(prepare, tmp_path):
    copies = {"model.embed_tokens": torch.ones(VOCAB, 256), "lm_head": torch.zeros(VOCAB, 256)}
    src = edited({f"{PREFIX}{name}.weight": copy for name, copy in copies.items()})(None, tmp_path)
    with pytest.raises(AdapterRefused, match="differing copies"):
        prepare(src, "qwen2")


def test_a_tied_pair_saved_once_serves_the_head_too(tiny, prepare, tmp_path):
    make_lora(tiny("gemma2"), tmp_path / "peft", target_modules=["embed_tokens"], ensure_weight_tying=True)
    edit_tensors(tmp_path / "peft", lambda own: {k: v for k, v in own.items() if "lora_embedding" in k})
    assert_exact(prepare(tmp_path / "peft", "gemma2").prepared, tiny("gemma2"), tmp_path / "peft")

    b, a = (tensor for _, tensor in sorted(load_file(tmp_path / "peft" / WEIGHTS).items(), reverse=True))
    edit_json(small(tmp_path / "small") / CONFIG, use_dora=False)
    mlx = to_mlx(tmp_path / "small", tmp_path / "mlx")
    write_tensors(
        mlx / "adapters.safetensors", {"model.embed_tokens.lora_a": a.T, "model.embed_tokens.lora_b": b.T}
    )
    assert_exact(prepare(mlx, "gemma2").prepared, tiny("gemma2"), tmp_path / "peft")


def test_weight_tying_passes_over_a_regex_that_needs_a_prefix(tiny, prepare, tmp_path):
    make_lora(tiny("qwen2"), tmp_path, target_modules=r".*\.embed_tokens", ensure_weight_tying=True)
    assert_exact(prepare(tmp_path, "qwen2").prepared, tiny("qwen2"), tmp_path)


def test_split_dora_on_a_fused_base_leaves_other_projections_alone(tiny, prepare, tmp_path):
    fused = make_lora(tiny("phi3"), tmp_path / "fused", target_modules=["qkv_proj"], use_dora=True)
    tensors, magnitudes = load_file(fused / WEIGHTS), {}
    for module in pairs_of(fused)[0]:
        magnitude = tensors[f"{PREFIX}{module}.lora_magnitude_vector"]
        magnitude[256:] = base_of(tiny("phi3")).read_weight(f"{module}.weight")[256:].norm(dim=1)
        tensors[f"{PREFIX}{module}.lora_B.weight"][256:] = 0
        magnitudes[f"{PREFIX}{module.replace('qkv', 'q')}.lora_magnitude_vector"] = magnitude[:256]
    edit_tensors(fused, lambda _: tensors)
    pairs = {module.replace("qkv", "q"): (a, b[:256]) for module, (a, b) in pairs_of(fused)[0].items()}
    split = write_peft(tmp_path / "split", pairs, r=8, lora_alpha=16, use_dora=True)
    edit_tensors(split, lambda own: own | magnitudes)
    assert_exact(prepare(split, "phi3").prepared, tiny("phi3"), fused)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_tensorrt_files_in_half_precision_equal_the_peft_folder(dtype, adapter, prepare, tmp_path):
    edit_tensors(adapter, lambda own: {key: value.to(dtype) for key, value in own.items()})
    packed = to_tensorrt(adapter, tmp_path / "packed", dtype)
    assert prepare(packed).prepared.digest == prepare(adapter).prepared.digest


def test_only_an_adapter_that_changes_a_norms_bias_is_format_2(tiny, prepare, adapter, tmp_path):
    base = base_of(tiny("llama"))
    modules = base.layout.modules | {"model.norm": replace(base.layout.modules["model.norm"], has_bias=True)}
    base = replace(base, layout=replace(base.layout, modules=modules), read_weight=lambda _: torch.zeros(256))
    src = edited({f"{PREFIX}model.norm.bias": torch.ones(256)}, bias="all")(None, tmp_path / "biased")
    summary = prepare(src, base).prepared.summary
    assert (summary.format, summary.features) == (2, ("norms",))
    assert prepare(adapter).prepared.summary.format == 1


def test_weights_in_several_files_with_an_index(prepare, plain, adapter):
    tensors = load_file(adapter / WEIGHTS)
    files = split_torch_state_dict_into_shards(
        tensors, filename_pattern="adapter_model{suffix}.safetensors", max_shard_size=100_000
    )
    for name, keys in files.filename_to_tensors.items():
        write_tensors(adapter / name, {key: tensors[key] for key in keys})
    (adapter / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": files.tensor_to_filename}))
    (adapter / WEIGHTS).unlink()
    assert prepare(adapter).prepared.digest == prepare(plain).prepared.digest
    (adapter / name).unlink()
    with pytest.raises(AdapterRefused, match=name):
        prepare(adapter)


def test_an_untrained_pair_is_dropped_before_its_layer_is_looked_for(prepare, plain, adapter):
    stem = f"{PREFIX}model.layers.1.self_attn.absent_proj"
    pair = {f"{stem}.lora_A.weight": torch.ones(8, 256), f"{stem}.lora_B.weight": torch.zeros(256, 8)}
    edit_tensors(adapter, lambda own: own | pair)
    assert prepare(adapter).prepared.digest == prepare(plain).prepared.digest
    edit_tensors(adapter, lambda own: own | {f"{stem}.lora_B.weight": torch.ones(256, 8)})
    with pytest.raises(AdapterRefused, match="absent_proj"):
        prepare(adapter)


def test_padding_of_experts_counts_towards_the_size_limit(prepare, tmp_path):
    pair = (torch.ones(64, 256), torch.ones(512, 64))
    write_peft(tmp_path, {"model.layers.1.block_sparse_moe.experts.0.w1": pair}, r=64)
    assert prepare(tmp_path, "mixtral").prepared.summary.rank == 64
    with pytest.raises(AdapterRefused, match="every expert at the same rank"):
        prepare(tmp_path, "mixtral", max_size=500_000)


def test_expert_adapter_of_a_shallower_model_is_refused(prepare, tmp_path):
    shallow = make_model(tmp_path / "base", "mixtral", num_hidden_layers=1)
    with pytest.raises(AdapterRefused, match=r"end at model\.layers\.0"):
        prepare(SOUND["experts"](shallow, tmp_path / "adapter").src, "mixtral")


def test_pickled_views_count_at_their_full_size(prepare, tmp_path):
    src = pickled(lambda own: dict.fromkeys(own, torch.ones(1).expand(2**20, 2**20)))(None, tmp_path)
    with pytest.raises(AdapterRefused, match="expands to"):
        prepare(src)


def test_code_and_findings_travel_with_the_adapter(adapter, prepare):
    (adapter / "model.py").write_text("raise SystemExit\n")
    preparation = prepare(adapter)
    assert preparation.prepared.read_file("model.py") == b"raise SystemExit\n"
    assert preparation.findings[:3] == [("Format", "PEFT"), ("Kind", "LoRA"), ("Ranks", "8")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("odd", [torch.nan, torch.inf, -torch.inf, -8.0, 8.0])
def test_the_peak_is_found_wherever_it_lies(odd, dtype):
    # Vector code treats the start, the middle and the tail of a row differently.
    for place in range(3 * 67):
        tensor = torch.ones(3, 67, dtype=dtype)
        tensor.view(-1)[place] = odd
        assert [peak_of(tensor), peak_of(tensor.T)] == pytest.approx([abs(odd)] * 2, nan_ok=True)
