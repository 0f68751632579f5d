"""Real servers with a GPU's settings, against PEFT. `scripts/gpu-check` runs these, on a GPU or the rig.

Each check gets an empty folder and returns {subject: outcome}, with None for the base.
"""

import itertools
import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from lorahost.adapters.gpu_memory import GpuMemory, Gpus
from lorahost.adapters.reservation import describe_slots, reserve
from lorahost.checkpoint.layout import read_layout
from lorahost.checkpoint.model_files import open_model
from lorahost.settings import load_settings
from tests.families.adapters import adapter_kinds
from tests.families.configs import FAMILIES, Family, load_base, write_base
from tests.families.images import ImageTrial
from tests.families.trial import IDS, TOLERANCE, Outcome, Trial
from tests.gpu_path.grammars import beside_a_stopped_matcher
from tests.gpu_path.trial import ZooTrial, gpu_options, holds
from tests.support.classifiers import classify_together, make_bert, make_classifiers
from tests.support.commands import on_rig
from tests.support.models import largest_difference, make_model, quantise, token_logprobs
from tests.support.server import Server, together
from tests.support.zoo_peft import edit_tensors

AWQ_CHUNKS = Path(__file__).parents[1] / "stored/shards-1-awq"
# From NaN, vLLM's sampler may pick an id past a vocabulary of under 1,024 tokens.
_WIDE = {"vocab_size": 1024 + 64}
# The interpreter's time grows with the layers.
_SHALLOW = {"num_hidden_layers": 1}
_EVERY_KIND = (
    "plain", "embedding_and_head", "dora", "ia3", "lora_bias", "saved_norms", "trained_tokens", "saved_both",
    "everything",
)  # fmt: skip
_FEATURES = {"adapter_features": "all", "max_added_tokens": 8, "max_vocabulary_adapters": 2}
_NGRAM = {"method": "ngram_gpu", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 2}


def every_kind(root):
    """Every kind of adapter in one batch, compiled, with more adapters than slots"""
    trial = ZooTrial(root, make_model(root / "base"), _EVERY_KIND)
    # vLLM's mode for piecewise compilation, which is its default on a GPU.
    options = gpu_options(enforce_eager=False, compilation_config='{"mode": 3}', max_loras=5, **_FEATURES)
    with trial.server(**options) as server:
        return trial.judge(server)


def overflowing_neighbour(root):
    """Plain LoRAs beside one that overflows, whose KV blocks are then used again, and with grammars"""
    trial = ZooTrial(root, make_model(root / "base", **_WIDE, **_SHALLOW), ["plain", "embedding_and_head"])
    # Without the prefix cache, the blocks that were freed last are the first to be used again.
    with trial.server(
        **gpu_options(async_scheduling=True, enable_prefix_caching=False, block_size=32)
    ) as server:
        outcomes = beside_an_overflow(trial, server) | _grammars(trial, server)
        server.score("huge", IDS * 6)
        return outcomes | {
            f"{name or 'base'}, afterwards": one for name, one in trial.ask_all(server).items()
        }


def without_optional_slots(root):
    """A mixture with no slots for its experts, its embedding or its head, and float32 refused"""
    trial = _mixture(root, ["only self_attn.q_proj", "experts", "head"])
    options = gpu_options(adapter_features="none", max_expert_lora_rank=0, max_embedding_lora_rank=0)
    with trial.server(**options) as server:
        outcomes = trial.judge(server)
    for name, option in (("experts", "max_expert_lora_rank"), ("head", "max_embedding_lora_rank")):
        outcomes[name] = holds(
            f"Set option.{option}=8" in outcomes[name].detail, f"refused: {outcomes[name].detail}"
        )
    refusal = trial.server(**options | {"dtype": "float32"}).refusal()
    return outcomes | {
        "slots": holds(server.output.count("Slots take") == 1, "only linear layers have any"),
        "float32": holds("do not take float32" in refusal, f"refused: {refusal}"),
    }


def speculation(root):
    """n-gram speculation under async scheduling, with adapters on the head, an overflow and grammars"""
    trial = ZooTrial(root, make_model(root / "base", **_WIDE, **_SHALLOW), ["plain", "head", "saved_head"])
    with trial.server(**gpu_options(speculative_config=json.dumps(_NGRAM), **_FEATURES)) as server:
        outcomes = beside_an_overflow(trial, server) | trial.ask_all(server) | _grammars(trial, server)
        drafts = server.metric("vllm:spec_decode_num_draft_tokens_total")
        return outcomes | {"drafts": holds(drafts > 0, f"{drafts:.0f} were verified")}


def experts(root):
    """LoRA on experts, through the fused kernels, at a lower rank than other layers have"""
    trial = _mixture(root)
    options = gpu_options(adapter_features="none", max_lora_rank=32, max_expert_lora_rank=16)
    with trial.server(**options) as server:
        return trial.judge(server) | {"slots": _slots_as_estimated(server, root / "base", options)}


def awq(root):
    """An AWQ base with a quantised head, from chunks that were made on a CPU"""
    # PEFT would save a copy of the head, which could not be compared with a quantised one.
    saving = {"save_embedding_layers": False}
    trial = ZooTrial(root, write_awq(root)[1], ["plain", "embedding_and_head", "dora"], saving=saving)
    with trial.server(AWQ_CHUNKS, **gpu_options(adapter_features="dora")) as server:
        return trial.judge(server)


def images(root):
    """Adapters on an image encoder"""
    trial = ImageTrial.of("Idefics3", root, ["tower", "connector"], dtype="float16")
    return trial.run(**gpu_options(adapter_features="none"))


def classifiers(root):
    """Classifiers with 1, 2 and 5 labels on a BERT with no head, on texts and pairs, with eviction"""
    base = make_bert(root / "base", **_SHALLOW)
    expected = make_classifiers(base, root)
    options = gpu_options(task="text-classification", dtype="float16", max_loras=2, adapter_features="none")
    with Server(base, **options) as server:
        differences = classify_together(server, root, expected)
    return {
        name: holds(one < TOLERANCE["float16"], f"differs by {one:.2g}") for name, one in differences.items()
    }


def two_gpus(root):
    """Tensor degree 2, from chunks"""
    trial = ZooTrial(root, make_model(root / "base", **_SHALLOW), ["embedding_and_head", "ia3", "everything"])
    return trial.run(2, **gpu_options(**_FEATURES))


def fully_sharded(root):
    """Tensor degree 2 with option.fully_sharded_loras, on a mixture of experts"""
    trial = _mixture(root)
    options = {"tensor_parallel_degree": 2, "fully_sharded_loras": True, "max_lora_rank": 32}
    return trial.run(**gpu_options(adapter_features="none", **options))


ON_ONE_GPU = (
    every_kind,
    overflowing_neighbour,
    speculation,
    experts,
    without_optional_slots,
    awq,
    images,
    classifiers,
)
ON_TWO_GPUS = (two_gpus, fully_sharded)


def _slots_as_estimated(server, base, options):
    """Whether the engine has reserved what `lorahost check --instance-type` works out."""
    settings = load_settings(base, flags={name: str(value) for name, value in options.items()}).settings
    layout = read_layout(base)
    reserved = reserve(settings, layout, [])
    slots = GpuMemory(settings, open_model(settings), layout, Gpus(1, 0)).slots(reserved)
    lines = [
        f"{size / 2**20:.2f} MiB on each device for {describe_slots(kind, reserved)}"
        for kind, size in slots.items()
    ]
    return holds(len(lines) == 3 and all(line in server.output for line in lines), "; ".join(lines))


def _grammars(trial, server):
    references = {name: trial.references[name] for name in ("plain", None)}
    return beside_a_stopped_matcher(server, references, "float16", 8 if on_rig() else 216)


def _mixture(root, kinds=("experts", "all-linear")):
    """Every token goes to all experts, so that rounding to 16 bits cannot change the routing."""
    config = FAMILIES["Qwen3-MoE"].config | _SHALLOW | {"num_experts_per_tok": 4}
    model = load_base(write_base(Family("qwen3_moe", config), root / "base"))
    trial = Trial(root, "float16", {None: model})
    trial.add(adapter_kinds(model), kinds)
    return trial


def beside_an_overflow(trial, server, ids=IDS, count=None):
    """Sends an adapter that overflows into a batch in which all the others are decoding."""
    first = next(filter(None, trial.references))
    huge = shutil.copytree(trial.root / first, trial.root / "huge")
    edit_tensors(huge, lambda own: {key: own[key] * (1e4 if "lora_" in key else 1) for key in own})
    for name in (*filter(None, trial.references), "huge"):
        server.register(name, trial.root / name)
    count = count or (12 if on_rig() else 216)
    streams = together(lambda name: _stream(server, name, ids, count), trial.references)
    body = {"model": "huge", "prompt": IDS * 3, "max_tokens": 1, "temperature": 0}
    overflow = server.post("/v1/completions", body)
    outcomes = {"overflow": holds("overflowed" in overflow.text, f"answered {overflow.status_code}")}
    if server.metric("lorahost_in_flight") == 0:
        outcomes["overlap"] = Outcome("no effect", "the others had ended before the overflow was answered")
    for name, chunks in zip(trial.references, streams, strict=True):
        outcomes[f"{name or 'base'}, beside it"] = _judge_stream(trial.references[name], ids, list(chunks))
    return outcomes


def _stream(server, name, ids, count):
    """The chunks of a stream that has had its first token."""
    body = {"model": name, "prompt": ids, "max_tokens": count, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "logprobs": 0, "return_token_ids": True}
    lines = server.post("/v1/completions", body, stream=True).iter_lines(None)
    chunks = (json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: {"))
    return itertools.chain([next(chunks)], chunks)


def _judge_stream(reference, ids, chunks):
    if "error" in chunks[-1]:
        return Outcome("wrong", str(chunks[-1]["error"]))
    choices = [chunk["choices"][0] for chunk in chunks]
    tokens = [token for choice in choices for token in choice["token_ids"]]
    scores = [score for choice in choices for score in choice["logprobs"]["token_logprobs"]]
    difference = largest_difference(scores, token_logprobs(reference, ids + tokens)[-len(tokens) :])
    return holds(difference < TOLERANCE["float16"], f"differs by {difference:.2g}")


def write_awq(root):
    """The model in AWQ_CHUNKS, and its twin in floats. No library's way of initialising affects it."""
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    source, random = make_model(root / "floats", **shape), torch.Generator().manual_seed(0)
    weights = {
        name: torch.randint(-64, 64, weight.shape, generator=random) / 512 + (weight.ndim == 1)
        for name, weight in sorted(load_file(source / "model.safetensors").items())
    }
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    return quantise(source, root / "awq", root / "base", head=True)
