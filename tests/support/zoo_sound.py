"""Adapters that must be served exactly. A builder returns None where its kind does not fit the family."""

import json
import shutil
import tarfile
from functools import partial

import peft
import torch
import transformers
from safetensors.torch import load_file

from tests.support.models import EOS, VOCAB, edit_json
from tests.support.zoo_foreign import to_mistral, to_mlx, to_tensorrt, write_peft
from tests.support.zoo_peft import (
    CONFIG,
    WEIGHTS,
    Case,
    edit_tensors,
    family_of,
    is_tied,
    make_adapter,
    make_lora,
)

ADDED_TOKENS = ("<|user|>", "<|bot|>", "<|done|>")
ADDED_IDS = (VOCAB, VOCAB + 1, VOCAB + 2)
OWN_TEMPLATE = (
    "{% for m in messages %}<|user|>{{ m.content }}<|done|>{% endfor %}"
    "{% if add_generation_prompt %}<|bot|>{% endif %}"
)
ENDS = ["embed_tokens", "lm_head"]
NORMS = ["input_layernorm", "post_attention_layernorm", "norm"]
ATTENTION = ["q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj"]


def lora(base, out, features=(), *, ids=(), vocab_size=None, saving=None, only=None, **options):
    if only and not only(base):
        return None
    # PEFT runs nothing but plain LoRA on experts.
    targets = ATTENTION if _is_moe(base) and options else "all-linear"
    config = peft.LoraConfig(**{"r": 8, "lora_alpha": 16, "target_modules": targets} | options)
    make_adapter(base, out, config, vocab_size=vocab_size, **saving or {})
    return Case(out, out, set(features), vocab_size or VOCAB, tuple(ids))


def kind(*features, **options):
    return partial(lora, features=features, **options)


def _is_moe(base):
    return family_of(base) == "mixtral"


def _is_dense(base):
    return not _is_moe(base)


def _has_biases(base):
    return family_of(base) == "qwen2"


def _is_untied(base):
    return not is_tied(base)


def rewritten(write, build=lora):
    """The reference is PEFT's own folder. `write(reference, folder)` returns what to register."""

    def builder(base, out):
        case = build(base, out / "reference")
        if case:
            case.src = write(case.reference, out / "source")
        return case

    return builder


def renamed(rename):
    def write(reference, folder):
        shutil.copytree(reference, folder)
        return edit_tensors(folder, lambda tensors: {rename(key): value for key, value in tensors.items()})

    return rewritten(write)


def cast(dtype):
    def builder(base, out):
        edit_tensors(make_lora(base, out), lambda tensors: {k: v.to(dtype) for k, v in tensors.items()})
        return Case(out, out)

    return builder


def _as_pickle(reference, folder):
    folder.mkdir()
    shutil.copy(reference / CONFIG, folder)
    torch.save(load_file(reference / WEIGHTS), folder / "adapter_model.bin")
    return folder


def _as_archive(reference, folder):
    with tarfile.open(folder.with_suffix(".tar.gz"), "w:gz", compresslevel=1) as archive:
        archive.add(reference, "run/final")
    return folder.with_suffix(".tar.gz")


def _from_windows(reference, folder):
    shutil.copytree(reference, folder)
    (folder / CONFIG).write_text((reference / CONFIG).read_text(), encoding="utf-8-sig", newline="\r\n")
    (folder / f"._{WEIGHTS}").write_bytes(b"\0\5\26\7")
    return folder


def _as_qlora(reference, folder):
    shutil.copytree(reference, folder)
    edit_json(folder / CONFIG, base_model_name_or_path="unsloth/llama-2-7b-bnb-4bit", lora_dropout=0.1)
    return folder


def _other_fusion(base, out):
    """Fused projections for a base that has them split, and the reverse."""
    if _is_moe(base):
        return None
    generator = torch.Generator().manual_seed(0)
    groups = {
        "self_attn.qkv_proj": {"q_proj": 256, "k_proj": 128, "v_proj": 128},
        "mlp.gate_up_proj": {"gate_proj": 512, "up_proj": 512},
    }
    fused, split = {}, {}
    for path, members in ((f"model.layers.{n}.{k}", v) for n in range(2) for k, v in groups.items()):
        a = torch.randn(8, 256, generator=generator) * 0.04
        b = torch.randn(sum(members.values()), 8, generator=generator) * 0.02
        if family_of(base) == "phi3" and "k_proj" in members:
            b[256:384] = 0
        fused[path] = (a, b)
        for member, rows in zip(members, b.split(list(members.values())), strict=True):
            if rows.any():
                split[f"{path.rpartition('.')[0]}.{member}"] = (a, rows)
    src, reference = (split, fused) if family_of(base) == "phi3" else (fused, split)
    options = {"r": 8, "lora_alpha": 16}
    return Case(
        write_peft(out / "source", src, **options), write_peft(out / "reference", reference, **options)
    )


def _single_experts(base, out):
    """Mixtral as it was trained before transformers stacked its experts."""
    if _is_dense(base):
        return None
    generator = torch.Generator().manual_seed(0)
    shapes = {"gate": (4, 256)}
    for index in range(4):
        shapes |= {f"experts.{index}.w{n}": (256, 512) if n == 2 else (512, 256) for n in (1, 2, 3)}
    pairs = {
        f"model.layers.{number}.block_sparse_moe.{path}": (
            torch.randn(4, columns, generator=generator) * 0.04,
            torch.randn(rows, 4, generator=generator) * 0.03,
        )
        for number in range(2)
        for path, (rows, columns) in shapes.items()
    }
    return Case(write_peft(out, pairs, r=4, lora_alpha=8), out)


def _adalora(base, out, *, pruned):
    def prune(model):
        masks = {}
        for name, parameter in model.named_parameters():
            if "lora_E" in name:
                kept = len(masks) * 5 % 12
                parameter[kept:] = 0
                masks[name.removeprefix("base_model.model.")] = [rank < kept for rank in range(12)]
        model.peft_config["default"].rank_pattern = masks

    config = peft.AdaLoraConfig(init_r=12, lora_alpha=32, total_step=10, target_modules=ATTENTION)
    return Case(make_adapter(base, out, config, change=prune if pruned else None), out)


def _ia3(base, out, *, head=False):
    inputs = ["o_proj"] if _is_moe(base) else ["down_proj"]
    targets = ["k_proj", "v_proj", "qkv_proj", *inputs, *(["lm_head"] if head else [])]
    config = peft.IA3Config(target_modules=targets, feedforward_modules=inputs)
    return Case(make_adapter(base, out, config), out, {"ia3", "vocabulary"} if head else {"ia3"})


def _untouched_copies(base, out):
    def restore(model):
        for module in model.modules():
            if hasattr(module, "original_module"):
                module.modules_to_save["default"].weight.copy_(module.original_module.weight)

    config = peft.LoraConfig(lora_alpha=16, target_modules=ATTENTION, modules_to_save=ENDS + NORMS)
    return Case(make_adapter(base, out, config, change=restore), out)


def save_own_tokenizer(base, folder):
    """Three chat tokens, a template that uses them, and the last of them as a stop token."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(list(ADDED_TOKENS), special_tokens=True)
    tokenizer.eos_token, tokenizer.chat_template = ADDED_TOKENS[-1], OWN_TEMPLATE
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, ADDED_IDS[-1]]}))


def with_added_tokens(*features, **options):
    def builder(base, out):
        case = lora(base, out, {"tokens", *features}, ids=ADDED_IDS, vocab_size=VOCAB + 3, **options)
        if case:
            save_own_tokenizer(base, out)
        return case

    return builder


def _added_rows_only(base, out):
    ids = list(ADDED_IDS)
    indices = ids if is_tied(base) else dict.fromkeys(ENDS, ids)
    saving = {"save_embedding_layers": False}
    return with_added_tokens(trainable_token_indices=indices, saving=saving)(base, out)


def _is_mistral_shaped(base):
    return family_of(base) in ("llama", "mistral")


_dense = kind(only=_is_dense)
_EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]

SOUND = {
    "plain": lora,
    "rank_1": kind(r=1, lora_alpha=4),
    "rank_13": kind(r=13),
    "rank_128": kind(r=128, lora_alpha=64),
    "rslora": kind(use_rslora=True, r=16, lora_alpha=8),
    "patterns": kind(
        rank_pattern={"o_proj": 4, r"layers\.1\..*v_proj": 16},
        alpha_pattern={"model.layers.0.self_attn.o_proj": 40, "down_proj": 4},
    ),
    "target_list": kind(target_modules=["q_proj", "v_proj", "qkv_proj"]),
    "target_regex": kind(target_modules=r".*\.1\.self_attn\.(o|v|qkv)_proj", only=_is_dense),
    "target_paths": kind(target_modules=[f"model.layers.{n}.self_attn.o_proj" for n in range(2)]),
    "excluded": kind(target_modules=ATTENTION, exclude_modules=["layers.1.self_attn.o_proj"]),
    "one_layer": kind(target_modules=ATTENTION, layers_to_transform=[0], layers_pattern="layers"),
    "embedding": kind(target_modules=["embed_tokens", "o_proj"]),
    "head": kind(target_modules=["lm_head", "o_proj"]),
    "embedding_and_head": kind(target_modules=[*ENDS, "o_proj"]),
    "embedding_tied_to_head": kind(target_modules=["embed_tokens"], ensure_weight_tying=True, only=is_tied),
    "other_fusion": _other_fusion,
    "experts": kind(target_modules=[], target_parameters=_EXPERTS, only=_is_moe),
    "experts_down_only": kind(target_modules=["o_proj"], target_parameters=_EXPERTS[1:], only=_is_moe),
    "experts_one_by_one": _single_experts,
    "float16": cast(torch.float16),
    "bfloat16": cast(torch.bfloat16),
    "float64": cast(torch.float64),
    "qlora": rewritten(_as_qlora),
    "keys_bare": renamed(lambda key: key.removeprefix("base_model.model.")),
    "keys_default": renamed(lambda key: key.removesuffix("weight") + "default.weight"),
    "keys_wrapped": renamed(
        lambda key: "module." + key.replace(".layers", "._orig_mod.language_model.layers")
    ),
    "pickle": rewritten(_as_pickle),
    "archive": rewritten(_as_archive),
    "windows_and_macos": rewritten(_from_windows),
    "pissa": kind(init_lora_weights="pissa", target_modules=ATTENTION),
    "olora": kind(init_lora_weights="olora", lora_alpha=8),
    "adalora": partial(_adalora, pruned=False),
    "adalora_pruned": partial(_adalora, pruned=True),
    "mlx": rewritten(to_mlx, _dense),
    "mlx_dora": rewritten(to_mlx, kind("dora", use_dora=True)),
    "mistral_finetune": rewritten(to_mistral, kind(only=_is_mistral_shaped)),
    "tensorrt": rewritten(to_tensorrt, _dense),
    "dora": kind("dora", use_dora=True),
    "dora_rslora": kind("dora", use_dora=True, use_rslora=True, lora_alpha=6),
    "dora_olora": kind("dora", use_dora=True, init_lora_weights="olora", lora_alpha=8),
    "dora_on_ends": kind("dora", "vocabulary", use_dora=True, target_modules=[*ENDS, "o_proj"]),
    "dora_bias": kind("dora", "bias", use_dora=True, bias="all", only=_has_biases),
    "ia3": _ia3,
    "ia3_on_head": partial(_ia3, head=True),
    "bias_all": kind("bias", bias="all", target_modules=["o_proj"], only=_has_biases),
    "bias_lora_only": kind("bias", bias="lora_only", target_modules=["v_proj"], only=_has_biases),
    "lora_bias": kind("bias", lora_bias=True),
    "saved_norms": kind("norms", modules_to_save=NORMS),
    "saved_head": kind("vocabulary", modules_to_save=["lm_head"]),
    "saved_embedding": kind("vocabulary", modules_to_save=["embed_tokens"]),
    "saved_both": kind("vocabulary", modules_to_save=ENDS),
    "saved_tied": kind("vocabulary", modules_to_save=ENDS[:1], ensure_weight_tying=True, only=is_tied),
    "saved_untouched": _untouched_copies,
    "trained_tokens": kind("tokens", ids=(5, 70, 300), trainable_token_indices=[70, 5, 300]),
    "trained_tokens_by_layer": kind(
        "tokens", ids=(5, 9, 70), trainable_token_indices={"embed_tokens": [5, 70], "lm_head": [9, 70]}
    ),
    "trained_tokens_head_lora": kind(
        "tokens", ids=(5,), trainable_token_indices=[5], target_modules=["lm_head"], only=_is_untied
    ),
    "added_tokens_saved": with_added_tokens("vocabulary", modules_to_save=ENDS),
    "added_tokens_saved_embedding": with_added_tokens("vocabulary", modules_to_save=ENDS[:1]),
    "added_tokens_lora": with_added_tokens(target_modules=[*ENDS, "o_proj"]),
    "added_tokens_trained": with_added_tokens(trainable_token_indices=list(ADDED_IDS)),
    "added_tokens_untrained": with_added_tokens(target_modules=ATTENTION),
    "added_rows_only": _added_rows_only,
    "smaller_vocabulary": kind("tokens", vocab_size=VOCAB - 20, target_modules=[*ENDS, "o_proj"]),
    "smaller_vocabulary_saved": kind("tokens", "vocabulary", vocab_size=VOCAB - 20, modules_to_save=ENDS),
    "everything": with_added_tokens(
        "dora",
        "norms",
        "vocabulary",
        use_dora=True,
        use_rslora=True,
        lora_alpha=6,
        modules_to_save=ENDS + NORMS,
    ),
}
