"""Input past a stated limit, keys, allowed sources, and what replies and logs give away."""

import io
import json
import shutil
import socket
import tarfile

import psutil
import pytest

from tests.server.test_life_cycle import packed
from tests.support.server import Server, until, upload

MEBIBYTE = 2**20
API, ADMIN = "key-for-callers", "key-for-operators"


def archive_of(*members):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


def raw(server, request):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(request)
        return connection.recv(4096)


def as_json(**body):
    return lambda: json.dumps(body).encode()


HUGE = "word " * (8 * MEBIBYTE)
BODIES = {
    "nesting": (lambda: b'{"inputs":' + b"[" * 100 + b"]" * 100 + b"}", 424, "nested"),
    "deep_nesting": (lambda: b"[" * 100_000, 424, "not valid JSON"),
    "brackets": (lambda: b'{"prompt":[' + b"[]," * (4 * MEBIBYTE) + b"[]]}", 413, "brackets"),
    "commas": (lambda: b'{"prompt":[' + b"1," * (16 * MEBIBYTE) + b"1]}", 413, "commas"),
    "nan": (lambda: b'{"inputs":"x","parameters":{"temperature":NaN}}', 424, "not valid JSON"),
    "infinity": (lambda: b'{"prompt":"x","temperature":1e999}', 424, "64 bits"),
    "long_number": (as_json(prompt="x", top_k=10**30), 424, "64 bits"),
    "surrogate": (as_json(inputs="\ud800"), 424, "not valid JSON"),
    "inputs": (as_json(inputs=HUGE), 424, "characters"),
    "prompt": (as_json(prompt=HUGE), 424, "characters"),
    "chat": (as_json(messages=[{"role": "user", "content": HUGE}]), 424, "characters"),
    "messages": (as_json(messages=[{"role": "user", "content": ""}] * 10_001), 424, "10,000"),
    "choices": (as_json(prompt=["x"] * 65, n=2), 424, "option.max_choices"),
    "list": (as_json(inputs=["x"] * 129), 424, "option.max_choices"),
    "stops": (as_json(prompt="x", stop=["a"] * 33), 424, "32"),
    "long_stop": (as_json(inputs="x", parameters={"stop": "a" * 1025}), 424, "1024"),
    "own_template": (
        as_json(messages=[{"role": "user", "content": "x"}], chat_template="{{ 1 }}"),
        424,
        "template",
    ),
}


@pytest.mark.parametrize("name", BODIES)
def test_bodies_past_a_limit_are_refused_within_a_cap_on_memory(name, server):
    make, status, reason = BODIES[name]
    process = psutil.Process(server.pid)
    process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + 512 * MEBIBYTE, psutil.RLIM_INFINITY))
    try:
        reply = server.post("/invocations", data=make())
    finally:
        process.rlimit(psutil.RLIMIT_DATA, (psutil.RLIM_INFINITY, psutil.RLIM_INFINITY))
    assert reply.status_code == status and reason in reply.text and len(reply.text) < 3000


def test_extreme_values_within_the_limits_leave_the_engine_running(server, tenants):
    for extreme in (
        {"top_k": 2**63 - 1},
        {"seed": 2**63 - 1},
        {"seed": -(2**63)},
        {"temperature": 1e-300},
        {"repetition_penalty": 1e-300},
        {"repetition_penalty": 1e300},
        {"top_p": 1e-300},
        {"priority": 2**63},
        {"stream_interval": 2**63},
        {"allowed_token_ids": [256], "min_tokens": 3},
        {"allowed_token_ids": [1] * 100_000},
        {"bad_words": ["a"], "allowed_token_ids": [64]},
        {"prompt": HUGE, "truncate_prompt_tokens": 4},
        {"structured_outputs": {"json": {"$ref": "#"}}},
        {"use_beam_search": True, "n": 2},
        {"cache_salt": "x", "vllm_xargs": {"a": 1}, "kv_transfer_params": {"do_remote_prefill": True}},
    ):
        reply = server.post("/v1/completions", {"model": "a", "prompt": "x", "max_tokens": 4} | extreme)
        assert reply.status_code < 500, (extreme.keys(), reply.text)
    tenants.assert_served(server, "a", "a")


def test_the_size_of_bodies_and_headers(server):
    assert b" 413 " in raw(
        server, b"POST /invocations HTTP/1.1\r\nHost: x\r\nContent-Length: 67108865\r\n\r\n"
    )
    assert server.post("/invocations", data=(b" " * MEBIBYTE for _ in range(65))).status_code == 413
    assert b" 400 " in raw(server, b"GET /ping HTTP/1.1\r\nHost: x\r\nX: " + b"a" * 70_000)
    assert server.post("/adapters", data=b" " * 70_000).status_code == 413


def test_archives_stay_inside_their_folder_and_their_limits(sharded, tenants, tmp_path):
    config, weights = "adapter_config.json", "adapter_model.safetensors"
    with Server(sharded, enable_lora=True, max_adapter_size="1MiB") as server:
        for data, status, reason in (
            (archive_of((f"../../../{config}", b"{}")), 424, "outside its folder"),
            (archive_of((f"/tmp/{config}", b"{}")), 424, "outside its folder"),
            (archive_of((config, b"{}"), (weights, str(tenants["a"] / weights))), 424, "link"),
            (archive_of(("up", str(tmp_path)), (f"up/{config}", b"{}")), 424, "Copy both files"),
            (archive_of((weights, bytes(64 * MEBIBYTE))), 424, "option.max_adapter_size"),
            (archive_of(*((str(number), b"") for number in range(10_001))), 424, "10,000 entries"),
            (packed(tenants["a"], "w") + bytes(MEBIBYTE), 413, "option.max_adapter_size"),
            (packed(tenants["a"])[:5000], 424, "cut off"),
        ):
            reply = server.admin("POST", "/adapters", name="t", data=data, status=status)
            assert reason in reply.text and str(server.cache) not in reply.text
        assert not list(server.cache.rglob(config)) and not list(tmp_path.iterdir())


def test_keys_guard_inference_and_adapters_apart(folder, tenants):
    with Server(tenants.beside(folder, "a"), api_key=API, admin_key=ADMIN, log_format="json") as server:
        body = {"inputs": "a private prompt", "prompt": "a private prompt", "adapters": "a"}
        body["parameters"] = {"max_new_tokens": 1}

        def status(method, path, key):
            return server.call(
                method, path, body, headers={"Authorization": f"bearer {key}".encode()}
            ).status_code

        for method, path, right, wrong in (
            *(
                ("POST", path, API, ADMIN)
                for path in ("/invocations", "/generate", "/v1/completions", "/endpoints/e/invocations")
            ),
            *(("GET", path, API, "another") for path in ("/info", "/v1/models")),
            *(
                ("GET", path, ADMIN, API)
                for path in ("/adapters", "/adapters/a", "/models/lmi/adapters", "/metrics")
            ),
        ):
            refused = {status(method, path, key) for key in (wrong, "", right[:-1], "\u00e9")}
            assert refused == {424 if "endpoints" in path else 401} and status(method, path, right) in (
                200,
                422,
                424,
            )
        assert status("DELETE", "/adapters/a", API) == status("POST", "/adapters", API) == 401
        assert server.call("GET", "/ping").ok and server.call("GET", "/health").ok
        assert len(server.call("GET", "/v1/models", headers={"X-Api-Key": API}).json()["data"]) == 1
        for attributes in (f"x-api-key={API}", f"Authorization=Bearer {API}"):
            assert server.runtime().invoke_endpoint(
                EndpointName="e", Body='{"inputs":"x"}', CustomAttributes=attributes
            )

        forged = server.post("/invocations", {"inputs": "x", "adapters": "x\n{}"}, headers={"X-Api-Key": API})
        until(lambda: forged.headers["X-Request-Id"] in server.output)
    events = [json.loads(line) for line in server.output.splitlines()]
    assert {"adapter": "a", "status": 200, "message": "POST /invocations"}.items() <= next(
        event for event in events if event.get("status") == 200 and "request_id" in event
    ).items()
    assert not any(secret in server.output for secret in (API, ADMIN, "private prompt"))


def test_no_spelling_gets_around_the_allowed_sources(sharded, tenants, tmp_path, prefix):
    for path in ("ok/a", "ok-not/a", "secret"):
        shutil.copytree(tenants["a"], tmp_path / path)
    upload(tmp_path, prefix)
    (tmp_path / "ok/link").symlink_to(tmp_path / "secret")
    with Server(sharded, adapter_sources=f"{tmp_path}/ok,{prefix}/ok/") as server:
        server.register("local", tmp_path / "ok/a")
        server.register("remote", f"{prefix}/ok/a")
        for src in (
            *(
                f"{root}/{path}"
                for root in (tmp_path, prefix, f"file://{tmp_path}")
                for path in ("secret", "ok-not/a", "ok/../secret", "ok//../secret")
            ),
            *(
                f"{tmp_path}/ok/link",
                f"file://{tmp_path}/ok/%2e%2e/secret",
                f" {tmp_path}/secret",
                "org/name",
            ),
            *(f"{prefix.upper()}/ok/a", "~", "."),
        ):
            server.register("t", src, status=403)
            server.admin("POST", "/adapters/local/update", src=src, status=403)
            named = {"adapter_id": src, "adapter_source": "s3" if "s3" in src else "local"}
            assert server.post("/generate", {"inputs": "x", "parameters": named}).status_code in (403, 422)
        server.admin("POST", "/adapters", name="t", data=packed(tenants["a"]), status=403)
