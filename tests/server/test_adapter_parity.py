"""Every kind of adapter on the real engine, against PEFT."""

import json
import random
import re
import shutil

import pytest
import torch
import transformers

from lorahost.engine.worker.cpu import kernels
from tests.server.conftest import assert_close
from tests.support.commands import shard
from tests.support.models import VOCAB, largest_difference, load_model, make_model, quantise, token_logprobs
from tests.support.server import PROMPT, Server, together
from tests.support.stand_ins import Hub
from tests.support.zoo import BROKEN, SOUND, load_peft, make_lora
from tests.support.zoo_foreign import to_tensorrt
from tests.support.zoo_peft import edit_tensors
from tests.support.zoo_sound import ADDED_IDS

# Family -> the degree that it is sharded for, if it is.
BASES = {"llama": 2, "mistral": None, "qwen2": 2, "phi3": 1, "gemma2": None}
# The families whose steps are replayed from a graph, and the one that runs in torch alone.
REPLAYED, WITHOUT_KERNELS = ("mistral", "phi3"), "qwen2"
# The same tensors as "plain" in other files: the engine cannot tell them apart, so one family is enough.
PACKAGING = ("keys_", "float", "bfloat", "qlora", "pickle", "archive", "windows", "target_", "excluded")
# Long enough for the CPU's matrix products, where single tokens take its gathers.
LONG_PROMPT = PROMPT * 3
ALL_FEATURES = {
    "adapter_features": "all",
    "max_vocabulary_adapters": 2,
    "max_lora_rank": 128,
    "dtype": "float32",
}


@pytest.mark.parametrize("family", BASES)
def test_every_kind_is_exact_alone_and_in_a_mixed_batch(family, tiny, tmp_path, subtests):
    base = tiny(family)
    folder = shard(base, tmp_path / "model", BASES[family]) if BASES[family] else base
    plain = token_logprobs(load_model(base), LONG_PROMPT)
    prompts, expected = {None: LONG_PROMPT}, {None: plain}
    variables = {"ATEN_CPU_CAPABILITY": "default"} if family == WITHOUT_KERNELS else {}
    options = {"max_loras": 4, "max_cpu_loras": 8, "max_model_len": 512} | ALL_FEATURES
    with Server(folder, variables=variables, **options) as server:
        has_kernels = family != WITHOUT_KERNELS and bool(kernels.instruction_set())
        assert ("The compiled kernels run on" in server.output) == has_kernels
        assert ("are replayed from a graph" in server.output) == (has_kernels and family in REPLAYED)
        assert re.search(r"MiB on each device for the feature vocabulary", server.output)
        for name, build in SOUND.items():
            if (name.startswith(PACKAGING) and family != "mistral") or not (
                case := build(base, tmp_path / name)
            ):
                continue
            with subtests.test(name):
                server.register(name, case.src)
                reference, ids = load_peft(base, case.reference), [*LONG_PROMPT, *case.extra_ids, 1]
                prompts[name], expected[name] = ids, token_logprobs(reference, ids)
                assert largest_difference(expected[name][: len(plain)], plain) > 0.02
                assert_close(server.logprobs(name, ids), expected[name])
                tokens, scores = server.continuation(name, ids, 4)
                assert_close(scores, token_logprobs(reference, ids + tokens)[-4:])
        assert len(prompts) > 35

        names = [*prompts, None, None, None]
        random.Random(0).shuffle(names)
        for name, found in zip(names, together(lambda n: server.logprobs(n, prompts[n]), names), strict=True):
            with subtests.test(f"{name} in a batch"):
                assert_close(found, expected[name])


def test_the_base_is_the_same_with_the_features_on_as_off(server, sharded, tenants, tmp_path):
    off = server.logprobs(None, LONG_PROMPT)
    with Server(sharded, **ALL_FEATURES) as featured:
        assert_close(featured.logprobs(None, LONG_PROMPT), off, 1e-5)
        featured.register("all", SOUND["everything"](tenants.base, tmp_path / "all").src)
        running, _ = featured.stream("all", 20_000)
        with running:
            assert_close(featured.logprobs(None, LONG_PROMPT), off, 1e-5)
            assert featured.metric("lorahost_in_flight") >= 1


def test_a_saved_head_in_16_bits(tenants, tmp_path):
    folder = shutil.copytree(tenants.base, tmp_path / "model")
    adapter = make_lora(folder, folder / "adapters/head", modules_to_save=["lm_head"])
    expected = token_logprobs(load_peft(folder, adapter), PROMPT)
    with Server(folder, dtype="bfloat16") as server:
        assert re.search(r"MiB on each device for the feature vocabulary", server.output)
        tolerance = largest_difference(expected, tenants.expected(None)) / 10
        assert_close(server.logprobs("head"), expected, tolerance)


def test_a_sharded_mixture_takes_adapters_on_its_experts_in_each_of_pefts_layouts(tiny, tmp_path, subtests):
    base = tiny("mixtral")
    with Server(shard(base, tmp_path / "model", 2), enable_lora=True) as server:
        for name in [name for name in SOUND if name.startswith("experts")]:
            with subtests.test(name):
                case = SOUND[name](base, tmp_path / name)
                server.register(name, case.src)
                expected = token_logprobs(load_peft(base, case.reference), PROMPT)
                assert largest_difference(expected, server.logprobs()) > 0.02
                assert_close(server.logprobs(name), expected)


def test_the_engine_keeps_its_answers_through_every_refusal(server, tenants, tmp_path, subtests):
    before = server.listed()
    for name, (build, pattern) in BROKEN.items():
        with subtests.test(name):
            refusal = server.register("broken", build(tenants.base, tmp_path / name), status=424)
            assert re.search(pattern, refusal.json()["error"])
            tenants.assert_served(server, "a", "a")
    assert server.listed() == before


@pytest.mark.parametrize(
    ("kind", "fix"),
    [
        ("rank_128", "option.max_lora_rank=128"),
        ("dora", "option.adapter_features=dora "),
        ("everything", "option.adapter_features=dora,norms,tokens,vocabulary "),
    ],
)
def test_an_adapter_past_this_servers_limits_is_told_the_line_to_add(kind, fix, server, tenants, tmp_path):
    assert fix in server.register("new", SOUND[kind](tenants.base, tmp_path / kind).src, status=424).text


def test_an_all_zero_adapter_registers_with_a_warning(server, tenants, tmp_path):
    zero = edit_tensors(
        shutil.copytree(tenants["a"], tmp_path / "z"), lambda own: {k: v * 0 for k, v in own.items()}
    )
    assert "all zero" in server.register("zero", zero).json()["warnings"][0]
    tenants.assert_served(server, "zero", None)
    server.unregister("zero")


def test_server_side_limits_refuse_what_would_go_unused_or_overflow(tenants, tmp_path):
    narrow = make_lora(tenants.base, tmp_path / "narrow", target_modules=["o_proj"])
    huge = edit_tensors(
        shutil.copytree(narrow, tmp_path / "huge"), lambda own: {k: v * 1e7 for k, v in own.items()}
    )
    with Server(tenants.base, enable_lora=True, lora_target_modules="o_proj", dtype="float16") as server:
        assert "option.lora_target_modules" in server.register("a", tenants["a"], status=424).text
        assert "overflows float16" in server.register("huge", huge, status=424).text
        server.register("narrow", narrow)
        assert_close(server.logprobs("narrow"), token_logprobs(load_peft(tenants.base, narrow), PROMPT), 0.02)


def no_spaces(tokenizer):
    """A bias against white space, with which a random model could pad JSON for ever."""
    return dict.fromkeys(tokenizer.encode(" \n\t\r"), -50)


def test_added_tokens_belong_to_their_adapter_alone(tenants, tmp_path):
    folder = shutil.copytree(tenants.base, tmp_path / "model")
    own = SOUND["added_tokens_saved"](folder, folder / "adapters/own").src
    SOUND["smaller_vocabulary"](folder, folder / "adapters/small")
    tokenizer, messages = transformers.AutoTokenizer.from_pretrained(own), [{"role": "user", "content": "Hi"}]
    # Nothing is set: the start-up adapters decide what is reserved.
    with Server(
        tenants.beside(folder, "a"), dtype="float32", tool_call_parser="hermes", enable_auto_tool_choice=True
    ) as server:

        def chat(model, **more):
            body = {"model": model, "messages": messages, "max_tokens": 6, "return_token_ids": True}
            return server.post("/v1/chat/completions", body | more)

        assert chat("own").json()["prompt_token_ids"] == tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )
        assert max(chat("a").json()["prompt_token_ids"]) < VOCAB
        (stopped,) = chat("own", logit_bias={ADDED_IDS[2]: 100}).json()["choices"]
        assert (stopped["finish_reason"], stopped["token_ids"]) == ("stop", [ADDED_IDS[2]])
        spoken = chat("own", logit_bias={ADDED_IDS[1]: 100}, skip_special_tokens=False).json()
        assert spoken["choices"][0]["message"]["content"] == "<|bot|>" * 6

        for model, size in ((None, VOCAB), ("a", VOCAB), ("small", VOCAB - 20), ("own", VOCAB + 3)):
            assert "outside the vocabulary" in server.score(model, [1, size]).text
            assert chat(model, logit_bias={size: 100}).status_code == 400
            drawn = chat(model, temperature=2, max_tokens=100, n=16, ignore_eos=True, seed=0).json()[
                "choices"
            ]
            assert size - 10 < max(token for choice in drawn for token in choice["token_ids"]) < size
        tenants.assert_served(server, None, None)

        structured = {"structured_outputs": {"choice": ["yes", "no"]}}
        for model in ("a", "own", "small"):
            assert chat(model, **structured).json()["choices"][0]["message"]["content"] in ("yes", "no")
        # The second pattern goes to llguidance, the first to xgrammar. Both end on the adapter's stop token.
        for pattern in ("yes", "(ye)+s"):
            bias = {ADDED_IDS[2]: 100, tokenizer.convert_tokens_to_ids("s"): 50}
            (ended,) = chat("own", structured_outputs={"regex": pattern}, logit_bias=bias).json()["choices"]
            assert (ended["message"]["content"], ended["token_ids"][-1]) == ("yes", ADDED_IDS[2])
        added = chat("own", structured_outputs={"choice": ["<|bot|>"]}, logit_bias={ADDED_IDS[1]: 100}).json()
        assert added["choices"][0]["token_ids"][0] == ADDED_IDS[1]
        tool = {"name": "f", "parameters": {"const": {"on": True}}, "strict": True}
        forced = {
            "tools": [{"type": "function", "function": tool}],
            "tool_choice": {"type": "function", "function": {"name": "f"}},
        }
        (called,) = chat(
            "own", **forced, max_tokens=200, temperature=0, logit_bias=no_spaces(tokenizer)
        ).json()["choices"]
        assert json.loads(called["message"]["tool_calls"][0]["function"]["arguments"]) == {"on": True}


def test_qlora_adapters_named_by_hub_id(tenants, tmp_path):
    case = SOUND["qlora"](tenants.base, tmp_path / "qlora")
    with Hub({"org/qlora": case.src, "org/late": tenants["b"]}) as hub:
        variables = hub.variables(tmp_path / "hub") | {"HF_TOKEN": hub.TOKEN, "LORA_ADAPTERS": "org/qlora"}
        with Server(tenants.base, dtype="float32", variables=variables, cold=True) as server:
            assert_close(
                server.logprobs("org/qlora"), token_logprobs(load_peft(tenants.base, case.reference), PROMPT)
            )
            server.register("late", "org/late")
            tenants.assert_served(server, "late", "b")
            assert "HF_TOKEN" in server.register("absent", "org/absent", status=424).text
            assert hub.TOKEN not in server.output


def test_a_rank_128_adapter_writes_the_merged_models_tokens(tiny, tmp_path):
    folder = shutil.copytree(tiny("mistral"), tmp_path / "model")
    for seed, rank in enumerate((128, 8, 16)):
        make_lora(folder, folder / f"adapters/r{rank}", seed=seed, r=rank)
    merged = load_peft(folder, folder / "adapters/r128").merge_and_unload()
    written = merged.generate(torch.tensor([PROMPT]), max_new_tokens=40, do_sample=False, eos_token_id=None)
    with Server(folder, dtype="float32") as server:
        alone = server.continuation("r128", count=40)[0]
        mixed = together(lambda name: server.continuation(name, count=40)[0], ["r8", "r128", "r16", None])
    assert alone == mixed[1] == written[0, len(PROMPT) :].tolist()
    assert mixed.count(alone) == 1


def test_a_float16_adapter_streams_on_a_bfloat16_awq_gemma(tmp_path):
    packed, twin = quantise(make_model(tmp_path / "source", "gemma2"), tmp_path / "awq", tmp_path / "twin")
    adapter = edit_tensors(
        make_lora(twin, tmp_path / "peft"), lambda own: {k: v.half() for k, v in own.items()}
    )
    expected = token_logprobs(load_peft(twin, adapter), PROMPT)
    effect = largest_difference(expected, token_logprobs(load_model(twin), PROMPT))
    with Server(packed, enable_lora=True) as server:
        texts = []
        for name, src in (
            ("peft", adapter),
            ("numpy", to_tensorrt(adapter, tmp_path / "numpy", torch.float16)),
        ):
            server.register(name, src)
            assert_close(server.logprobs(name), expected, effect / 10)
            texts.append([line["token"]["id"] for line in server.stream(name, 8)[1]])
    assert texts[0] == texts[1] and len(texts[0]) == 8
