"""An adapter's own tokenizer, template and formatters, where they meet the server's."""

import shutil

import pytest
from transformers import AutoTokenizer

from tests.support.commands import lorahost
from tests.support.server import Server

HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}


@pytest.fixture
def own_vocabulary(tenants, tmp_path):
    """Its tokenizer differs from the base's only in its stop token."""
    tokenizer = AutoTokenizer.from_pretrained(tenants.base)
    tokenizer.add_special_tokens({"eos_token": "~"})
    tokenizer.save_pretrained(shutil.copytree(tenants["a"], tmp_path / "own_vocabulary"))
    return tmp_path / "own_vocabulary"


def with_file(adapter, folder, name, text):
    (shutil.copytree(adapter, folder) / name).write_text(text)
    return folder


def test_the_chat_template_option_yields_only_to_an_adapters_own(sharded, own_vocabulary, tmp_path):
    own_template = with_file(own_vocabulary, tmp_path / "both", "chat_template.jinja", "{{ 'four' }}")
    with Server(sharded, enable_lora=True, chat_template="{{ 'ab' }}") as server:
        server.register("vocabulary", own_vocabulary)
        server.register("both", own_template)
        replies = [
            server.post("/v1/chat/completions", HELLO | {"model": name})
            for name in (None, "vocabulary", "both")
        ]
        assert [reply.json()["usage"]["prompt_tokens"] for reply in replies] == [2, 2, 4]


def test_a_renderer_that_takes_no_template_refuses_one_at_registration(
    sharded, tenants, own_vocabulary, tmp_path
):
    own_template = with_file(tenants["a"], tmp_path / "template", "chat_template.jinja", "Hi")
    with Server(sharded, enable_lora=True, tokenizer_mode="deepseek_v32") as server:
        for src in (own_template, own_vocabulary):
            assert "option.tokenizer_mode=hf" in server.register("t", src, status=424).text
        server.register("plain", tenants["a"])
        assert server.post("/v1/chat/completions", HELLO | {"model": "plain"}).ok


def test_check_refuses_the_template_that_serve_refuses(server, sharded, tenants, tmp_path):
    src = with_file(tenants["a"], tmp_path / "a", "chat_template.jinja", "{{ messages | no_such_filter }}")
    reason = server.register("t", src, status=424).json()["message"]
    assert "does not compile" in reason and reason in lorahost("check", sharded, src, status=1).output
