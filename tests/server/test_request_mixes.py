"""Mixes of every request parameter, on a server that prefills each prompt in several steps."""

import itertools
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest

from lorahost.api.protocols.lmi_tgi_parameters import Parameters
from tests.support.models import EOS
from tests.support.server import Server, together

STEP_TOKENS = 16
SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
TOOL = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
SWITCH = [True, False]

# For each parameter: usual values, extreme ones, and some that must be refused.
SHARED = {
    "temperature": [0, 1e-30, 0.7, 2],
    "top_p": [1e-30, 0.5, 0.99],
    "top_k": [-1, 1, 5, 2**31 - 1],
    "min_p": [0, 0.1, 1],
    "seed": [0, 1, 2**63 - 1],
    "repetition_penalty": [1e-6, 1.3, 1e6],
    "frequency_penalty": [-2, 0.5],
    "presence_penalty": [-2, 2],
    "min_tokens": [0, 1, 2, 9],
    "stop": ["a", ["\n", "zZ"]],
    "stop_token_ids": [[5], [EOS, 319], [320]],
    "include_stop_str_in_output": SWITCH,
    "ignore_eos": SWITCH,
    "allowed_token_ids": [[64], [EOS], list(range(200))],
    "logit_bias": [{"64": 100}, {str(EOS): -100}, {"-1": 1}],
    "bad_words": [["a"], ["a b", "zZ"]],
    "skip_special_tokens": SWITCH,
}
LMI = SHARED | {
    "max_new_tokens": [1, 2, 6],
    "do_sample": SWITCH,
    "best_of": [1, 2],
    "grammar": [{"type": "regex", "value": "[ab]{1,9}"}, {"type": "json", "value": SCHEMA}],
    "truncate": [1, STEP_TOKENS + 1],
    "return_full_text": SWITCH,
    "details": SWITCH,
    "decoder_input_details": SWITCH,
    "top_n_tokens": [0, 3, 21],
}
OPENAI = SHARED | {
    "max_tokens": [1, 2, 6],
    "n": [1, 3],
    "echo": SWITCH,
    "stream": SWITCH,
    "stream_options": [{"include_usage": True, "continuous_usage_stats": True}],
    "stream_interval": [1, 4],
    "user": ["someone"],
    "use_beam_search": SWITCH,
    "length_penalty": [-1, 2],
    "watermarking": SWITCH,
    "spaces_between_special_tokens": SWITCH,
    "add_special_tokens": SWITCH,
    "truncate_prompt_tokens": [-1, 0, 1, STEP_TOKENS + 1],
    "truncation_side": ["left", "right"],
    "prompt_logprobs": [-1, 0, 2],
    "logprob_token_ids": [[1, 2], [320], [-1]],
    "response_format": [
        {"type": "text"},
        {"type": "json_object"},
        {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}},
    ],
    "structured_outputs": [{"regex": "[ab]+"}, {"choice": ["yes", "no"]}, {"regex": "("}],
    "priority": [-1, 0, 5],
    "request_id": ["same"],
    "session_id": ["same"],
    "cache_salt": ["salt"],
    "return_tokens_as_token_ids": SWITCH,
    "return_token_ids": SWITCH,
    "return_token_offsets": SWITCH,
    "return_mm_kwargs": SWITCH,
    "routed_experts_prompt_start": [0, 3],
    "mm_payload": ["tensors", "none"],
    "kv_transfer_params": [{"do_remote_decode": True}],
    "ec_transfer_params": [{"a": 1}],
    "vllm_xargs": [{"a": 1}, {"kv_transfer_params": "x"}, {"ec_transfer_params": "x"}],
    "repetition_detection": [{"max_pattern_size": 2, "min_pattern_size": 1, "min_count": 2}],
    "thinking_token_budget": [0, 2],
}
COMPLETION = OPENAI | {"logprobs": [0, 2], "suffix": ["end"], "prompt_embeds": ["AAAA"]}
CHAT = OPENAI | {
    "logprobs": SWITCH,
    "top_logprobs": [-1, 0, 2],
    "max_completion_tokens": [1, 6],
    "tools": [[TOOL]],
    "tool_choice": ["none", "auto", "required", {"type": "function", "function": {"name": "f"}}],
    "parallel_tool_calls": SWITCH,
    "reasoning_effort": ["none", "high"],
    "include_reasoning": SWITCH,
    "add_generation_prompt": SWITCH,
    "continue_final_message": SWITCH,
    "documents": [[{"title": "t", "text": "x"}]],
    "chat_template": ["{{ 1 }}"],
    "chat_template_kwargs": [{"a": 1}, {"tokenize": True}, {"messages": 1}, {"conversation": 1}],
    "media_io_kwargs": [{"image": {"a": 1}}],
    "mm_processor_kwargs": [{"a": 1}],
    "return_prompt_text": SWITCH,
}
ROUTES = {"/invocations": LMI, "/generate": LMI, "/v1/completions": COMPLETION, "/v1/chat/completions": CHAT}


def request_of(path, parameters, draw):
    text = "".join(draw.choices("abc \u00e9", k=draw.choice([1, 20, 50])))
    body = {"model": draw.choice([None, "a", "b"])}
    if path == "/v1/completions":
        return path, body | {"prompt": text, "max_tokens": 3} | parameters
    if path == "/v1/chat/completions":
        return path, body | {"messages": [{"role": "user", "content": text}], "max_tokens": 3} | parameters
    parameters = {"max_new_tokens": 3} | parameters
    return path, body | {"inputs": text, "stream": draw.choice(SWITCH), "parameters": parameters}


def mixed_requests(seed):
    """Each value of each parameter on each route: once alone, and twice among up to six others."""
    draw, requests = random.Random(seed), []
    for path, table in ROUTES.items():
        for name, values in table.items():
            for value, others in itertools.product(values, (0, 3, 6)):
                mix = {other: draw.choice(table[other]) for other in draw.sample(sorted(table), others)}
                requests.append(request_of(path, mix | {name: value}, draw))
    draw.shuffle(requests)
    return requests


def is_server_error(reply):
    if not reply.ok:
        return reply.status_code >= 500
    # A stream that has begun reports its failure in its last line.
    last = reply.content.strip().splitlines()[-1]
    return re.search(rb'"code":5\d\d|"error_type":"incomplete_generation"', last) is not None


@pytest.fixture(scope="module")
def chunking(sharded, tenants):
    options = {"max_num_batched_tokens": STEP_TOKENS, "max_rolling_batch_size": 8, "max_model_len": 512}
    options |= {"lora_adapters": f"a={tenants['a']},b={tenants['b']}"}
    with Server(sharded, tool_call_parser="hermes", enable_auto_tool_choice=True, **options) as running:
        yield running


def test_the_mixes_have_every_parameter():
    assert LMI.keys() == Parameters.model_fields.keys()
    assert {"model", "prompt", *COMPLETION} >= CompletionRequest.model_fields.keys()
    assert {"model", "messages", *CHAT} >= ChatCompletionRequest.model_fields.keys()


@pytest.mark.parametrize("adapter", [None, "a"])
def test_a_seed_gives_the_same_tokens_however_the_prompt_is_split(adapter, server, chunking):
    def sample(on, seed):
        parameters = {"do_sample": True, "seed": seed, "details": True, "max_new_tokens": 12}
        body = {"inputs": f"{seed} " + "word " * seed, "adapters": adapter, "parameters": parameters}
        reply = on.post("/invocations", body)
        assert reply.ok, reply.text
        return [token["id"] for token in reply.json()["details"]["tokens"]]

    seeds = range(1, 13)
    in_one_step = [sample(server, seed) for seed in seeds]
    assert [sample(chunking, seed) for seed in seeds] == in_one_step
    # Side by side they share each step's tokens, so every prompt is cut at other places.
    assert together(lambda seed: sample(chunking, seed), seeds) == in_one_step


def test_a_message_that_fails_inside_vllm_is_still_the_callers_fault(chunking):
    messages = [{"role": "tool", "content": [{"type": "text", "text": 1}]}]
    assert chunking.post("/v1/chat/completions", {"messages": messages}).status_code == 400


def test_no_mix_of_parameters_is_a_server_error(chunking, tenants):
    requests = mixed_requests(seed=0)
    with ThreadPoolExecutor(6) as callers:
        replies = list(callers.map(lambda request: chunking.post(*request), requests))
    failed = [
        (one, reply.text[-300:])
        for one, reply in zip(requests, replies, strict=True)
        if is_server_error(reply)
    ]
    assert not failed, chunking.output[-5000:]
    assert sum(reply.ok for reply in replies) > len(replies) / 2
    assert "A request failed" not in chunking.output
    tenants.assert_served(chunking, "a", "a")
