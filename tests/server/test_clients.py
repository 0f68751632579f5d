"""The clients of TGI, LoRAX and OpenAI, unchanged."""

import json
import re
import shutil

import lorax
import openai
import pytest
import text_generation
from huggingface_hub import InferenceClient

from tests.server.test_lmi import IDS, TEXT, TOKENIZER, greedy
from tests.support.server import Server, upload
from tests.support.stand_ins import Hub

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
# A random model would write white space for ever.
NO_SPACES = dict.fromkeys(TOKENIZER.encode(" \t\r\n"), -100)
MESSAGES = [{"role": "user", "content": TEXT}]


def expected_text(tenants, name, count=12):
    return TOKENIZER.decode(greedy(tenants.model(name), count), True)


def test_huggingface_hubs_client(server, tenants):
    client, expected = InferenceClient(server.url), expected_text(tenants, "org/c"[-1])
    asked = {"adapter_id": "org/c", "max_new_tokens": 12}
    assert client.text_generation(TEXT, **asked) == expected
    assert "".join(client.text_generation(TEXT, **asked, stream=True)) == expected
    details = client.text_generation(
        TEXT, **asked, details=True, decoder_input_details=True, top_n_tokens=2
    ).details
    assert [token.id for token in details.prefill] == IDS and details.finish_reason == "length"
    assert [top[0]["id"] for top in details.top_tokens] == [token.id for token in details.tokens]
    matching = client.text_generation("x", adapter_id="a", grammar={"type": "regex", "value": "[0-9]{3}"})
    assert re.fullmatch("[0-9]{3}", matching)
    chat = {"messages": MESSAGES, "model": "a", "max_tokens": 8, "temperature": 0}
    streamed = "".join(
        chunk.choices[0].delta.content or "" for chunk in client.chat_completion(**chat, stream=True)
    )
    assert client.chat_completion(**chat).choices[0].message.content == streamed


def test_tgis_client(server, tenants):
    client, expected = text_generation.Client(server.url), expected_text(tenants, None)
    assert client.generate(TEXT, max_new_tokens=12).generated_text == expected
    stop = expected[4:6]
    events = list(client.generate_stream(TEXT, max_new_tokens=12, stop_sequences=[stop]))
    streamed = "".join(event.token.text for event in events if not event.token.special)
    assert streamed == events[-1].generated_text == expected.partition(stop)[0] + stop
    assert events[-1].details.finish_reason == "stop_sequence"
    best = client.generate(TEXT, best_of=2, temperature=1.0).details
    mean = [
        sum(token.logprob for token in one.tokens) / len(one.tokens)
        for one in (best, *best.best_of_sequences)
    ]
    assert mean[0] > mean[1]
    for refused in ({"watermark": True}, {"typical_p": 0.5}, {"max_new_tokens": 10**6}):
        with pytest.raises(text_generation.errors.ValidationError):
            client.generate(TEXT, **refused)


@pytest.mark.parametrize(
    "parameters",
    [
        {"temperature": 0},
        {"top_p": 1},
        {"top_k": 0},
        {"max_new_tokens": 0},
        {"best_of": 2},
        {"adapter_id": "nobody"},
        {"grammar": {"type": "regex", "value": "("}},
    ],
)
def test_tgis_refusals(parameters, server):
    for path in ("/", "/generate", "/generate_stream"):
        reply = server.post(path, {"inputs": "x", "parameters": parameters})
        assert (reply.status_code, reply.json()["error_type"]) == (422, "validation")


def test_loraxs_client_and_its_sources(server, sharded, tenants, prefix, tmp_path):
    with pytest.raises(lorax.errors.ShardNotReadyError, match="adapter_sources"):
        lorax.Client(server.url).generate(TEXT, adapter_id=str(tenants["a"]), adapter_source="local")
    in_s3, local = upload(tenants["a"], f"{prefix}/ok/a"), shutil.copytree(tenants["b"], tmp_path / "ok/b")
    with Hub({"org/c": tenants["c"]}) as hub:
        variables = hub.variables(tmp_path / "hub") | {"HF_TOKEN": hub.TOKEN}
        with Server(
            sharded, adapter_sources=f"{prefix}/ok,{local.parent},org", variables=variables, cold=True
        ) as own:
            client = lorax.Client(own.url)
            for name, location, source in (
                ("a", in_s3, "s3"),
                ("b", str(local), "local"),
                ("c", "org/c", None),
            ):
                asked = {
                    "adapter_id": location,
                    "adapter_source": source,
                    "max_new_tokens": 12,
                    "temperature": 0,
                }
                assert client.generate(TEXT, **asked).generated_text == expected_text(tenants, name)
                assert list(client.generate_stream(TEXT, **asked))[-1].generated_text == expected_text(
                    tenants, name
                )
            with pytest.raises(lorax.errors.ValidationError, match="No adapter is named 'a'"):
                client.generate(
                    TEXT,
                    merged_adapters=lorax.types.MergedAdapters(ids=["a", "b"], weights=[1, 1], density=1),
                )
            with pytest.raises(lorax.errors.ValidationError, match="adapter_source 's3'"):
                client.generate(TEXT, adapter_id=in_s3, adapter_source="local")


def test_openais_client(server, tenants):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    assert [model.id for model in client.models.list()] == ["lmi", "a", "b", "org/c"]
    asked = {"model": "b", "prompt": TEXT, "max_tokens": 12, "temperature": 0}
    plain = client.completions.create(**asked)
    assert plain.model == "b" and plain.choices[0].text.rstrip("\ufffd") == expected_text(
        tenants, "b"
    ).rstrip("\ufffd")
    assert (
        "".join(c.choices[0].text for c in client.completions.create(**asked, stream=True))
        == plain.choices[0].text
    )
    assert len(client.completions.create(model="a", prompt=["x", "y"], n=2).choices) == 4
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="nobody", messages=MESSAGES)
    with pytest.raises(openai.BadRequestError, match=r"outside the vocabulary|out of vocabulary"):
        client.completions.create(model="a", prompt=[10**6], stream=True)


def test_a_reply_with_many_logprobs_equals_its_stream(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    asked = {"model": "a", "max_tokens": 300, "temperature": 0, "extra_body": {"ignore_eos": True}}
    calls = (
        (client.completions, {"prompt": TEXT, "logprobs": 3}, lambda scores: scores.token_logprobs),
        (
            client.chat.completions,
            {"messages": MESSAGES, "logprobs": True, "top_logprobs": 3},
            lambda scores: [token.logprob for token in scores.content],
        ),
    )
    for route, own, numbers in calls:
        whole = route.create(**asked, **own)
        pieces = [chunk.choices[0].logprobs for chunk in route.create(**asked, **own, stream=True)]
        streamed = [number for piece in pieces if piece for number in numbers(piece)]
        assert (whole.model, whole.usage.completion_tokens, len(streamed)) == ("a", 300, 300)
        assert numbers(whole.choices[0].logprobs) == pytest.approx(streamed, abs=1e-4)


def test_tools_and_structured_output_for_an_adapter(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    asked = {"model": "a", "messages": MESSAGES, "max_tokens": 200, "temperature": 0, "logit_bias": NO_SPACES}
    shaped = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
    assert set(
        json.loads(client.chat.completions.create(**asked, response_format=shaped).choices[0].message.content)
    ) == {"ok"}
    tool = {"type": "function", "function": {"name": "decide", "parameters": SCHEMA, "strict": True}}
    forced = {"type": "function", "function": {"name": "decide"}}
    (call,) = (
        client.chat.completions.create(**asked, tools=[tool], tool_choice=forced)
        .choices[0]
        .message.tool_calls
    )
    assert call.function.name == "decide" and set(json.loads(call.function.arguments)) == {"ok"}


def test_two_real_tgi_deployments_as_written(tenants, tmp_path):
    repositories = {"org/base": tenants.base} | {f"org/{name}": tenants[name] for name in "abc"}
    with Hub(repositories) as hub:
        reach = hub.variables(tmp_path / "hub")
        on_sagemaker = {
            "HF_MODEL_ID": "org/base",
            "LORA_ADAPTERS": "org/a,org/b,org/c",
            "SM_NUM_GPUS": "1",
            "MAX_INPUT_LENGTH": "16000",
            "MAX_TOTAL_TOKENS": "19000",
            "HF_TOKEN": hub.TOKEN,
        }
        with Server(variables=reach | on_sagemaker, cold=True, dtype="float32") as server:
            body = {"inputs": TEXT, "parameters": {"adapter_id": "org/b", "max_new_tokens": 12}}
            assert server.post("/invocations", body).json() == [
                {"generated_text": expected_text(tenants, "b")}
            ]
            assert server.post("/invocations", body | {"stream": True}).text.startswith("data: ")
            too_long = server.post("/invocations", {"inputs": "a" * 16001})
            assert too_long.status_code == 422 and "takes 16000" in too_long.text
            info = server.call("GET", "/info").json()
            assert (info["model_id"], info["max_input_tokens"], info["max_total_tokens"]) == (
                "org/base",
                16000,
                19000,
            )

        flags = [
            "--model-id",
            "org/base",
            "--num-shard",
            "1",
            "--max-concurrent-requests",
            "128",
            "--lora-adapters",
            "org/a",
        ]
        with Server(
            None, *flags, variables=reach | {"HUGGING_FACE_HUB_TOKEN": hub.TOKEN}, cold=True
        ) as server:
            probe = server.post(
                "/generate", {"inputs": "test", "parameters": {"max_new_tokens": 1, "adapter_id": "org/a"}}
            )
            assert list(probe.json()) == ["generated_text"]
            assert server.call("GET", "/health").ok and server.call("GET", "/").ok
