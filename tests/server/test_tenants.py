"""A server with a file of tenants: who reaches what, their shares, and their bill."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest
import yaml

from lorahost.api.routes import build_router
from lorahost.settings import Settings
from lorahost.tenants.keys import key_hash
from tests.server.test_life_cycle import packed
from tests.support.server import VERSION, Server, until

API, ADMIN = "key-for-callers", "key-for-operators"
TENANTS = {
    "acme": {"adapters": ["acme", "acme/*"], "manage": True, "base": True},
    "globex": {"adapters": ["globex", "globex/*"]},
    "initech": {"base": True, "manage": True},
    "metered": {"base": True, "tokens_per_minute": 10},
}
BODY = {"inputs": "x", "parameters": {"max_new_tokens": 1}}
OPENAI = {"max_tokens": 1, "prompt": "x"}
CHAT = {"max_tokens": 1, "messages": [{"role": "user", "content": "x"}]}

# Who may use each route. A new route fails the walk until it is listed here.
OPEN = {"GET /ping", "POST /ping", "GET /health", "GET /", "GET /execution-parameters"}
INFORMATION = {"GET /info", "GET /v1/models", "GET /version", "GET /openapi.json"}
MODEL = {"GET /v1/models/{id}"}
OPERATORS = {"GET /metrics", "GET /load"}
LOCAL = {"POST /v1/load_lora_adapter", "POST /v1/unload_lora_adapter"}
OF_VLLM = {
    "POST /v1/completions": OPENAI,
    "POST /v1/chat/completions": CHAT,
    "POST /v1/responses": {"input": "x", "max_output_tokens": 1},
    "POST /v1/messages": CHAT,
    "POST /v1/messages/count_tokens": CHAT,
    "POST /tokenize": OPENAI,
    "POST /detokenize": {"tokens": [1]},
}
# This server generates, so it refuses them once the key has passed: with 424 on TEI's routes, or else 400.
OF_TEI = ("/embed", "/predict", "/rerank", "/similarity")
POOLING = {
    f"POST {prefix}{path}": 424 if path in OF_TEI else 400
    for prefix in ("", "/lora/{adapter}")
    for path in (*OF_TEI, "/v1/embeddings", "/classify", "/score", "/v1/score", "/v1/rerank", "/v2/rerank")
}
# Each with the adapter `acme` in its path.
NAMED = {route.replace(" ", " /lora/{adapter}"): body for route, body in OF_VLLM.items()}
TOKENIZER_INFO = {"GET /tokenizer_info", "GET /lora/{adapter}/tokenizer_info"}
INFERENCE = OF_VLLM | {
    "POST /invocations": BODY,
    "POST /predictions/{model}": BODY,
    "POST /models/{model}/invoke": BODY,
    "POST /endpoints/{endpoint}/invocations": BODY,
    "POST /endpoints/{endpoint}/invocations-response-stream": BODY,
    "POST /endpoints/{endpoint}/openai/v1/chat/completions": CHAT,
    "POST /endpoints/{endpoint}/inference-components/{component}/openai/v1/chat/completions": CHAT,
    "POST /": BODY,
    "POST /generate": BODY,
    "POST /generate_stream": BODY,
}
MANAGEMENT = {
    f"{method} {root}{rest}"
    for root in ("/adapters", "/models/{model}/adapters")
    for method, rest in (
        *(("POST", ""), ("GET", ""), ("GET", "/{name}"), ("DELETE", "/{name}")),
        *(("POST", "/{name}/update"), ("POST", "/{name}/rollback")),
        *(("POST", "/{name}/promote"), ("GET", "/{name}/versions")),
    )
}


def route_table():
    stand_in = SimpleNamespace(service=SimpleNamespace(settings=Settings(folder="/")))
    *routes, _no_route = build_router(stand_in).routes
    return [f"{method} {route.endpoint.path}" for route in routes for method in route.methods - {"HEAD"}]


def write_tenants(path, tenants):
    keyed = {name: fields | {"keys": [key_hash(f"key-of-{name}")]} for name, fields in tenants.items()}
    path.with_suffix(".new").write_text(yaml.safe_dump(keyed))
    path.with_suffix(".new").replace(path)


@pytest.fixture(scope="module")
def served(sharded, tenants, tmp_path_factory):
    root = tmp_path_factory.mktemp("tenanted")
    folder = shutil.copytree(sharded, root / "model")
    shutil.copytree(tenants["b"], root / "store/globex/stored")
    write_tenants(folder / "tenants.yaml", TENANTS)
    options = {
        "lora_adapters": f"acme={tenants['a']},globex={tenants['b']}",
        "adapter_store": root / "store",
        "adapter_sources": f"upload,{root},{tenants.root}",
        "trust_adapter_code": True,
        "adapter_refresh_interval": 0.2,
        "max_rolling_batch_size": 4,
        "max_model_len": 4096,
        "enable_prompt_tokens_details": True,
        "scheduling_policy": "priority",
        "log_format": "json",
    }
    keys = {"api_key": API, "admin_key": ADMIN, "tenants": "tenants.yaml", "usage_log": root / "usage"}
    with Server(folder, **keys, **options) as server:
        server.root = root
        yield server


def call(server, route, key, body=None, name="", headers=None, **options):
    method, path = route.format(
        model="lmi", endpoint="e", component="e-base", name=name, id="lmi", adapter="acme"
    ).split(" ")
    key = f"key-of-{key}" if key in (*TENANTS, "newcomer") else key
    return server.call(method, path, body, headers={"X-Api-Key": key} | (headers or {}), **options)


def status(reply):
    is_wrapped = reply.headers.get("x-amzn-errortype") == "ModelError"
    return reply.json()["OriginalStatusCode"] if is_wrapped else reply.status_code


def usage_lines(server, *replies):
    def stored():
        files = (server.root / "usage").rglob("*.jsonl")
        lines = [json.loads(line) for file in files for line in file.read_text().splitlines()]
        found = [[one for one in lines if one["request_id"] == r.headers["X-Request-Id"]] for r in replies]
        return all(found) and [line for lines in found for line in lines]

    return until(stored)


def test_the_walk_covers_the_route_table():
    kinds = (
        OPEN,
        INFORMATION,
        MODEL,
        OPERATORS,
        LOCAL,
        INFERENCE,
        NAMED,
        POOLING,
        TOKENIZER_INFO,
        MANAGEMENT,
    )
    assert sorted(route_table()) == sorted(route for kind in kinds for route in kind)


@pytest.mark.parametrize("route", route_table())
def test_every_route_with_each_kind_of_key(route, served):
    keys = ("", "wrong", key_hash("key-of-acme"), API, ADMIN, "acme", "globex")
    body = BODY if route in POOLING else (INFERENCE | NAMED).get(route)
    found = [status(call(served, route, key, body, "acme/absent")) for key in keys]
    # A call that passes finds no name, or not that one.
    passed = 404 if "{name}" in route else 400 if route.startswith("POST") else 200
    expected = {
        **dict.fromkeys(OPEN, (200, 200, 200, 200, 200, 200, 200)),
        **dict.fromkeys(INFORMATION, (401, 401, 401, 200, 200, 200, 200)),
        **dict.fromkeys(OPERATORS, (401, 401, 401, 401, 200, 403, 403)),
        **dict.fromkeys(INFERENCE, (401, 401, 401, 200, 401, 200, 403)),
        **dict.fromkeys(MODEL, (401, 401, 401, 200, 200, 200, 404)),
        **dict.fromkeys(LOCAL, (401, 401, 401, 401, 400, 403, 403)),
        **dict.fromkeys(NAMED, (401, 401, 401, 200, 401, 200, 404)),
        **{one: (401, 401, 401, refused, 401, refused, refused) for one, refused in POOLING.items()},
        "GET /tokenizer_info": (401, 401, 401, 200, 401, 200, 403),
        "GET /lora/{adapter}/tokenizer_info": (401, 401, 401, 200, 401, 200, 404),
        **dict.fromkeys(MANAGEMENT, (401, 401, 401, 401, passed, passed, 403)),
    }
    assert tuple(found) == expected[route]


def test_each_of_a_tenants_json_lines_is_checked_and_billed_as_a_call(served):
    lines = "".join(json.dumps(BODY | {"adapters": name}) + "\n" for name in ("globex", "acme", None))
    assert call(served, "POST /invocations", "", data=lines).status_code == 401
    reply = call(served, "POST /invocations", "globex", data=lines)
    assert [json.loads(line).get("code", 200) for line in reply.text.splitlines()] == [200, 424, 403]
    each = [SimpleNamespace(headers={"X-Request-Id": f"{reply.headers['X-Request-Id']}-{n}"}) for n in "123"]
    billed = [(line["tenant"], line["generated_tokens"]) for line in usage_lines(served, *each)]
    assert billed == [("globex", 1), ("globex", 0), ("globex", 0)]


@pytest.mark.parametrize("stream", [False, True])
def test_responses_and_messages_are_billed_as_a_chat_is(stream, served):
    routes = ("POST /v1/chat/completions", "POST /v1/responses", "POST /v1/messages", "POST /tokenize")
    more = {"model": "globex", "stream": stream}
    replies = [call(served, route, "globex", OF_VLLM[route] | more) for route in routes]
    fields = ("tenant", "adapter", "prompt_tokens", "generated_tokens")
    chat, *others = ([line[field] for field in fields] for line in usage_lines(served, *replies))
    assert chat[2] > 0 and others == [chat, chat, ["globex", "globex", 0, 0]]


def test_a_model_card_shows_no_tenant_a_path_or_anothers_adapter(served, tenants):
    def card(key, name):
        return call(served, f"GET /v1/models/{name}", key)

    assert card(ADMIN, "acme").json()["root"] == str(tenants["a"])
    assert [card("acme", name).json()["root"] for name in ("acme", "lmi")] == ["acme", "lmi"]
    for key in ("acme", API):
        assert answer(card(key, "globex"), "globex") == answer(card(key, "acme/x"), "acme/x")
        assert "/" not in {
            *"".join(one["root"] for one in call(served, "GET /v1/models", key).json()["data"])
        }


def spellings(name):
    """(further body, headers, query) for every way to name an adapter."""
    yield {"model": name}, {}, {}
    yield {"adapters": name}, {}, {}
    yield {"adapters": [name]}, {}, {}
    yield {"parameters": {"adapter_id": name, "max_new_tokens": 1}}, {}, {}
    yield {"parameters": {"adapter_id": name, "adapter_source": "local", "max_new_tokens": 1}}, {}, {}
    yield {}, {"X-Amzn-SageMaker-Adapter-Identifier": name}, {}
    yield {}, {"X-Amzn-SageMaker-Custom-Attributes": f"X-Amzn-SageMaker-Adapter-Identifier={name}"}, {}
    yield {}, {}, {"adapter": name}


def answer(reply, name):
    """All that a caller can tell from a reply, but for the name that it sent and the request's id."""
    headers = {key: text for key, text in reply.headers.items() if not re.search("id$|date", key.lower())}
    return reply.status_code, headers, reply.text.replace(name, "NAME")


@pytest.mark.parametrize("route", INFERENCE)
def test_another_tenants_adapter_answers_as_an_unknown_one(route, served):
    def answers(key, name):
        ways = list(spellings(name))
        if "{endpoint}/invocations" in route:
            ways.append(({}, {"X-Amzn-SageMaker-Inference-Component": name}, {}))
        if "inputs" in INFERENCE[route] and "stream" not in route:
            ways.append(({"inputs": ["x", "x"], "adapters": [name, name]}, {}, {}))
        return [
            answer(call(served, route, key, INFERENCE[route] | more, headers=headers, params=query), name)
            for more, headers, query in ways
        ]

    assert {code for code, _, _ in answers("globex", "globex")} == {200}
    version = f"@{served.listed()['globex']['version'][:8]}"
    assert {code for code, _, _ in answers("globex", f"globex{version}")} == {200}
    pairs = (
        ("globex", "acme/x"),
        ("globex/stored", "acme/xxxxxxxx"),
        (f"globex{version}", f"acme/x{version}"),
    )
    for foreign, unknown in pairs:
        assert answers("acme", foreign) == answers("acme", unknown)


def test_no_path_leads_to_another_tenants_adapter(served, tenants):
    stored = served.root / "store/globex/stored"
    for name in ("acme/../globex/stored", "acme//../globex", str(stored), str(tenants["b"]), "Globex"):
        for more, headers, query in spellings(name):
            reply = call(served, "POST /generate", "acme", BODY | more, headers=headers, params=query)
            assert reply.status_code == 422 and "No adapter is named" in reply.text
    assert call(served, "POST /generate", "globex", BODY | {"adapters": "globex/stored"}).ok


def test_a_tenant_manages_only_its_own_adapters_and_only_by_upload(served, tenants, tmp_path):
    archive = packed(tenants["c"])
    for route in sorted(route for route in MANAGEMENT if "{name}" in route):
        for data in (None, archive):
            foreign, unknown = (
                answer(call(served, route, "acme", name=name, data=data), name)
                for name in ("globex", "acme/x")
            )
            assert foreign == unknown and foreign[0] == 404

    def register(name, data=archive, **query):
        return call(served, "POST /adapters", "acme", params={"name": name} | query, data=data)

    assert answer(register("globex"), "globex") == answer(register("absent"), "absent")
    assert register("globex").status_code == register("acme/new", pin="true").status_code == 403
    for src in (tenants["c"], "s3://bucket/prefix", "org/name", "upload"):
        assert register("acme/new", None, src=src).status_code == 403
        assert call(served, "POST /adapters/acme/update", "acme", {"src": str(src)}).status_code == 403
    with_code = shutil.copytree(tenants["c"], tmp_path / "code")
    (with_code / "model.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "model.py" in register("acme/new", packed(with_code)).text and not (tmp_path / "ran").exists()

    version = register("acme/new").headers[VERSION]
    assert call(served, "POST /generate", "acme", BODY | {"adapters": "acme/new"}).headers[VERSION] == version
    listed = call(served, "GET /adapters", "acme").json()["adapters"]
    assert {one["name"]: one["src"] for one in listed} == {"acme": "", "acme/new": "upload"}
    assert call(served, "GET /adapters", "initech").json() == {"adapters": []}
    assert call(served, "GET /adapters", "acme", params={"store": "true"}).json() == {"adapters": []}
    assert str(tenants.root) not in call(served, "GET /adapters/acme/versions", "acme").text
    assert {
        key: [card["id"] for card in call(served, "GET /v1/models", key).json()["data"]]
        for key in ("acme", "globex", API, ADMIN)
    } == {
        "acme": ["lmi", "acme", "acme/new"],
        "globex": ["globex"],
        API: ["lmi"],
        ADMIN: ["lmi", "acme", "acme/new", "globex"],
    }
    assert call(served, "POST /adapters/acme/new/update", "acme", data=packed(tenants["a"])).ok
    assert call(served, "POST /adapters/acme/new/rollback", "acme").headers[VERSION] == version
    assert call(served, "DELETE /adapters/acme/new", "acme").ok


def test_tenants_share_no_prefix_cache_on_the_base(served):
    def cached(key, **more):
        body = {"prompt": list(range(1, 290)), "max_tokens": 1} | more
        usage = call(served, "POST /v1/completions", key, body).json()["usage"]
        return (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0) > 0

    assert [cached(key) for key in ("acme", "acme", "initech", API, "initech")] == [0, 1, 0, 0, 1]
    assert [cached(key, cache_salt="shared") for key in ("acme", "initech", "acme")] == [0, 0, 1]


def test_a_light_tenant_passes_a_flood_of_choices_whatever_their_priority(served):
    flood = {"model": "acme", "prompt": ["x"] * 4, "n": 32, "max_tokens": 100, "ignore_eos": True}
    before = served.metric("vllm:generation_tokens_total")
    with call(served, "POST /v1/completions", "acme", flood | {"priority": -9, "stream": True}, stream=True):
        until(lambda: served.metric("vllm:num_requests_waiting") > 100)
        assert call(served, "POST /v1/completions", "globex", OPENAI | {"model": "globex"}).ok
        assert served.metric("vllm:generation_tokens_total") - before < 128 * 100 / 2
    until(lambda: not served.metric("lorahost_in_flight") and not served.metric("vllm:num_requests_waiting"))


def test_past_its_quota_a_tenant_is_told_when_to_come_back(served):
    assert call(served, "POST /v1/completions", "metered", OPENAI | {"prompt": [1] * 29}).ok
    for route, code in (("POST /v1/completions", 429), ("POST /generate", 429), ("POST /invocations", 503)):
        reply = call(served, route, "metered", INFERENCE[route])
        assert reply.status_code == code and 60 < int(reply.headers["Retry-After"]) <= 126
        assert "tokens_per_minute" in reply.text


def test_an_edit_takes_effect_and_a_bad_one_keeps_the_last_good_file(served):
    path = served.root / "model/tenants.yaml"
    write_tenants(path, TENANTS | {"newcomer": {}})
    until(lambda: call(served, "GET /info", "newcomer").ok)
    path.write_text("acme: [")
    until(lambda: served.metric("lorahost_tenants_file_failing") and "last good version" in served.output)
    assert call(served, "GET /info", "newcomer").ok
    write_tenants(path, TENANTS)
    until(lambda: call(served, "GET /info", "newcomer").status_code == 401)


def test_each_request_leaves_a_line_with_what_its_caller_was_told(served):
    secret = "a private prompt " * 20
    body = {"model": "acme", "prompt": [secret, "x"], "n": 3, "max_tokens": 5, "ignore_eos": True}
    whole = call(served, "POST /v1/completions", "acme", body)
    again = call(served, "POST /v1/completions", "acme", body | {"prompt": secret, "n": 1})
    parameters = {"max_new_tokens": 500, "details": True, "stop": ["b"], "allowed_token_ids": [65]}
    listing = {"inputs": ["x", "yy"], "adapters": ["acme", None], "parameters": parameters}
    stopped = call(served, "POST /invocations", "acme", listing)
    refused = call(served, "POST /v1/completions", "globex", OPENAI | {"model": "acme"})
    endless = body | {"prompt": "x", "n": 1, "max_tokens": 4000, "stream": True}
    with call(served, "POST /v1/completions", "acme", endless, stream=True) as left:
        read = sum(1 for _ in zip(range(5), filter(None, left.iter_lines()), strict=False))
    keyless = call(served, "POST /invocations", "", BODY)

    lines = usage_lines(served, whole, again, stopped, refused, left)
    version, counts = whole.headers[VERSION], ("prompt_tokens", "cached_tokens", "generated_tokens")
    assert {tuple(line) for line in lines} == {
        ("time", "request_id", "tenant", "adapter", "version", *counts, "status")
    }
    assert [(line["tenant"], line["adapter"], line["version"], line["status"]) for line in lines] == [
        *[("acme", "acme", version, 200)] * 3,
        ("acme", None, None, 200),
        ("globex", "acme", None, 404),
        ("acme", "acme", version, 499),
    ]
    first, second, *listed, nothing, partial = ([line[name] for name in counts] for line in lines)
    assert first == [whole.json()["usage"]["prompt_tokens"], 0, 30]
    usage = again.json()["usage"]
    assert (
        second == [usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"], 5] and second[1]
    )
    details = [one["details"] for one in stopped.json()]
    assert listed == [[one["prompt_tokens"], 0, one["generated_tokens"]] for one in details]
    assert {one["finish_reason"] for one in details} == {"stop_sequence"}
    assert nothing == [0, 0, 0] and read <= partial[2] < 4000

    stored = "".join(file.read_text() for file in (served.root / "usage").rglob("*.jsonl"))
    assert "private" not in stored + served.output and keyless.headers["X-Request-Id"] not in stored
    events = (json.loads(line) for line in served.output.splitlines())
    logged = next(event for event in events if event.get("request_id") == lines[0]["request_id"])
    assert all(logged[name] == value for name, value in lines[0].items() if name != "time")


def test_best_of_bills_its_prompt_once_and_a_long_name_is_cut(served):
    parameters = {"best_of": 2, "do_sample": True, "max_new_tokens": 3, "ignore_eos": True, "details": True}
    best = call(served, "POST /invocations", "acme", {"inputs": "a prompt", "parameters": parameters})
    refused = call(served, "POST /v1/completions", "acme", OPENAI | {"model": "x" * 9999})
    billed, cut = usage_lines(served, best, refused)
    assert (billed["prompt_tokens"], billed["generated_tokens"]) == (
        best.json()["details"]["prompt_tokens"],
        6,
    )
    assert cut["adapter"] == "x" * 256


def test_a_damaged_registry_names_no_other_tenants_adapter(sharded, tenants, tmp_path):
    write_tenants(tmp_path / "tenants.yaml", TENANTS)
    options = {"tenants": tmp_path / "tenants.yaml", "adapter_registry": tmp_path / "registry"}
    with Server(sharded, admin_key=ADMIN, enable_lora=True, adapter_sources="upload", **options) as server:
        assert call(server, "POST /adapters", "acme", params={"name": "acme"}, data=packed(tenants["a"])).ok
        (tmp_path / "registry/index.json").write_text('{"format": 1, "adapters": {"globex": 7}}')
        by_tenant, by_operator = (call(server, "DELETE /adapters/acme", key) for key in ("acme", ADMIN))
        assert "cannot be read" in by_tenant.text and "globex" not in by_tenant.text
        assert "globex" in by_operator.text
