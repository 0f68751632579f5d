"""A grammar gives PEFT's answer under its mask, and a costly one costs only its own request."""

import json
from contextlib import suppress

import jsonschema
import psutil
import pytest
import requests

from tests.gpu_path.grammars import beside_a_stopped_matcher, grammar_processes
from tests.support.models import make_tokenizer
from tests.support.server import Server, together, until

MANY_CHOICES = {"choice": [f"sku-{number}" for number in range(100_000)]}
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "size": {"enum": ["S", "M"]}},
    "required": ["ok", "size"],
    "additionalProperties": False,
}
# Room for two idle grammars, and for one that a tenant uses.
LOW_LIMITS = """
from lorahost.engine.frontend import grammar_pool
grammar_pool.COMPILE_SECONDS, grammar_pool.MASK_SECONDS = 4, 0.2
grammar_pool.IDLE_BYTES, grammar_pool.TENANT_BYTES = 2**25, 1
"""


@pytest.fixture(scope="module")
def limited(sharded, tenants):
    adapters = ",".join(f"{name}={tenants[name]}" for name in "ab")
    options = {"max_loras": 2, "max_model_len": 4096, "before": LOW_LIMITS}
    options |= {"tool_call_parser": "hermes", "enable_auto_tool_choice": True}
    with Server(sharded, lora_adapters=adapters, **options) as server:
        assert ask(server, "b", {"regex": "b"}).ok
        yield server


def ask(server, model, grammar, timeout=120, **more):
    body = {"model": model, "prompt": "x", "max_tokens": 60, "structured_outputs": grammar} | more
    return server.post("/v1/completions", body, timeout=timeout, stream=more.get("stream"))


def texts(reply):
    assert reply.ok, reply.text
    return [choice["text"] for choice in reply.json()["choices"]]


def test_answers_are_pefts_and_no_step_waits_for_a_mask(limited, tenants):
    references = {name: tenants.model(name) for name in ("a", "b", None)}
    outcomes = beside_a_stopped_matcher(limited, references, "float32", 400)
    assert {outcome.verdict for outcome in outcomes.values()} == {"exact"}, outcomes


def test_each_kind_of_grammar_holds_in_every_choice(limited):
    for text in texts(ask(limited, "a", {"json": SCHEMA}, n=4, seed=0, max_tokens=2000)):
        jsonschema.validate(json.loads(text), SCHEMA)
    for grammar in (
        {"choice": ["yes", "no"]},
        {"grammar": 'root ::= "yes" | "no"'},
        {"regex": "yes|no"},
    ):
        assert set(texts(ask(limited, "a", grammar, n=16, seed=0))) == {"yes", "no"}


def test_a_regex_means_the_same_to_both_backends(limited):
    (newline,) = make_tokenizer().encode("\n", add_special_tokens=False)
    for regex in (".+", "(.)+"):
        reply = ask(limited, "a", {"regex": regex}, max_tokens=2, logit_bias={newline: 100})
        assert texts(reply) == ["\n\n"]


def test_a_stop_token_that_the_grammar_needs_ends_the_text(limited):
    stop = make_tokenizer().convert_tokens_to_ids("b")
    (choice,) = ask(limited, "a", {"regex": "(?i:1)b2"}, stop_token_ids=[stop]).json()["choices"]
    assert (choice["text"][0], choice["stop_reason"]) == ("1", stop)


def beside_tools(server, grammar, **more):
    tool = {"type": "function", "function": {"name": "size", "parameters": SCHEMA, "strict": True}}
    body = {"model": "a", "messages": [{"role": "user", "content": "x"}], "tools": [tool], "max_tokens": 300}
    return server.post("/v1/chat/completions", body | {"structured_outputs": grammar} | more)


@pytest.mark.parametrize(
    ("grammar", "may_call"),
    [
        ({"choice": ["12"]}, True),
        ({"regex": "12"}, True),
        ({"grammar": 'start: "1" "2"'}, True),
        # xgrammar cannot parse this, so vLLM applies it without the tools' grammar.
        ({"regex": "(?i)12"}, False),
    ],
)
def test_a_grammar_beside_tools_allows_its_text_or_a_call(limited, grammar, may_call):
    def text(favoured):
        bias = dict.fromkeys(make_tokenizer().convert_tokens_to_ids(list(favoured)), 50)
        reply = beside_tools(limited, grammar, logit_bias=bias, temperature=0, max_tokens=20)
        assert reply.ok, reply.text
        return reply.json()["choices"][0]["message"]["content"]

    assert text("1") == "12"
    assert text("<").startswith("<tool_call>" if may_call else "12")


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ({"grammar": 'start: %json {"type":"string","pattern":"a{30000}"}'}, "takes over 4 s"),
        ({"json": {"type": "string", "format": []}}, "cannot be used"),
        ({"structural_tag": '{"structures":[]}'}, "cannot be used"),
    ],
)
def test_a_bad_grammar_beside_tools_is_refused(limited, grammar, words):
    reply = beside_tools(limited, grammar)
    assert reply.status_code == 400 and words in reply.text, reply.text


def test_beam_search_refuses_the_grammar_that_it_would_ignore(limited):
    for reply in (
        ask(limited, "a", {"regex": "a"}, use_beam_search=True),
        beside_tools(limited, None, use_beam_search=True, tool_choice="required"),
    ):
        assert reply.status_code == 400 and "Beam search follows no grammar" in reply.text


def test_a_compile_holds_up_nobody_and_ends_when_its_caller_leaves(limited):
    before = grammar_processes(limited)
    body = {"model": "a", "prompt": "x", "structured_outputs": MANY_CHOICES}
    with limited.unread_call("/v1/completions", body):
        (compiling,) = until(lambda: grammar_processes(limited) - before)
        # It must not reach its limit meanwhile.
        compiling.suspend()
        assert texts(ask(limited, "b", {"regex": "[0-9]{3}"}))[0].isdigit()
        assert compiling.is_running()
        compiling.resume()
    until(lambda: not compiling.is_running())
    assert "status=499" in limited.output


def test_a_compile_that_passes_its_limit_is_refused(limited):
    reply = ask(limited, "a", MANY_CHOICES)
    assert reply.status_code == 400 and "takes over 4 s" in reply.text


def test_an_ambiguous_regex_runs_to_its_end(limited):
    reply = ask(limited, "a", {"regex": r"(([a-z]+ ?)*)*\."}, max_tokens=400, allowed_token_ids=[65, 66, 67])
    assert len(texts(reply)[0]) == 400


def test_a_mask_that_passes_its_limit_fails_only_its_request(limited, tenants):
    ambiguous = {"grammar": 'root ::= words "."\nwords ::= words words words | words words | [a-z]'}
    reply = ask(limited, "a", ambiguous, max_tokens=4000, allowed_token_ids=[65, 66, 67])
    assert reply.status_code == 424 and "less ambiguous" in reply.text
    tenants.assert_served(limited, "a", "a")


def test_a_tenants_waiting_requests_do_not_each_hold_a_process(limited):
    before = grammar_processes(limited, 3)
    with ask(limited, "a", {"regex": "x{3000}"}, max_tokens=3000, stream=True):
        (matcher,) = until(lambda: grammar_processes(limited, 3) - before)
        matcher.suspend()
        held = grammar_processes(limited)
        with pytest.raises(requests.Timeout):
            ask(limited, "a", {"regex": "y"}, timeout=1)
        assert grammar_processes(limited) <= held
        assert texts(ask(limited, "b", {"regex": "y"})) == ["y"]
        matcher.resume()
    replies = together(lambda count: ask(limited, "a", {"regex": "z" * count}), range(1, 9))
    assert [texts(reply) for reply in replies] == [["z" * count] for count in range(1, 9)]
    # vLLM holds on to the last request that it read, and so to its matcher.
    until(lambda: len(grammar_processes(limited)) <= 2 and len(grammar_processes(limited, 3)) <= 1)


def test_grammars_work_again_after_their_processes_are_killed(limited):
    assert texts(ask(limited, "a", {"regex": "k"})) == ["k"]
    processes = grammar_processes(limited)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    until(lambda: not processes & grammar_processes(limited))
    assert texts(ask(limited, "a", {"regex": "k"})) == ["k"]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("stop_token_ids", list(range(1025))),
        ("bad_words", [f"word{number}" for number in range(5000)]),
        ("stop", ["x" * 70_000]),
        ("vllm_xargs", {"x": "x" * 2**21}),
        ("repetition_detection", {"max_pattern_size": 10**6, "min_count": 2}),
    ],
)
def test_other_parameters_that_add_to_each_step_are_limited(limited, field, value):
    reply = ask(limited, "a", None, **{field: value})
    assert reply.status_code == 400 and field in reply.text and "at most" in reply.text
