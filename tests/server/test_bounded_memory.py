"""The server holds a call's log-probs up to a limit, and an adapter's tokenizer until it is unloaded."""

import json
import os
import shutil
import signal

import pytest
from transformers import AutoTokenizer

from tests.support.server import Server, until

CHAT = {"messages": [{"role": "user", "content": "Hello"}], "logprobs": True, "top_logprobs": 20}
ENDLESS = {"ignore_eos": True, "max_tokens": 10_000}
TEMPLATE = "{# a tenant's #}{{ messages[0].content }}"

# A low limit, no collections but lorahost's own, and at SIGUSR1 a line that counts what adapters brought.
PROBE = f"""
import gc, signal, threading
from transformers import PreTrainedTokenizerBase
from vllm.renderers.hf import _CONTENT_FORMATS
from lorahost.engine.frontend import logprob_limit

logprob_limit.MAX_LOGPROBS = 2000
gc.set_threshold(0)

def count(*_):
    objects = gc.get_objects()
    tokenizers = (one for one in objects if issubclass(type(one), PreTrainedTokenizerBase))
    own = sum(one.eos_token == "~" for one in tokenizers)
    templates = sum({TEMPLATE!r} in key for key in _CONTENT_FORMATS)
    threads = sum(one.name.startswith("template") for one in threading.enumerate())
    print("HELD", own, templates, threads, flush=True)

signal.signal(signal.SIGUSR1, count)
"""


@pytest.fixture(scope="module")
def limited(sharded):
    with Server(sharded, enable_lora=True, before=PROBE) as running:
        yield running


def held(server):
    """How many of the adapter's tokenizers, cached templates and threads the server has."""
    asked = server.output.count("HELD")
    os.kill(server.pid, signal.SIGUSR1)
    until(lambda: server.output.count("HELD") > asked and server.output.endswith("\n"))
    return [int(count) for count in server.output.rpartition("HELD")[2].split()[:3]]


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/completions", {"prompt": ["x" * 50] * 2, "echo": True, "logprobs": 20, "max_tokens": 0}, 400),
        ("/v1/chat/completions", CHAT | ENDLESS | {"n": 8}, 400),
        (
            "/generate",
            {"inputs": ["x" * 300] * 8, "parameters": {"details": True, "decoder_input_details": True}},
            422,
        ),
    ],
)
def test_too_many_logprobs_are_refused(limited, path, body, status):
    reply = limited.post(path, body)
    assert reply.status_code == status and "2,000 log-probs" in reply.text
    until(lambda: limited.metric("vllm:num_requests_running") == 0)


def test_generated_logprobs_count_only_as_they_come(limited):
    short = limited.post("/v1/chat/completions", CHAT | {"allowed_token_ids": [7], "stop_token_ids": [7]})
    assert len(short.json()["choices"][0]["logprobs"]["content"][0]["top_logprobs"]) == 20
    stream = limited.post("/v1/chat/completions", CHAT | ENDLESS | {"stream": True})
    *chunks, last = (json.loads(line[5:]) for line in stream.iter_lines() if line.startswith(b"data: {"))
    scored = (chunk["choices"][0]["logprobs"] for chunk in chunks)
    assert sum(len(one["content"]) for one in scored if one) >= 2000 // 21
    assert "2,000 log-probs" in last["error"]["message"]


def test_an_adapters_tokenizer_template_and_thread_go_with_it(limited, tenants, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tenants.base, chat_template=TEMPLATE)
    tokenizer.add_special_tokens({"eos_token": "~"})
    tokenizer.save_pretrained(shutil.copytree(tenants["a"], tmp_path / "own"))
    limited.register("own", tmp_path / "own")
    assert limited.post("/v1/chat/completions", CHAT | {"model": "own", "max_tokens": 2}).ok
    assert limited.post("/v1/chat/completions", CHAT | ENDLESS | {"model": "own"}).status_code == 400
    assert all(held(limited))
    limited.unregister("own")
    until(lambda: not any(held(limited)))
