"""The HAProxy template, run by real HAProxy, and held to lorahost's own choice of adapter."""

import base64
import itertools
import json
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import quote, urlencode

import boto3
import openai
import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st

from lorahost.adapters.records import is_name, split_version
from tests.fleet.stand_in_replicas import StandIn
from tests.support.haproxy import TEMPLATE, Haproxy, backend
from tests.support.server import until

# Shows the back ends what HAProxy hashed.
SHOW_KEY = "http-request set-header X-Key %[var(txn.adapter),base64]"
IDENTIFIER, COMPONENT = "X-Amzn-SageMaker-Adapter-Identifier", "X-Amzn-SageMaker-Inference-Component"
ATTRIBUTES = "X-Amzn-SageMaker-Custom-Attributes"
NAMES = [f"customer-{number}" for number in range(60)]
BASE = "org/base"


class Fleet:
    def __init__(self, folder, closing):
        self.replicas = [StandIn(number, folder).start() for number in range(3)]
        closing.callback(self._stop)
        self.backend = backend([replica.port for replica in self.replicas], SHOW_KEY)
        self.proxy = closing.enter_context(Haproxy(self.backend, PROXY_BASE_MODEL=BASE))
        self.proxy.wait_until_all_are_up()

    def _stop(self):
        for replica in self.replicas:
            replica.go.set()
            replica.terminate(0)
        for replica in self.replicas:
            replica.wait()

    def post(self, path, body=None, **options):
        return requests.post(self.proxy.url + path, json=body, timeout=60, **options)

    def ask(self, path, body=None, **options):
        reply = self.post(path, body, **options)
        assert reply.ok, reply.text
        return reply.json()

    def home(self, name):
        """The replica that an idle fleet sends this name to."""
        self.proxy.wait_until_idle()
        return self.answering(name)

    def answering(self, name):
        return self.replicas[self.ask("/v1/completions", {"model": name})["replica"]]

    def stream(self, name):
        """The replica of a stream whose first line has come, and the lines that wait for its `go`."""
        reply = self.post("/v1/completions", {"model": name, "stream": True, "wait": True}, stream=True)
        lines = filter(None, reply.iter_lines(None))
        return self.replicas[json.loads(next(lines).removeprefix(b"data: "))["replica"]], lines


@pytest.fixture(scope="module")
def idle(tmp_path_factory):
    with ExitStack() as closing:
        yield Fleet(tmp_path_factory.mktemp("fleet"), closing)


@pytest.fixture
def fleet(tmp_path):
    with ExitStack() as closing:
        yield Fleet(tmp_path, closing)


def key_of(answer):
    return base64.b64decode(answer["key"] or "").decode() or None


def expected_key(answer):
    """The first adapter that lorahost found in the request, without a version."""
    name = next(iter(answer["names"]), None)
    if name in (None, "lmi", "tgi", BASE):
        return None
    while versioned := split_version(name):
        name = versioned[0]
    return name


def test_the_files_are_valid_as_they_are_shipped():
    Haproxy((TEMPLATE / "replicas.cfg").read_text()).check()


POOLING_ROUTES = (
    "/v1/embeddings",
    "/embed",
    "/predict",
    "/similarity",
    "/classify",
    "/score",
    "/v1/score",
    "/rerank",
    "/v1/rerank",
    "/v2/rerank",
)


def ways_to_name(name):
    """Each as a path, a body and headers. `other` is an adapter that is named with less precedence."""
    messages = [{"role": "user", "content": 'A "long" prompt\\ with {"model": "other"} in it. ' * 15_000}]
    nested = json.loads('{"model": "other", "x":' * 40 + "[1, 2.5e-3, null]" + "}" * 40)
    in_url, in_header = quote(name, safe=""), name.encode()
    yield from (
        (path, {"model": name}, {})
        for path in ("/v1/completions", "/v1/chat/completions", "/predictions/lmi")
    )
    for path in (
        "/v1/responses",
        "/v1/messages",
        "/v1/messages/count_tokens",
        "/tokenize",
        "/detokenize",
        *POOLING_ROUTES,
    ):
        yield path, {"model": name}, {}
        yield f"/lora/{quote(name)}{path}?adapter=other", {"model": "other"}, {}
    yield "/lora/other/v1/completions", {}, {IDENTIFIER: in_header}
    yield "/v1/chat/completions", {"messages": messages, "model": name}, {}
    yield "/v1/chat/completions", {"model": name, "messages": messages * 3}, {}
    yield "/v1/chat/completions", {"tools": nested, "model": name}, {}
    yield "/v1/completions", {"prompt": list(range(50_000)), "model": f"{name}@0123ABcd"}, {}
    yield "/generate", {"model": "other", "parameters": {"stop": ["}"], "adapter_id": name}}, {}
    yield "/invocations", {"parameters": {"adapter_id": "other"}, "adapters": name}, {}
    yield "/invocations", {"adapters": [name], "model": "other"}, {}
    yield "/invocations", {"adapters": [None, name, "other"]}, {}
    yield "/invocations", {"adapters": [], "stop": ["other"], "model": name}, {}
    yield f"/invocations?x=1&{urlencode({'adapter': name})}", {"adapters": "other"}, {}
    yield "/invocations?adapter=other", {"adapters": "other"}, {IDENTIFIER: in_header}
    yield "/invocations", {"messages": messages * 3}, {IDENTIFIER: in_header}
    yield "/invocations?adapter=other", {}, {ATTRIBUTES: f"a=b; {IDENTIFIER} = {name} ;c".encode()}
    yield "/invocations", {}, {IDENTIFIER: in_header, ATTRIBUTES: f"{IDENTIFIER}=other"}
    yield "/invocations", {"model": name}, {COMPONENT: "other"}
    yield "/endpoints/e/invocations", {"adapters": "other"}, {COMPONENT: in_header, IDENTIFIER: "other"}
    yield "/endpoints/e/invocations", {"adapters": name}, {COMPONENT: "e-base", IDENTIFIER: "e-base"}
    yield "/endpoints/e/openai/v1/chat/completions", {"model": name}, {}
    yield "/endpoints/e/inference-components/e-base/openai/v1/chat/completions", {"model": name}, {}
    if "/" not in name:
        yield f"/endpoints/e/inference-components/{in_url}/openai/v1/chat/completions", {"model": "other"}, {}


@pytest.mark.parametrize("name", ["support", "org/v1/sql", 'a, "b" + c\\d%41', "me@example.org", "é客服🦙"])
def test_every_way_of_naming_an_adapter_reaches_its_replica(idle, name):
    home = idle.home(name).number
    for path, body, headers in ways_to_name(name):
        idle.proxy.wait_until_idle()
        answer = idle.ask(path, body, headers=headers)
        assert (expected_key(answer), key_of(answer), answer["replica"]) == (name, name, home), (
            path,
            headers,
        )
        assert answer["bytes"] == len(json.dumps(body))
    assert key_of(requests.get(f"{idle.proxy.url}/lora/{quote(name)}/tokenizer_info").json()) == name


def test_a_merge_goes_where_its_first_part_does(idle):
    for number, name in enumerate(NAMES[:8]):
        merged = {"weights": [number, 1], "ids": [f"{name}@0123abcd", "other"]}
        home = idle.home(name).number
        for body in (
            {"model": "lmi", "merged_adapters": merged},
            {"parameters": {"adapter_id": None, "merged_adapters": merged}, "merged_adapters": None},
        ):
            idle.proxy.wait_until_idle()
            answer = idle.ask("/invocations", body)
            assert (key_of(answer), answer["replica"]) == (name, home)


names = st.one_of(
    st.sampled_from(["", "a", "b", "e", "e-base", "lmi", BASE, "a@0123abcd", "a@0123abc", "@0123abcd"]),
    st.text(min_size=1, max_size=12).filter(is_name),
)
fields = st.sampled_from(["model", "adapters", "adapter_id", "parameters", "x"])
values = st.recursive(
    st.none() | st.booleans() | st.floats(-1e30, 1e30) | st.text('"\\{}[],: é\n', max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(fields, inner, max_size=3),
    max_leaves=8,
)
bodies = st.fixed_dictionaries(
    {},
    optional={
        "inputs": values,
        "model": st.none() | names,
        "adapters": st.none() | names | st.lists(st.none() | names, max_size=3),
        "parameters": st.none() | st.fixed_dictionaries({}, optional={"x": values, "adapter_id": names}),
        "messages": values,
    },
).flatmap(lambda body: st.permutations(list(body.items())).map(dict))
# Mostly absent, so that the body often decides.
seldom = st.integers(0, 5).flatmap(lambda number: st.none() if number else names)
paths = [
    "/invocations",
    "/lora/tokenize/v1/v1/completions",
    "/endpoints/e/invocations",
    "/endpoints/e/openai/v1/chat/completions",
    "/endpoints/e/inference-components/e-base/openai/v1/chat/completions",
    "/endpoints/e/inference-components/c%20d/openai/v1/chat/completions",
]


@settings(max_examples=1000)
@given(st.sampled_from(paths), bodies, st.tuples(*[seldom] * 4), st.tuples(*[st.booleans()] * 4))
def test_the_key_is_the_adapter_that_lorahost_selects(idle, path, body, outside, style):
    (identifier, component, attribute, argument), (in_ascii, indented, slashes, marked) = outside, style
    headers = {IDENTIFIER: identifier, COMPONENT: component}
    headers[ATTRIBUTES] = attribute and f"{IDENTIFIER.lower()}={attribute}"
    text = json.dumps(body, ensure_ascii=in_ascii, indent=2 if indented else None)
    answer = idle.ask(
        path,
        params={"adapter": argument},
        headers={name: value.encode() for name, value in headers.items() if value is not None},
        data=(text.replace("/", "\\/") if slashes else text).encode("utf-8-sig" if marked else "utf-8"),
    )
    assert key_of(answer) == expected_key(answer)


def test_the_real_clients_reach_the_same_replica(idle):
    runtime = boto3.client("sagemaker-runtime", endpoint_url=idle.proxy.url)
    client = openai.OpenAI(base_url=f"{idle.proxy.url}/v1", api_key="none")
    messages = [{"role": "user", "content": "Hello. " * 20_000}]
    for name in NAMES[:8]:
        idle.proxy.wait_until_idle()
        invoked = runtime.invoke_endpoint(EndpointName="e", InferenceComponentName=name, Body=b"{}")
        idle.proxy.wait_until_idle()
        chat = client.chat.completions.create(model=name, messages=messages)
        assert json.load(invoked["Body"])["replica"] == chat.replica == idle.home(name).number


def test_a_body_in_pieces_and_a_body_of_lines(idle):
    pieces = iter([b'{"inputs": "', *[b"x" * 1000] * 100, b'", "adap', b'ters": "a"}'])
    lines = {
        "data": b'{"adapters": "a"}\n{"adapters": "b"}\n',
        "headers": {"content-type": "application/jsonlines"},
    }
    assert key_of(idle.ask("/invocations", data=pieces)) == key_of(idle.ask("/invocations", **lines)) == "a"


def test_requests_without_a_visible_adapter_go_to_every_replica(idle):
    too_late = {"inputs": "x" * 2**20, "adapters": "a"}
    for body in ({}, {"model": "lmi"}, {"model": BASE}, {"adapters": [None], "model": "a"}, too_late):
        answers = [idle.ask("/invocations", body) for _ in range(30)]
        assert {answer["replica"] for answer in answers} == {0, 1, 2} and not any(map(key_of, answers))
        assert answers[0]["bytes"] == len(json.dumps(body))


def test_a_malformed_body_gets_lorahosts_own_refusal(idle):
    whole = b'{"x": [{"y": "\\\\"}], "adapters": ["\\ud83e"], "parameters": {"adapter_id": "\\u12"}}'
    for data in [*(whole[:end] for end in range(1, len(whole) + 1)), b'{"model": 1}', b"\xff{", b"[" * 10**5]:
        reply = idle.post("/v1/completions", data=data)
        assert reply.status_code == 400 and "x-request-id" in reply.headers, data
    assert "Lua" not in idle.proxy.log()


def test_the_routes_about_one_replica_are_refused(idle):
    before = [replica.calls for replica in idle.replicas]
    for path in ("/v1/load_lora_adapter", "/v1/unload_lora_adapter?x", "/metrics", "/load"):
        reply = idle.post(path, {"lora_name": "a"})
        assert reply.status_code == 400 and "Call each replica" in reply.json()["error"]["message"]
    assert [replica.calls for replica in idle.replicas] == before


def test_two_proxies_agree_and_use_every_replica(idle):
    homes = [idle.home(name).number for name in NAMES]
    head, *servers = idle.backend.removesuffix(f"    {SHOW_KEY}\n").split("    server ")
    with Haproxy("    server ".join([head, *reversed(servers)])) as other:
        for name, home in zip(NAMES, homes, strict=True):
            other.wait_until_idle()
            assert requests.post(f"{other.url}/invocations", json={"model": name}).json()["replica"] == home
    assert min(Counter(homes)[number] for number in range(3)) >= len(NAMES) / 6


def test_a_hot_adapter_spills_over_at_the_bound(fleet):
    home = fleet.home("hot")
    fleet.proxy.wait_until_idle()
    streams = [fleet.stream("hot") for _ in range(30)]
    held = Counter(replica for replica, _ in streams)
    assert held[home] == max(held.values()) == 15


def test_a_line_of_a_stream_comes_before_the_next_is_written(fleet):
    replica, lines = fleet.stream("a")
    until(lambda: replica.waiting)
    replica.go.set()
    assert list(lines) == [b"data: [DONE]"]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_hang_up_reaches_the_replica(fleet, streamed):
    home, data = fleet.home("a"), json.dumps({"model": "a", "wait": True, "stream": streamed}).encode()
    fleet.proxy.wait_until_idle()
    with socket.create_connection(("127.0.0.1", fleet.proxy.port)) as caller:
        caller.sendall(
            b"POST /invocations HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(data) + data
        )
        until(lambda: home.waiting)
    until(lambda: not home.waiting)


def test_only_a_lost_replicas_adapters_move_and_they_come_back(fleet):
    before, lost = list(map(fleet.home, NAMES)), fleet.replicas[0]
    lost.terminate(0)
    lost.wait()
    # Whether or not a check has noticed yet, these are answered.
    assert lost not in map(fleet.home, NAMES)
    until(lambda: fleet.proxy.states()[0] == "DOWN")
    assert [old is not fleet.home(name) for name, old in zip(NAMES, before, strict=True)] == [
        old is lost for old in before
    ]
    lost.start()
    fleet.proxy.wait_until_all_are_up()
    assert list(map(fleet.home, NAMES)) == before


def test_503_is_tried_on_another_replica_unless_it_is_a_change(fleet):
    home = fleet.home("a")
    home.is_unavailable = True
    assert fleet.home("a") is not home
    for replica in fleet.replicas:
        replica.calls, replica.is_unavailable = 0, True
    for path in ("/adapters/a/rollback", "/models/lmi/adapters"):
        assert fleet.post(path).status_code == 503
    assert sum(replica.calls for replica in fleet.replicas) == 2
    assert "does not answer" in fleet.post("/invocations", {"model": "a"}).text


def test_a_stopping_replica_refuses_nothing_and_ends_its_stream(fleet):
    home, lines = fleet.stream("a")
    home.terminate()
    # HAProxy would send none of these again: one fails with 424, one exceeds its buffer, one is a change.
    calls = [("/endpoints/e/invocations", {}), ("/invocations", {"inputs": "x" * 2**21}), ("/adapters", {})]
    for path, body in itertools.cycle(calls):
        # They name no adapter, so each replica gets one.
        for _ in fleet.replicas:
            fleet.ask(path, body)
        if fleet.proxy.states()[home.number] == "DOWN":
            break
    assert fleet.answering("a") is not home
    home.go.set()
    assert list(lines) == [b"data: [DONE]"]


def test_a_reply_that_a_stopping_replica_gives_up_comes_from_another(fleet):
    home = fleet.home("a")
    fleet.proxy.wait_until_idle()
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(fleet.ask, "/invocations", {"model": "a", "wait": True})
        until(lambda: home.waiting)
        for replica in set(fleet.replicas) - {home}:
            replica.go.set()
        home.terminate(0)
        assert asking.result()["replica"] != home.number


def test_draining_through_the_admin_socket(fleet):
    home, lines = fleet.stream("a")
    name = f"replica-{home.number + 1}"
    fleet.proxy.command(f"set server replicas/{name} state drain")
    assert home not in map(fleet.answering, ["a", *NAMES]) and fleet.proxy.servers()[name]["scur"] == "1"
    home.go.set()
    assert list(lines) == [b"data: [DONE]"]
    until(lambda: fleet.proxy.servers()[name]["scur"] == "0")
    fleet.proxy.command(f"set server replicas/{name} state ready")
    assert fleet.home("a") is home
