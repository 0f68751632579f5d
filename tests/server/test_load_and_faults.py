"""A full queue, callers who leave, signals, a dying engine, failing storage and overflowing adapters."""

import json
import os
import resource
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import requests

from tests.server.conftest import assert_close
from tests.server.test_life_cycle import cached, packed
from tests.server.test_store_and_registry import put
from tests.support.models import load_model, token_logprobs
from tests.support.server import PROMPT, Server, together, until, upload
from tests.support.zoo import make_lora
from tests.support.zoo_peft import WEIGHTS, edit_tensors

ENDLESS = 20_000


def is_idle(server):
    return not server.metric("lorahost_in_flight") and not server.metric("vllm:num_requests_running")


def have_ended(processes):
    def ended(process):
        try:
            return process.status() == "zombie"
        except psutil.NoSuchProcess:
            return True

    return all(map(ended, processes))


def send_and_keep_quiet(server, path, body):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(("127.0.0.1", server.port))
    data = json.dumps(body).encode()
    connection.sendall(
        b"POST %s HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (path.encode(), len(data), data)
    )
    return connection


def with_template(adapter, folder, template):
    (shutil.copytree(adapter, folder) / "chat_template.jinja").write_text(template)
    return folder


def chat(server, model, text):
    body = {"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": 1}
    return server.post("/v1/chat/completions", body)


def test_past_the_queues_bound_each_protocol_gets_its_overload_answer(folder, tenants):
    with Server(tenants.beside(folder, "a", "b"), job_queue_size=3, max_requests_per_adapter=2) as server:
        streams = [server.stream("a", ENDLESS)[0] for _ in range(2)]
        assert "option.max_requests_per_adapter" in server.score("a").text
        tenants.assert_served(server, "b", "b")
        streams.append(server.stream(None, ENDLESS)[0])
        for path, status in (("/invocations", 503), ("/generate", 429), ("/v1/completions", 429)):
            reply = server.post(path, {"inputs": "x", "prompt": "x"})
            assert (reply.status_code, reply.headers["Retry-After"]) == (status, "1")
        assert server.call("GET", "/ping").ok
        for stream in streams:
            stream.close()
        until(lambda: is_idle(server))
        tenants.assert_served(server, "a", "a")


def test_a_caller_who_leaves_frees_its_work_and_its_slot(folder, tenants):
    lmi = {"inputs": "x", "adapters": "a", "parameters": {"max_new_tokens": ENDLESS, "ignore_eos": True}}
    openai = {"prompt": "x", "model": "a", "max_tokens": ENDLESS, "ignore_eos": True, "n": 2}
    with Server(tenants.beside(folder, "a", "b"), max_loras=1) as server:
        for body in (lmi, openai, lmi | {"stream": True}, openai | {"stream": True}):
            with send_and_keep_quiet(server, "/invocations", body):
                until(lambda: server.metric("vllm:num_requests_running"))
                # This one leaves while it waits for the slot.
                with send_and_keep_quiet(server, "/invocations", body | {"adapters": "b"}):
                    until(lambda: server.metric("lorahost_in_flight") == 2)
            tenants.assert_served(server, "b", "b")
            until(lambda: is_idle(server))
        assert server.metric("lorahost_replies_total", status="499") == 8
        assert server.metric("vllm:generation_tokens_total") < ENDLESS


def test_a_caller_who_times_out_or_stops_reading(folder, tenants):
    with Server(tenants.beside(folder, "a", "b"), max_loras=1, predict_timeout=2) as server:
        body = {"prompt": "x", "model": "a", "max_tokens": ENDLESS, "ignore_eos": True, "n": 16}
        late = server.post("/v1/completions", body)
        assert late.status_code == 504 and "option.predict_timeout=2" in late.text
        until(lambda: is_idle(server))
        with send_and_keep_quiet(server, "/v1/completions", body | {"stream": True, "logprobs": 20}):
            until(lambda: server.metric("lorahost_errors_total", adapter="a") == 2)
            until(lambda: is_idle(server))
            tenants.assert_served(server, "b", "b")


def test_sigterm_fails_ping_finishes_requests_and_exits_cleanly(folder, tenants):
    # On a busy machine, threads that spin would not finish the short stream before the server stops.
    with Server(tenants.beside(folder, "a"), cold=True, variables={"OMP_WAIT_POLICY": "passive"}) as server:
        children = server.children()
        (_, short), (_, endless) = server.stream("a", 600), server.stream("a", ENDLESS)
        os.kill(server.pid, signal.SIGTERM)
        until(lambda: server.call("GET", "/ping").status_code == 503)
        assert server.score().status_code == 503
        assert list(short)[-1]["details"]["finish_reason"] == "length"
        assert "shutting down" in list(endless)[-1]["error"]
        assert server.wait() == 0 and have_ended(children) and not list(server.cache.glob("run-0/*"))


def test_when_the_engine_dies_streams_end_with_an_error(folder, tenants):
    with Server(tenants.beside(folder, "a")) as server:
        children, (_, lines) = server.children(), server.stream("a", ENDLESS)
        body = {"prompt": "x", "max_tokens": ENDLESS, "ignore_eos": True, "stream": True}
        events = server.post("/v1/completions", body, stream=True)
        server.engine_core().kill()
        assert list(lines)[-1]["details"]["finish_reason"] == "error"
        assert "engine has stopped" in events.text.strip().splitlines()[-1]
        assert server.wait() == 1 and "The engine stopped" in server.last_line and have_ended(children)


def test_no_child_outlives_kill_9(tenants, prefix, s3, tmp_path):
    s3.fault = lambda _, path: "stall" if path.endswith(WEIGHTS) else None
    options = {"enable_lora": True, "tensor_parallel_degree": 2, "variables": s3.variables}
    with Server(tenants.base, **options) as server, ThreadPoolExecutor() as pool:
        server.register("talker", with_template(tenants["b"], tmp_path / "talker", "Hi"))
        registering = pool.submit(server.register, "a", upload(tenants["a"], prefix))
        until(lambda: any(path.endswith(WEIGHTS) for _, path in s3.seen))
        children = server.children()
        assert len(children) >= 7
        server.kill()
        until(lambda: have_ended(children))
        assert isinstance(registering.exception(), requests.ConnectionError)


def test_failing_storage_fails_one_call_and_leaves_nothing_behind(sharded, tenants, prefix, s3):
    src = upload(tenants["b"], prefix)

    def change_midway(method, path):
        if method == "GET" and path.endswith(WEIGHTS):
            put(f"{src}/{WEIGHTS}", (tenants["c"] / WEIGHTS).read_bytes())

    def weights_get(fault):
        return lambda _, path: fault if path.endswith(WEIGHTS) else None

    with Server(sharded, enable_lora=True, variables=s3.variables) as server:
        server.register("a", tenants["a"])
        for fault, status, reason in (
            (weights_get("reset"), 503, "Try again later"),
            (weights_get((400, "ExpiredToken")), 503, "have expired"),
            (weights_get((403, "AccessDenied")), 424, "s3:GetObject"),
            (change_midway, 424, "changed while it was read"),
        ):
            s3.fault = fault
            assert reason in server.register("b", src, status=status).text
        s3.once_each("stall", WEIGHTS)
        server.register("stalled-once", src)
        server.unregister("stalled-once")

        # To a writer, a limit on the size of files is a disk that fills up.
        limit = resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY)
        psutil.Process(server.pid).rlimit(*limit)
        server.on_each_child(lambda child: child.rlimit(*limit))
        assert "File too large" in server.register("b", src, status=503).text
        assert (
            "File too large"
            in server.admin("POST", "/adapters", name="b", data=packed(tenants["b"]), status=503).text
        )
        assert list(server.listed()) == ["a"] and until(lambda: len(cached(server)) == 1)
        assert not list(server.cache.glob("run-0/scratch*"))
        tenants.assert_served(server, "a", "a")


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
def test_an_adapter_that_overflows_fails_alone(family, tiny, tmp_path):
    folder = shutil.copytree(tiny(family), tmp_path / "model")
    for name, targets in (("layers", "all-linear"), ("head", ["lm_head"])):
        huge = make_lora(folder, folder / "adapters" / name, target_modules=targets)
        edit_tensors(huge, lambda own: {key: value * 1e25 for key, value in own.items() if "lora_" in key})
    # So few blocks that every one is used again.
    with Server(folder, dtype="float32", max_model_len=512, num_gpu_blocks_override=16) as server:
        reference = load_model(folder)

        def call(job):
            name, length = job
            ids = (PROMPT * 40)[length % 7 :][:length]
            if name is None:
                tokens, scores = server.continuation(None, ids)
                return assert_close(scores, token_logprobs(reference, ids + tokens)[-8:])
            for extra in ({}, {"n": 2, "top_k": 5, "top_p": 0.9}, {"stream": True}):
                reply = server.post("/v1/completions", {"model": name, "prompt": ids} | extra)
                assert reply.status_code == 424 and "overflowed" in reply.text
            return None

        for _ in range(3):
            together(
                call, [(name, length) for length in (5, 130, 250, 383) for name in ("layers", None, "head")]
            )


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{% for a in range(n) %}{% for b in range(n) %}{% endfor %}{% endfor %}", "ran for over 2 s"),
        ("{% set power = n ** (n * 1000) %}", "ran for over 2 s"),
        ("{% set text = 'a' * n * n %}", "needs over 256 MiB"),
        ("{{ 'a' * (n - 3) * 400 }}", "wrote over 32,000,000 characters"),
        ("{% if n > 3 %}{{ raise_exception('Say less.') }}{% endif %}", "Say less."),
    ],
)
def test_a_chat_template_that_runs_away_fails_alone(template, reason, server, tenants, tmp_path):
    template = f"{{% set n = messages[0].content | int %}}{template}done"
    server.register("greedy", with_template(tenants["a"], tmp_path / "greedy", template))
    server.register("modest", with_template(tenants["a"], tmp_path / "modest", "{{ messages[0].content }}"))
    failed, *others = together(lambda model: chat(server, model, "100000"), ["greedy", "modest", "a"])
    assert failed.status_code == 400 and reason in failed.text
    assert all(other.ok for other in others)
    assert chat(server, "greedy", "3").json()["usage"]["prompt_tokens"] == len("done")
    for name in ("greedy", "modest"):
        server.unregister(name)


@pytest.mark.parametrize("template", ["{{ 9 ** (9 ** 9) }}", "{{ messages | no_such_filter }}"])
def test_a_chat_template_that_cannot_compile_is_refused(template, server, tenants, tmp_path):
    before, src = server.listed(), with_template(tenants["a"], tmp_path / "a", template)
    assert "does not compile" in server.register("new", src, status=424).text
    assert server.listed() == before
