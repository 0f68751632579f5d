"""The routes of vLLM's own server, through the clients that its users have."""

import json
import re
import shutil

import anthropic
import openai
import openapi_spec_validator
import pytest
import torch
from transformers import AutoTokenizer

from tests.server.conftest import assert_close
from tests.support.models import EOS, token_logprobs
from tests.support.server import VERSION, logprobs_of, together

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"extra_body": {"temperature": 0}}
SWITCH = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}},
    "required": ["on"],
    "additionalProperties": False,
}
OWN_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' and not loop.first %}{{ raise_exception('first') }}"
    "{% endif %}<{{ m.content }}>{% endfor %}"
)


@pytest.fixture
def gpt(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def own(server, tenants, tmp_path_factory):
    """Serves `a`'s weights as `org/own`, with every byte's id moved on by one. Gives its tokenizer."""
    folder = shutil.copytree(tenants["a"], tmp_path_factory.mktemp("own") / "own")
    tokenizer = AutoTokenizer.from_pretrained(tenants.base)
    tokenizer.chat_template = OWN_TEMPLATE
    tokenizer.save_pretrained(folder)
    saved = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = saved["model"]["vocab"]
    vocabulary |= {token: (id_ + 1) % EOS for token, id_ in vocabulary.items() if id_ < EOS}
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    server.register("org/own", folder)
    yield AutoTokenizer.from_pretrained(folder)
    server.unregister("org/own")


def by_peft(tenants, tokenizer, weights, count):
    """The prompt's ids, and PEFT's greedy ids after it."""
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    written = tenants.model(weights).generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return prompt, written[0, len(prompt) :].tolist()


@pytest.mark.parametrize(("name", "weights"), [("lmi", None), ("b", "b"), ("org/own", "a")])
def test_responses_and_messages_write_what_peft_writes(name, weights, gpt, claude, tenants, own):
    tokenizer = own if name == "org/own" else AutoTokenizer.from_pretrained(tenants.base)
    prompt, written = by_peft(tenants, tokenizer, weights, 12)

    def is_pefts(text):
        # A last character may be unfinished, which each decoder marks in its own way.
        return text.rstrip("\ufffd") == tokenizer.decode(written, skip_special_tokens=True).rstrip("\ufffd")

    asked = {"model": name, "input": "Hello", "max_output_tokens": 12, "temperature": 0}
    whole = gpt.responses.create(**asked, include=["message.output_text.logprobs"], top_logprobs=2)
    assert is_pefts(whole.output_text) and (whole.model, whole.usage.input_tokens) == (name, len(prompt))
    expected = token_logprobs(tenants.model(weights), prompt + written)[-len(written) :]
    assert_close([one.logprob for one in whole.output[0].content[0].logprobs], expected)
    with gpt.responses.stream(**asked) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert is_pefts("".join(deltas)) and stream.get_final_response().usage.output_tokens == len(written)

    asked = {"model": name, "messages": HELLO, "max_tokens": 12, **GREEDY}
    with claude.messages.stream(**asked) as stream:
        replies = [stream.get_final_message(), claude.messages.create(**asked)]
    for reply in replies:
        assert is_pefts(reply.content[0].text) and reply.model == name
        assert (reply.usage.input_tokens, reply.usage.output_tokens) == (len(prompt), len(written))
    assert claude.messages.count_tokens(model=name, messages=HELLO).input_tokens == len(prompt)


@pytest.mark.parametrize("name", ["a", "org/own"])
def test_structured_output_and_forced_tools_follow_the_adapters_tokenizer(
    name, server, gpt, claude, tenants, own
):
    tokenizer = own if name == "org/own" else AutoTokenizer.from_pretrained(tenants.base)
    # A random model could pad JSON for ever.
    steered = {"temperature": 0, "logit_bias": dict.fromkeys(map(str, tokenizer.encode(" \n\t\r")), -50)}
    either = ({"on": True}, {"on": False})
    schema = {"format": {"type": "json_schema", "name": "switch", "schema": SWITCH}}
    asked = {"model": name, "input": "Hi", "max_output_tokens": 200, "extra_body": steered}
    assert json.loads(gpt.responses.create(**asked, text=schema).output_text) in either
    tool = {"type": "function", "name": "switch", "parameters": SWITCH, "strict": True}
    forced = gpt.responses.create(**asked, tools=[tool], tool_choice={"type": "function", "name": "switch"})
    assert json.loads(forced.output[-1].arguments) in either
    assert gpt.responses.create(**asked, tools=[tool], text=schema).output

    empty = {"name": "ring", "input_schema": {"const": {}}, "strict": True}
    asked = {
        "model": name,
        "messages": HELLO,
        "tools": [empty],
        "tool_choice": {"type": "tool", "name": "ring"},
    }
    with claude.messages.stream(**asked, max_tokens=200, **GREEDY) as stream:
        for reply in (stream.get_final_message(), claude.messages.create(**asked, max_tokens=200, **GREEDY)):
            assert (reply.content[-1].type, reply.content[-1].name, reply.content[-1].input) == (
                "tool_use",
                "ring",
                {},
            )

    for pattern in ("[ab]{4}", "(a|b){4}"):
        grammar = {"type": "regex", "value": pattern}
        reply = server.post(
            "/generate", {"inputs": "x", "parameters": {"adapter_id": name, "grammar": grammar}}
        )
        assert re.fullmatch(pattern, reply.json()["generated_text"])


def test_a_later_system_message_is_merged_only_where_the_template_refuses_it(claude, own):
    messages = [*HELLO, {"role": "system", "content": "S"}, *HELLO]
    for name, text in (
        ("org/own", "<S><Hello><Hello>"),
        ("a", "[user] Hello\n[system] S\n[user] Hello\n[assistant] "),
    ):
        assert claude.messages.count_tokens(model=name, messages=messages).input_tokens == len(text)


def test_the_tokenizers_routes_use_the_adapters_own(server, tenants, own):
    text, base = "Zoë's 🙂", AutoTokenizer.from_pretrained(tenants.base)
    assert own.encode(text) != base.encode(text)
    for root, named, tokenizer in (
        ("", {}, base),
        ("", {"model": "org/own"}, own),
        ("/lora/org/own", {}, own),
    ):
        ids = tokenizer.encode(text)
        reply = server.post(f"{root}/tokenize", named | {"prompt": text, "return_token_strs": True}).json()
        assert reply == {
            "count": len(ids),
            "max_model_len": 4096,
            "tokens": ids,
            "token_strs": tokenizer.tokenize(text),
        }
        chat = server.post(f"{root}/tokenize", named | {"messages": HELLO}).json()["tokens"]
        assert chat == tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
        assert server.post(f"{root}/detokenize", named | {"tokens": ids}).json() == {"prompt": text}
        described = server.call("GET", f"{root}/tokenizer_info", params=named)
        assert described.json()["chat_template"] == tokenizer.chat_template
        assert (
            described.json()["eos_token"] == tokenizer.eos_token and str(server.cache) not in described.text
        )

    located = server.post(
        "/tokenize", {"inputs": "Zoë", "parameters": {"adapter_id": "org/own", "truncate": 3}}
    )
    spans = [("o", 1, 2), ("ë", 2, 3), ("ë", 2, 3)]
    assert located.json() == [
        {"id": id_, "text": piece, "start": start, "stop": stop}
        for id_, (piece, start, stop) in zip(own.encode("Zoë")[1:], spans, strict=True)
    ]
    assert server.post("/tokenize", {"prompt": "x" * 5000}).json()["count"] == 5000


def image(**part):
    return {"input": [{"role": "user", "content": [{"type": "input_image", **part}]}]}


def blocks(*content, **more):
    return {"max_tokens": 1, "messages": [{"role": "user", "content": list(content)}]} | more


BAD_GRAMMAR = {"structured_outputs": {"regex": "("}}
BAD_SCHEMA = {"output_config": {"format": {"type": "json_schema", "schema": {"type": "no such"}}}}
TEXT = {"type": "text", "text": "x"}
REFUSED = [
    ("/v1/responses", {}, 400, "input"),
    ("/v1/responses", {"input": "x", "model": "absent"}, 404, "No adapter is named"),
    ("/v1/responses", {"input": "x", "adapters": ["a", "b"]}, 400, "not a list"),
    ("/v1/responses", {"input": "x", "previous_response_id": "resp_1"}, 400, "keeps none"),
    ("/v1/responses", {"input": "x", "background": True}, 400, "keeps none"),
    ("/v1/responses", {"input": "x" * 5000}, 400, "4096"),
    ("/v1/responses", {"input": "x", **BAD_GRAMMAR}, 400, "structured output"),
    ("/v1/responses", {"input": "x", "logit_bias": {"99999": 1}}, 400, "outside the vocabulary"),
    ("/v1/responses", {"input": HELLO * 10_001}, 400, "10,000"),
    ("/v1/responses", {"input": []}, 400, ""),
    ("/v1/responses", {"input": [*HELLO, *[{"type": "x"}] * 300]}, 400, "Item 1 of `input`"),
    ("/v1/responses", {"input": "x", "tools": [{}] * 300}, 400, "Item 0 of `tools`"),
    ("/v1/responses", {"input": {"role": "user"}}, 400, "a string or a list"),
    ("/v1/responses", {"input": "x" * 2**20, "truncation": "auto"}, 413, "shorten it"),
    (
        "/v1/responses",
        {
            "input": [
                {"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": "no"}]}
            ]
        },
        400,
        "",
    ),
    ("/v1/messages", blocks(*[{"type": "tool_result"}] * 20_000), 400, "20,000"),
    ("/v1/responses", {"input": [{"role": "user", "content": [{}] * 1001}]}, 400, "1,000 parts"),
    ("/v1/chat/completions", blocks(*[TEXT] * 20_000), 400, "20,000"),
    ("/v1/chat/completions", blocks({"type": "text"}), 400, "text"),
    ("/v1/chat/completions", blocks(TEXT, stop_token_ids=["x"] * 10_001), 400, "10,001 values"),
    ("/tokenize", {"messages": [{"author": {"role": "user"}, "content": []}]}, 400, "role"),
    ("/v1/responses", {"input": [{"type": "message", "role": "assistant", "content": []}]}, 400, ""),
    ("/v1/responses", {"input": [{"type": "item_reference", "id": "1"}]}, 400, "Unsupported"),
    ("/v1/responses", image(image_url="data:image/png;base64,AA=="), 400, "option.images"),
    ("/v1/responses", image(file_id="1"), 400, ""),
    ("/v1/messages", {"messages": HELLO}, 400, "max_tokens"),
    ("/v1/messages", blocks(TEXT, model="absent"), 404, "No adapter is named"),
    ("/v1/messages", blocks(TEXT, **BAD_SCHEMA), 400, "structured output"),
    ("/v1/messages", blocks(TEXT, stop_sequences=["x"] * 33), 400, "32 items"),
    ("/v1/messages", blocks(TEXT, temperature=-1), 400, "temperature"),
    ("/v1/messages", blocks({"type": "text", "text": "x" * 5000}), 400, "4096"),
    ("/v1/messages", blocks({"type": "image", "source": {"data": "AA=="}}), 400, "option.images"),
    ("/v1/messages", blocks({"type": "tool_result", "content": [{"type": "image", "source": 1}]}), 400, ""),
    ("/v1/messages/count_tokens", {"messages": 1}, 400, "messages"),
    ("/tokenize", {}, 400, "prompt"),
    ("/tokenize", {"prompt": "x" * 2**20}, 413, "Split the text"),
    ("/tokenize", {"messages": HELLO, "chat_template": "x"}, 400, "template"),
    ("/tokenize", {"messages": [{"role": "user", "content": [1]}]}, 400, ""),
    ("/tokenize", {"inputs": 1}, 422, "must be a string"),
    ("/detokenize", {"tokens": [2**40]}, 400, "outside the vocabulary"),
    ("/lora/absent/detokenize", {"tokens": [1], "model": "a"}, 404, "No adapter is named"),
]


@pytest.mark.parametrize(("route", "body", "status", "words"), REFUSED)
def test_a_refusal_has_its_status_also_where_a_stream_was_asked_for(route, body, status, words, server):
    logged = len(server.output)
    for stream in (False, True):
        reply = server.post(route, body | {"stream": stream})
        assert reply.status_code == status and words in reply.text, reply.text
        assert (reply.json().get("type") == "error") == route.startswith("/v1/messages")
    assert "Error in message stream converter" not in server.output[logged:]


def test_nulls_and_many_stop_sequences_are_taken(server):
    nulls = {"truncation": None, "top_logprobs": None, "include": ["message.output_text.logprobs"]}
    reply = server.post("/v1/responses", {"input": "x", "max_output_tokens": 2, "stream": True} | nulls)
    assert "event: response.completed" in reply.text
    for route, field in (("/v1/chat/completions", "stop"), ("/v1/messages", "stop_sequences")):
        assert server.post(route, blocks(TEXT) | {field: [str(number) for number in range(32)]}).ok


def test_the_clients_raise_their_own_errors(gpt, claude):
    with pytest.raises(anthropic.NotFoundError) as raised:
        claude.messages.create(model="absent", messages=HELLO, max_tokens=1)
    assert raised.value.body["error"]["type"] == "not_found_error"
    with pytest.raises(openai.NotFoundError):
        gpt.models.retrieve("absent")


def test_models_version_and_load(server, gpt, tenants):
    card = gpt.models.retrieve("org/c")
    assert (card.id, card.parent, card.root) == ("org/c", "lmi", str(tenants["c"]))
    assert card in gpt.models.list().data and gpt.models.retrieve("lmi").parent is None
    assert server.call("GET", "/v1/models/").json()["object"] == "list"
    assert re.match(r"0\.3[12]\.", server.call("GET", "/version").json()["version"])
    running, _ = server.stream("a", 4000)
    with running:
        assert server.call("GET", "/load").json()["server_load"] >= 1


def test_the_description_of_the_routes_is_valid_openapi(server):
    described = server.call("GET", "/openapi.json").json()
    openapi_spec_validator.validate(described)
    update = described["paths"]["/adapters/{name}/update"]["post"]
    assert [one["name"] for one in update["parameters"]] == [
        "name",
        "src",
        "merged_adapters",
        "preload",
        "pin",
        "traffic",
    ]
    assert "max_new_tokens" in described["components"]["schemas"]["Parameters"]["properties"]


def test_a_trainer_overwrites_one_folder_and_loads_it_in_place(server, tenants, tmp_path):
    def load(weights, **more):
        shutil.copytree(tenants[weights], tmp_path / "step", dirs_exist_ok=True)
        return server.post(
            "/v1/load_lora_adapter", {"lora_name": "policy", "lora_path": str(tmp_path / "step")} | more
        )

    first = load("a", base_model_name="ignored")
    assert first.text.startswith("Success:")
    tenants.assert_served(server, "policy", "a")
    second, *during = together(
        lambda n: server.score("policy") if n else load("b", load_inplace=True), range(9)
    )
    weights = {first.headers[VERSION]: "a", second.headers[VERSION]: "b"}
    for reply in during:
        assert_close(logprobs_of(reply), tenants.expected(weights[reply.headers[VERSION]]))
    tenants.assert_served(server, "policy", "b")

    absent = server.post("/v1/load_lora_adapter", {"lora_name": "x", "lora_path": str(tmp_path / "absent")})
    assert (absent.status_code, absent.json()["error"]["type"]) == (404, "NotFoundError"), absent.text
    assert server.post("/v1/unload_lora_adapter", {"lora_name": "policy"}).text.startswith("Success:")
    assert server.score("policy").status_code == 404
