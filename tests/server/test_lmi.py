"""DJL's protocol, over plain HTTP and through boto3."""

import json

import pytest
import torch
from botocore.exceptions import ClientError

from tests.server.conftest import assert_close
from tests.support.models import EOS, make_tokenizer, token_logprobs
from tests.support.server import VERSION, Server

TOKENIZER = make_tokenizer()
TEXT = "Hello, w\u00f6rld"
IDS = TOKENIZER.encode(TEXT)
IDENTIFIER = "X-Amzn-SageMaker-Adapter-Identifier"


def invoke(server, inputs=TEXT, *, adapters=None, path="/invocations", **parameters):
    reply = server.post(path, {"inputs": inputs, "adapters": adapters, "parameters": parameters})
    assert reply.ok, reply.text
    return reply.json()


def lines(server, headers=None, **parameters):
    reply = server.post(
        "/invocations", {"inputs": TEXT, "parameters": parameters, "stream": True}, headers=headers
    )
    return [json.loads(line.removeprefix(b"data: ")) for line in reply.content.split(b"\n") if line]


def greedy(model, count):
    return model.generate(torch.tensor([IDS]), max_new_tokens=count, do_sample=False)[0, len(IDS) :].tolist()


@pytest.mark.parametrize("adapter", [None, "a"])
def test_a_plain_request_is_greedy_for_30_tokens(adapter, server, tenants):
    written = greedy(tenants.model(adapter), 30)
    assert invoke(server, adapters=adapter) == {"generated_text": TOKENIZER.decode(written, True)}
    details = invoke(server, adapters=adapter, details=True, decoder_input_details=True)["details"]
    assert [token["id"] for token in details["prefill"] + details["tokens"]] == IDS + written
    scores = [token["log_prob"] for token in details["prefill"][1:] + details["tokens"]]
    assert_close(scores, token_logprobs(tenants.model(adapter), IDS + written))
    assert "".join(token["text"] for token in details["prefill"]) == details["inputs"] == TEXT
    assert (details["finish_reason"], details["generated_tokens"]) == ("length", 30)


def test_every_way_of_naming_an_adapter_in_order(server):
    versions = {name: listed["version"] for name, listed in server.listed().items()}

    def answered_by(path="/invocations", headers=None, **body):
        body["parameters"] = body.get("parameters", {}) | {"max_new_tokens": 1}
        reply = server.post(
            path, {"inputs": "x", "prompt" if "v1" in path else "ignored": "x"} | body, headers=headers
        )
        assert reply.ok, reply.text
        return next((name for name in versions if versions[name] == reply.headers.get(VERSION)), None)

    for path in ("/invocations", "/generate", "/v1/completions", "/predictions/lmi", "/models/lmi/invoke"):
        assert answered_by(path, {IDENTIFIER: "a"}, adapters="b") == "a"
        assert answered_by(f"{path}?adapter=a", adapters="b") == "a"
        assert answered_by(path, adapters="b", parameters={"adapter_id": "a"}) == "b"
        assert answered_by(path, parameters={"adapter_id": "org/c"}, model="a") == "org/c"
        assert answered_by(path, model="org/c", adapters="") == "org/c"
    assert answered_by(headers={"X-Amzn-SageMaker-Custom-Attributes": f"k=v; {IDENTIFIER} = b"}) == "b"
    assert {answered_by(model=name) for name in ("", None, "lmi", "tgi")} == {None}


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ({"inputs": "x", "adapters": "nobody"}, "No adapter is named 'nobody'"),
        ({"inputs": "x", "model": "gpt-4"}, "No adapter is named 'gpt-4'"),
        ({"inputs": "x", "adapter_id": "a"}, '"adapters"'),
        ({"inputs": "x", "adapters": 3}, "as a string"),
        ({"inputs": ["x"] * 3, "adapters": ["a", "b"]}, "2 names for 3 inputs"),
        ({"inputs": ["x"], "stream": True}, "cannot be streamed"),
        ({"inputs": ""}, "not empty"),
        ({"text": "x"}, "`inputs`, `prompt` or `messages`"),
        ({"inputs": "x", "parameters": {"max_new_token": 3}}, "Did you mean `max_new_tokens`"),
        ({"inputs": "x", "parameters": {"typical_p": 0.5}}, "not supported"),
        ({"inputs": "x", "parameters": {"top_p": 2}}, "parameters.top_p"),
        ({"inputs": "x", "parameters": {"max_new_tokens": 5000}}, "option.max_model_len"),
        ({"inputs": "x", "parameters": {"stop": ["a"], "stop_sequences": ["b"]}}, "two names"),
        ({"inputs": "x", "parameters": {"min_tokens": 99}}, "min_tokens"),
        ({"prompt": "x", "temperature": -1}, "temperature"),
    ],
)
def test_refusals_are_424_with_the_reason(body, reason, server):
    reply = server.post("/invocations", body)
    assert (reply.status_code, reply.json()["code"]) == (424, 424)
    assert reason in reply.json()["error"]


def test_the_front_ends_refusals(server):
    body = {"inputs": "x"}
    assert server.post("/invocations", body, headers={"handler": "x"}).status_code == 400
    assert (
        server.post(
            "/invocations", body, headers={"X-Amzn-SageMaker-Custom-Attributes": "handler=x"}
        ).status_code
        == 400
    )
    assert server.post("/predictions/other", body).status_code == 404
    assert server.post("/nowhere", body).json()["code"] == 404
    assert server.call("GET", "/invocations").status_code == 405
    assert server.post("/ping").status_code == 200


def test_bodies_as_clients_send_them(server):
    expected, text = invoke(server), json.dumps({"inputs": TEXT}, ensure_ascii=False)
    for data in (text.encode(), text.encode("utf-8-sig"), text.encode("utf-16")):
        assert server.post("/invocations", data=data).json() == expected
    assert (
        server.post("/invocations", data=TEXT.encode(), headers={"Content-Type": "text/plain"}).json()
        == expected
    )


def test_bytes_that_are_not_text_are_refused_and_never_guessed(server):
    for indent in (None, 2):
        data = json.dumps({"inputs": "Gr\u00fc\u00dfe ?"}, ensure_ascii=False, indent=indent).encode()
        reply = server.post("/invocations", data=data.replace(b"?", b"\xff"))
        assert reply.status_code == 424 and "0xff" in reply.text

    def plain(charset):
        return server.post(
            "/invocations", data=b"Gr\xfc\xdfe", headers={"Content-Type": f"text/plain{charset}"}
        )

    assert plain("").status_code == 424 and "UTF-8" in plain("").text
    assert plain("; charset=ISO-8859-1").json() == invoke(server, "Gr\u00fc\u00dfe")


def test_a_list_of_inputs_with_a_list_of_adapters(server):
    names = ["a", "", "b", "org/c"]
    assert invoke(server, [TEXT] * 4, adapters=names) == [invoke(server, adapters=name) for name in names]
    assert invoke(server, [TEXT, "Other"], adapters="a") == [
        invoke(server, t, adapters="a") for t in (TEXT, "Other")
    ]


def test_sampling(server):
    plain = invoke(server)
    assert invoke(server, do_sample=False, temperature=2) == plain == invoke(server, do_sample=True, top_k=1)
    drawn = invoke(server, temperature=1.5, seed=1)
    assert (
        plain
        != drawn
        == invoke(server, temperature=1.5, seed=1)
        != invoke(server, temperature=1.5, seed=2**64 - 1)
    )
    unseeded = invoke(server, do_sample=True, details=True)
    assert (
        invoke(server, do_sample=True, seed=unseeded["details"]["seed"])["generated_text"]
        == unseeded["generated_text"]
    )
    assert invoke(server, repetition_penalty=5, max_new_tokens=99) != invoke(server, max_new_tokens=99)


def test_prompt_and_ending_parameters(server):
    assert invoke(server, return_full_text=True)["generated_text"] == TEXT + invoke(server)["generated_text"]
    assert invoke(server, "x" * 100_000 + TEXT, truncate=len(IDS)) == invoke(server)
    ended = invoke(server, logit_bias={EOS: 100}, details=True)
    assert (ended["generated_text"], ended["details"]["finish_reason"]) == ("", "eos_token")
    assert (
        invoke(server, logit_bias={EOS: 100}, details=True, ignore_eos_token=True)["details"][
            "generated_tokens"
        ]
        == 30
    )


@pytest.mark.parametrize("seed", range(4))
def test_streamed_text_equals_plain_text_across_characters_and_stops(seed, server):
    drawn = {
        "allowed_token_ids": sorted(set(TOKENIZER.encode("a\u00e9\u20ac"))),
        "temperature": 2,
        "seed": seed,
    }
    whole = invoke(server, **drawn, max_new_tokens=300, details=True)
    text = whole["generated_text"]
    assert (
        text == TOKENIZER.decode([token["id"] for token in whole["details"]["tokens"]]) and "\u00e9" in text
    )
    stop = text[text.index("\u00e9", 5) - 2 :][:4]
    for key, stops in (("stop", []), ("stop", [stop]), ("stop_sequences", ["never", stop])):
        expected = text.partition(stop)[0] if stops else text
        streamed = lines(server, **drawn, max_new_tokens=300, **{key: stops})
        assert invoke(server, **drawn, max_new_tokens=300, **{key: stops})["generated_text"] == expected
        assert (
            "".join(line["token"]["text"] for line in streamed) == streamed[-1]["generated_text"] == expected
        )
        assert streamed[-1]["details"]["finish_reason"] == ("stop_sequence" if stops else "length")
        assert not any("generated_text" in line for line in streamed[:-1])


def test_the_framing_of_streams(server):
    def stream(path, body, accept="*/*"):
        reply = server.post(path, body | {"stream": True}, headers={"Accept": accept})
        return reply.headers["Content-Type"], reply.content.startswith(b"data: "), b"[DONE]" in reply.content

    assert stream("/invocations", {"inputs": "x"}) == ("application/jsonlines", False, False)
    assert stream("/invocations", {"inputs": "x"}, "text/event-stream") == ("text/event-stream", True, False)
    assert stream("/invocations", {"prompt": "x"}) == ("application/jsonlines", False, False)
    assert stream("/invocations", {"prompt": "x"}, "text/event-stream") == ("text/event-stream", True, True)
    assert stream("/v1/completions", {"prompt": "x"}) == ("text/event-stream", True, True)


@pytest.mark.parametrize(
    ("formatter", "kind"), [("jsonlines", "application/jsonlines"), ("SSE", "text/event-stream")]
)
def test_a_streaming_formatter_streams_unless_told_not_to(formatter, kind, sharded):
    with Server(sharded, output_formatter=formatter) as server:
        assert server.post("/invocations", {"inputs": "x"}).headers["Content-Type"] == kind
        assert "generated_text" in server.post("/invocations", {"inputs": "x", "stream": False}).json()


def test_boto3(server):
    runtime, body = server.runtime(), {"inputs": TEXT}
    for component, adapter in (
        ({}, None),
        ({"InferenceComponentName": "lmi"}, None),
        ({"InferenceComponentName": "a"}, "a"),
    ):
        reply = runtime.invoke_endpoint(EndpointName="e", Body=json.dumps(body), **component)
        assert json.load(reply["Body"]) == invoke(server, adapters=adapter)
        streamed = json.dumps(body | {"stream": True})
        events = runtime.invoke_endpoint_with_response_stream(EndpointName="e", Body=streamed, **component)
        parts = [json.loads(event["PayloadPart"]["Bytes"]) for event in events["Body"]]
        assert (
            "".join(part["token"]["text"] for part in parts)
            == invoke(server, adapters=adapter)["generated_text"]
        )
        assert events["ContentType"] == "application/jsonlines"
    assert reply["CustomAttributes"] == f"adapter-version={server.listed()['a']['version']}"
    for call in (runtime.invoke_endpoint, runtime.invoke_endpoint_with_response_stream):
        with pytest.raises(runtime.exceptions.ModelError) as failure:
            call(EndpointName="e", InferenceComponentName="nobody", Body=json.dumps(body))
        assert isinstance(failure.value, ClientError) and failure.value.response["OriginalStatusCode"] == 424
        assert "nobody" in json.loads(failure.value.response["OriginalMessage"])["error"]


BASE_CODE = """
from djl_python.input_parser import input_formatter
from djl_python.output_formatter import output_formatter

@input_formatter
def read(payload, tokenizer=None, **kwargs):
    parameters = {"max_new_tokens": len(tokenizer) // 100}
    return {"inputs": payload["question"], "stream": payload.get("stream"), "parameters": parameters}

@output_formatter
def write(reply):
    if reply.get("index") == 2:
        raise RuntimeError("not the third")
    return {"answer": reply.get("generated_text")}
"""
ADAPTER_CODE = """
from djl_python.output_formatter import output_formatter

@output_formatter
def write(reply):
    return "tenant says " + reply.generated_text
"""


def test_formatters_of_the_model_and_of_an_adapter(server, folder, tenants):
    (folder / "model.py").write_text(BASE_CODE, encoding="utf-8-sig", newline="\r\n")
    code = tenants.beside(folder, "a", "b") / "adapters/a/model.py"
    code.write_text(ADAPTER_CODE)
    assert "option.trust_adapter_code=true" in server.register("code", code.parent, status=424).text
    expected = {name: invoke(server, adapters=name, max_new_tokens=3)["generated_text"] for name in "ab"}
    with Server(folder, trust_adapter_code=True) as custom:
        listed = custom.post("/invocations", {"question": [TEXT, TEXT], "adapters": ["b", "a"]})
        assert listed.status_code == 424 and "'a' has formatters of its own" in listed.text
        question = {"question": TEXT}
        assert custom.post("/invocations", question | {"adapters": "b"}).json() == {"answer": expected["b"]}
        assert (
            custom.post("/invocations", question | {"adapters": "a"}).content.decode()
            == f"tenant says {expected['a']}"
        )
        failed = custom.post("/invocations", {"inputs": "x"})
        assert failed.status_code == 424 and "KeyError: 'question'" in failed.text
        *_, last = streamed = list(
            map(json.loads, custom.post("/invocations", question | {"stream": True}).iter_lines())
        )
        assert len(streamed) == 3 and "not the third" in last["error"]
        assert (last["token"]["id"], last["details"]["finish_reason"]) == (-1, "error")
        for broken in ("def (", "raise SystemExit(1)"):
            code.write_text(broken)
            assert (
                "Loading model.py failed"
                in custom.register("broken", code.parent, preload=False, status=424).text
            )
