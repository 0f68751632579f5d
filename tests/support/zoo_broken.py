"""Adapters that must be refused, each with a pattern for its message. They fit every dense family."""

import os
import shutil

import numpy
import torch
import transformers
from safetensors.torch import load_file

from tests.support.models import VOCAB, edit_json
from tests.support.zoo_foreign import to_mistral, to_mlx, to_tensorrt, write_peft
from tests.support.zoo_peft import CONFIG, WEIGHTS, edit_tensors

PREFIX = "base_model.model."
LAYER = f"{PREFIX}model.layers.1.self_attn.o_proj"
A, B = f"{LAYER}.lora_A.weight", f"{LAYER}.lora_B.weight"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"


def small(out, *, layers=2, width=256):
    """A sound adapter at its defaults, written without loading a model."""
    generator = torch.Generator().manual_seed(0)
    pairs = {
        f"model.layers.{number}.self_attn.o_proj": (
            torch.randn(8, width, generator=generator) * 0.05,
            torch.randn(width, 8, generator=generator) * 0.05,
        )
        for number in range(layers)
    }
    return write_peft(out, pairs, r=8, lora_alpha=16)


def edited(tensors=None, **fields):
    """Sets tensors (None removes one) and fields of the config (... removes one)."""

    def builder(base, out):
        edit_json(small(out) / CONFIG, **fields)
        return edit_tensors(
            out, lambda own: {k: v for k, v in (own | (tensors or {})).items() if v is not None}
        )

    return builder


def with_file(name, change, start=small):
    """`change` takes the file's bytes, if any, and returns the new ones, or None to remove it."""

    def builder(base, out):
        path = start(out) / name
        content = change(path.read_bytes() if path.exists() else b"")
        path.unlink() if content is None else path.write_bytes(content)
        return out

    return builder


def converted(convert, **options):
    def start(out):
        edit_json(small(out / ".peft", **options) / CONFIG, use_dora=False)
        return convert(out / ".peft", out)

    return start


def pickled(value, keep=None):
    def builder(base, out):
        tensors = load_file(small(out) / WEIGHTS)
        torch.save(value(tensors), out / "adapter_model.bin")
        (out / WEIGHTS).unlink()
        if keep is not None:
            os.truncate(out / "adapter_model.bin", keep)
        return out

    return builder


class RunsCode:
    def __reduce__(self):
        return os.getpid, ()


def only_file(name):
    def builder(base, out):
        out.mkdir(parents=True, exist_ok=True)
        (out / name).write_bytes(b"data")
        return out

    return builder


def _two_checkpoints(base, out):
    shutil.copytree(small(out / "checkpoint-100"), out / "checkpoint-200")
    return out


def _tokens_without_rows(base, out):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<|new|>"])
    tokenizer.save_pretrained(small(out))
    return out


def _mlx(**fields):
    def builder(base, out):
        edit_json(converted(to_mlx)(out) / CONFIG, **fields)
        return out

    return builder


def _tensorrt_table(rows):
    def builder(base, out):
        numpy.save(converted(to_tensorrt)(out) / "model.lora_config.npy", numpy.array([rows], numpy.int32))
        return out

    return builder


def _pair(module, rows, columns, stem="lora_{}.weight"):
    return {
        f"{PREFIX}{module}.{stem.format('A')}": torch.ones(8, columns),
        f"{PREFIX}{module}.{stem.format('B')}": torch.ones(rows, 8),
    }


def _embedding(size):
    pair = _pair("model.embed_tokens", 256, size, "lora_embedding_{}")
    return edited(pair, target_modules=["o_proj", "embed_tokens"])


_TOKEN_ROWS = f"{PREFIX}model.embed_tokens.token_adapter.trainable_tokens_delta"
_ANOTHER_MODEL = "base model that it was trained on"

BROKEN = {
    "no_weights": (with_file(WEIGHTS, lambda _: None), "no adapter_model.safetensors"),
    "no_config": (with_file(CONFIG, lambda _: None), "no adapter_config.json"),
    "empty_weights": (with_file(WEIGHTS, lambda _: b""), "adapter_model.safetensors is empty"),
    "cut_weights": (with_file(WEIGHTS, lambda data: data[:-100]), "adapter_model.safetensors is cut off"),
    "no_tensors": (with_file(WEIGHTS, lambda _: b"\x08" + bytes(7) + b"{}      "), "holds no tensors"),
    "lfs_pointer": (with_file(WEIGHTS, lambda _: LFS_POINTER.encode()), "git lfs pull"),
    "empty_config": (with_file(CONFIG, lambda _: b""), "adapter_config.json is empty"),
    "cut_config": (with_file(CONFIG, lambda data: data[:-9]), "adapter_config.json is not valid JSON"),
    "cut_pickle": (pickled(dict, keep=5000), "adapter_model.bin .* cut off"),
    "pickled_code": (pickled(lambda tensors: tensors | {"x": RunsCode()}), "never loaded"),
    "pickled_list": (pickled(lambda tensors: list(tensors.values())), "must map names to tensors"),
    "two_checkpoints": (_two_checkpoints, "checkpoint-100.*checkpoint-200"),
    "whole_model": (only_file("config.json"), "whole model"),
    "gguf": (only_file("adapter.gguf"), "GGUF.*PEFT folder"),
    "tensorrt_engine": (only_file("rank0.engine"), "TensorRT-LLM engine"),
    "nan": (edited({B: torch.full((256, 8), torch.nan)}), "o_proj.lora_B.weight' holds NaN"),
    "infinity": (edited({A: torch.full((8, 256), torch.inf)}), "o_proj.lora_A.weight' holds NaN or inf"),
    "overflow_once_scaled": (edited(lora_alpha=1e300), "not finite"),
    "integers": (edited({A: torch.ones(8, 256, dtype=torch.int8)}), "int8"),
    "half_a_pair": (edited({B: None}), "o_proj' has half .* B matrix"),
    "not_gathered": (edited({A: torch.zeros(0)}), "ZeRO-3"),
    "narrower_model": (lambda base, out: small(out, width=128), rf"\[8, 128\].*{_ANOTHER_MODEL}"),
    "deeper_model": (lambda base, out: small(out, layers=3), f"layers.2.*{_ANOTHER_MODEL}"),
    "shallower_model": (lambda base, out: small(out, layers=1), "end at model.layers.0.*layers_to_transform"),
    "other_architecture": (edited(_pair("transformer.h.0.attn.c_attn", 256, 256)), "c_attn.* does not have"),
    "other_vocabulary": (_embedding(100), "vocabulary of 100 tokens"),
    "pair_on_a_norm": (edited(_pair("model.norm", 256, 256), target_modules=["o_proj", "norm"]), "neither"),
    "outside_targets": (edited(target_modules=["down_proj"]), "o_proj.*unused.*target_modules"),
    "outside_layers": (edited(layers_to_transform=0), "layers.1.*unused"),
    "excluded": (edited(exclude_modules=r".*\.1\..*"), "layers.1.*unused"),
    "stray_tensor": (edited({f"{LAYER}.alpha": torch.ones(1)}), "alpha' would go unused"),
    "stray_magnitude": (edited({f"{LAYER}.lora_magnitude_vector": torch.ones(256)}), "magnitude.*unused"),
    "stray_bias": (edited({f"{LAYER}.base_layer.bias": torch.ones(256)}), "has no bias"),
    "twice": (edited({A.removeprefix(PREFIX): torch.ones(8, 256)}), "same parameter"),
    "rank_of_another_run": (edited(r=16), "has rank 8.* says 16"),
    "dora_without_magnitude": (edited(use_dora=True), "no lora_magnitude_vector"),
    "random_where_absent": (edited(init_lora_weights=False, target_modules="all-linear"), "at random"),
    "saved_layer_absent": (edited(modules_to_save=["norm"]), "modules_to_save names model.norm"),
    "saved_linear_layer": (
        edited({f"{LAYER}.base_layer.weight": torch.ones(256, 256)}),
        "o_proj.weight' differs from the base's|quantised",
    ),
    "bias_on_head": (
        edited(
            {f"{PREFIX}lm_head.lora_B.bias": torch.ones(VOCAB)}
            | {f"{PREFIX}model.layers.{n}.self_attn.o_proj.lora_B.bias": torch.ones(256) for n in range(2)}
            | _pair("lm_head", VOCAB, 256),
            target_modules=["o_proj", "lm_head"],
            lora_bias=True,
        ),
        "bias of lm_head",
    ),
    "added_tokens_without_rows": (_embedding(VOCAB + 2), "save_embedding_layers=True"),
    "gap_in_added_rows": (
        edited({_TOKEN_ROWS: torch.ones(1, 256)}, trainable_token_indices=[VOCAB + 1]),
        "not every added token has a row",
    ),
    "trained_rows_absent": (edited(trainable_token_indices=[3]), "rows were not saved"),
    "tokenizer_without_rows": (_tokens_without_rows, r"<\|new\|>.*resize_token_embeddings"),
    "cut_tokenizer": (with_file("tokenizer.json", lambda _: b'{"model": {'), "tokenizer does not load"),
    "bad_template": (with_file("chat_template.jinja", lambda _: b"{% for %}"), "not valid Jinja"),
    "bad_stop_token": (with_file("generation_config.json", lambda _: b'{"eos_token_id": 999}'), "999"),
    "prompt_tuning": (edited(peft_type="PROMPT_TUNING"), "PROMPT_TUNING"),
    "prefix_tuning": (edited(peft_type="PREFIX_TUNING"), "PREFIX_TUNING"),
    "vera": (edited(peft_type="VERA"), "VERA"),
    "classifier": (edited(task_type="SEQ_CLS"), "SEQ_CLS"),
    "handwritten": (edited(peft_type=..., lora_alpha=..., alpha=16), "no peft_type.*lora_alpha"),
    "unknown_field": (edited(use_novelty=True), "use_novelty"),
    "activated_lora": (edited(alora_invocation_tokens=[1, 2]), "alora_invocation_tokens"),
    "layer_replication": (edited(layer_replication=[[0, 2], [1, 2]]), "layer_replication"),
    "block_diagonal": (edited(use_bdlora={"nblocks": 2}), "use_bdlora"),
    "pissa_niter": (edited(init_lora_weights="pissa_niter_4"), "randomised"),
    "loftq": (edited(init_lora_weights="loftq"), "LoftQ"),
    "corda": (edited(init_lora_weights="corda"), "path_initial_model_for_weight_conversion"),
    "bad_rank": (edited(r=0), "r: .*greater than 0"),
    "bad_regex": (edited(target_modules="(o_proj"), "not a regular expression"),
    "endless_regex": (edited(target_modules=r"(.|.|..)*(.)\2\2\2"), "too long to match"),
    "huge_regex": (edited(target_modules="((a{999}){999}){999}"), "too long to match"),
    "mlx_ambiguous_scale": (_mlx(lora_parameters={"rank": 8, "alpha": 16, "scale": 10}), "alpha and scale"),
    "mlx_full": (_mlx(fine_tune_type="full"), "fine_tune_type"),
    "mistral_without_scaling": (with_file("params.json", lambda _: b"{}", converted(to_mistral)), "lora"),
    "tensorrt_cut": (
        with_file("model.lora_weights.npy", lambda d: d[:-9], converted(to_tensorrt)),
        "cut off",
    ),
    "tensorrt_wider_model": (lambda base, out: converted(to_tensorrt, width=512)(out), _ANOTHER_MODEL),
    "tensorrt_cross_attention": (_tensorrt_table([[8, 0, 8], [8, 1, 8]]), "module id 8"),
    "tensorrt_dora": (_tensorrt_table([[4, 0, 8, 1], [4, 1, 8, 1]]), "DoRA"),
}
