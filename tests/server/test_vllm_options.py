"""vLLM's options that change how adapters' requests are batched, cached and run, against PEFT."""

import random
import shutil
from contextlib import contextmanager

import torch

from tests.server.conftest import assert_close
from tests.support.commands import lorahost
from tests.support.models import VOCAB, largest_difference, load_model, token_logprobs
from tests.support.server import Server, together
from tests.support.zoo import SOUND, load_peft, make_lora

# Longer than a step of the first server, a block of any, and Gemma 2's window.
PROMPT = random.Random(0).choices(range(VOCAB), k=150)
NEW_TOKENS = 12

SMALL_STEPS_AND_CACHE = {
    "enable_chunked_prefill": True,
    "max_num_batched_tokens": 48,
    "max_num_scheduled_tokens": 40,
    "long_prefill_token_threshold": 7,
    "long_prefill_token_threshold_adaptive": True,
    "max_num_active_seqs": 5,
    "scheduling_policy": "priority",
    "enable_prefix_caching": True,
    "prefix_caching_hash_algo": "sha256_cbor",
    "block_size": 32,
    # Room for two requests, and more are let in, so some are preempted.
    "num_gpu_blocks_override": 14,
    "scheduler_reserve_full_isl": False,
    "watermark": 0.1,
    "stream_interval": 3,
}
TRANSFORMERS_WITHOUT_CACHE = {
    "model_impl": "transformers",
    "pipeline_parallel_size": 2,
    "enable_chunked_prefill": False,
    "enable_prefix_caching": False,
    "logprobs_mode": "raw_logits",
    "max_num_seqs": 4,
}
SLIDING_WINDOWS = {
    "tensor_parallel_size": 2,
    "disable_hybrid_kv_cache_manager": True,
    "kv_cache_memory_bytes": 2**24,
    "logprobs_mode": "processed_logprobs",
}
ON_EVERY_SERVER = {
    "dtype": "float32",
    "max_model_len": 256,
    "enable_lora": True,
    "max_loras": 2,
    "max_cpu_loras": 3,
    "max_lora_rank": 16,
}


@contextmanager
def serving(base, folder, options):
    """A server with two plain adapters and one with every feature, and their references by name."""
    shutil.copytree(base, folder)
    adapters = {name: make_lora(base, folder / "adapters" / name, seed=ord(name)) for name in "ab"}
    adapters["everything"] = SOUND["everything"](base, folder / "adapters/everything").reference
    references = {name: load_peft(base, adapter) for name, adapter in adapters.items()}
    with Server(folder, **ON_EVERY_SERVER, **options) as server:
        yield server, references | {None: load_model(base)}


def assert_exact_alone_and_together(server, references, reference_scores=token_logprobs):
    """All get one prompt, so a cache that left the adapter out of its keys would show."""

    def generate(case):
        priority, name = case
        body = {"model": name, "prompt": PROMPT, "max_tokens": NEW_TOKENS, "temperature": 0, "logprobs": 0}
        body |= {"ignore_eos": True, "return_token_ids": True, "priority": -priority}
        reply = server.post("/v1/completions", body)
        assert reply.ok, reply.text
        (choice,) = reply.json()["choices"]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    cases = list(enumerate([*references] * 2))
    alone = [generate(case) for case in cases[: len(references)]]
    for (_, name), (tokens, scores) in zip(cases * 2, alone + alone + together(generate, cases), strict=True):
        assert_close(scores, reference_scores(references[name], PROMPT + tokens)[-NEW_TOKENS:])

    expected = {name: reference_scores(reference, PROMPT) for name, reference in references.items()}
    assert all(largest_difference(expected[name], expected[None]) > 0.1 for name in expected if name)
    scored = together(lambda case: server.logprobs(case[1], PROMPT), cases)
    for (_, name), scores in zip(cases, scored, strict=True):
        assert_close(scores, expected[name])


@torch.no_grad()
def token_logits(model, ids):
    logits = model(input_ids=torch.tensor([ids])).logits[0]
    return [logits[position, token].item() for position, token in enumerate(ids[1:])]


def test_small_steps_with_cached_prefixes_priorities_and_preemption(tiny, tmp_path):
    with serving(tiny("llama"), tmp_path / "model", SMALL_STEPS_AND_CACHE) as (server, references):
        assert_exact_alone_and_together(server, references)
        assert server.metric("vllm:prefix_cache_hits_total") > 0
        assert server.metric("vllm:num_preemptions_total") > 0


def test_transformers_own_model_in_two_stages_gives_logits_for_whole_prompts(tiny, tmp_path):
    with serving(tiny("llama"), tmp_path / "model", TRANSFORMERS_WITHOUT_CACHE) as (server, references):
        assert_exact_alone_and_together(server, references, token_logits)
        assert server.metric("vllm:prefix_cache_queries_total") == 0


def test_sliding_and_full_layers_in_one_kind_of_cache_on_two_ranks(tiny, tmp_path):
    with serving(tiny("gemma2"), tmp_path / "model", SLIDING_WINDOWS) as (server, references):
        assert_exact_alone_and_together(server, references)
        assert server.metric("vllm:prefix_cache_hits_total") > 0


def test_serve_and_check_refuse_an_option_alike_once_the_folder_has_an_adapter(folder, tenants):
    (folder / "serving.properties").write_text("option.specialize_active_lora=true")
    lorahost("check", folder)
    tenants.beside(folder, "a")
    # Python's own report of each import shows that torch was never loaded.
    server = Server(folder, variables={"PYTHONPROFILEIMPORTTIME": "1"}, cold=True)
    assert "option.specialize_active_lora is refused" in server.refusal()
    assert "vllm_option_classes" in server.output and " torch\n" not in server.output
    assert lorahost("check", folder, status=1).last_line == server.last_line


def test_expert_parallelism_is_refused_on_a_cpu(tiny):
    server = Server(tiny("mixtral"), tensor_parallel_degree=2, enable_expert_parallel=True)
    assert "Remove option.enable_expert_parallel" in server.refusal()
