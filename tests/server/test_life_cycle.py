"""Registering, versions, pins and the three tiers."""

import io
import json
import os
import shutil
import signal
import tarfile
import time

import psutil
import pytest

from lorahost.service.cache.slot_tracker import CHANGED_SECONDS
from tests.server.conftest import assert_close
from tests.support.commands import lorahost
from tests.support.server import PROMPT, VERSION, Server, together, until, upload
from tests.support.zoo_peft import WEIGHTS, make_lora


def packed(folder, mode="w:gz"):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode=mode) as archive:
        archive.add(folder, ".")
    return data.getvalue()


def cached(server):
    return sorted(server.cache.glob("run-0/adapters/*"))


def held(server):
    """By the workers' own count. A scrape asks for it, and they answer the listing's question after that."""
    time.sleep(CHANGED_SECONDS)
    server.scrape(), server.listed()
    scrape = server.scrape()
    return tuple(scrape.value("lorahost_adapters", tier=tier) for tier in ("device", "host", "disk"))


@pytest.fixture(scope="module")
def running(sharded):
    with Server(sharded, enable_lora=True, max_loras=2, max_cpu_loras=2) as server:
        yield server


@pytest.fixture
def server(running):
    yield running
    for name in running.listed():
        running.unregister(name)
    until(lambda: held(running) == (0, 0, 0) and not cached(running))


def test_every_kind_of_source_and_of_argument(server, tenants, prefix, tmp_path):
    archive = tmp_path / "a.tar.gz"
    archive.write_bytes(packed(tenants["a"]))
    sources = [
        tenants["a"],
        f"file://{tenants['a']}",
        archive,
        upload(tenants["a"], prefix),
        upload(archive, f"{prefix}.tar.gz"),
    ]
    for number, src in enumerate(sources):
        assert server.register(f"n{number}", src).json() == {"status": f"Adapter n{number} registered"}
    alias = {"X-Amzn-SageMaker-Adapter-Alias": "Nice"}
    in_json = server.post(
        "/models/lmi/adapters",
        {"name": "j/\u00e9", "src": str(tenants["a"]), "preload": False},
        headers=alias,
    )
    assert in_json.json() == {"status": "Adapter Nice registered"}
    assert server.post("/adapters", data={"name": "form", "src": str(tenants["a"])}).ok
    for mode in ("w", "w:gz"):
        server.admin("POST", "/adapters", name=mode, data=packed(tenants["a"], mode))
    listed = server.listed()
    for name in listed:
        tenants.assert_served(server, name, "a")
    assert len(listed) == 9 and held(server) == (1, 1, 1)
    assert (
        server.admin("GET", "/adapters/j/\u00e9").json().items()
        >= {"src": str(tenants["a"]), "preload": False}.items()
    )


def test_djls_refusals_leave_the_listing_as_it_was(server, tenants):
    server.register("a", tenants["a"], pin=True)
    before = server.listed()
    for status, name, src, more in (
        (400, "", tenants["b"], {}),
        (400, "b", "", {}),
        (400, "b", tenants["b"], {"pin": "maybe"}),
        (400, "line\nbreak", tenants["b"], {}),
        (400, "n" * 257, tenants["b"], {}),
        (409, "a", tenants["b"], {}),
        (409, "lmi", tenants["b"], {}),
        (424, "b", "/no/such/folder", {}),
        (424, "b", "ftp://host/b", {}),
        (424, "b", tenants["b"], {"pin": True, "preload": False}),
        (507, "b", tenants["b"], {"pin": True}),
    ):
        server.register(name, src, status=status, **more)
    for method, path in (("GET", ""), ("DELETE", ""), ("POST", "/update"), ("POST", "/rollback")):
        server.admin(method, f"/adapters/b{path}", status=404)
    server.admin("POST", "/adapters/a/update", preload=False, status=424)
    server.admin("POST", "/adapters/a/rollback", status=409)
    server.admin("GET", "/models/other/adapters", status=404)
    assert server.listed() == before


def test_listing_in_pages(server, tenants):
    for name in "abc":
        server.register(name, tenants["a"])
    first = server.admin("GET", "/adapters", limit=2).json()
    last = server.admin("GET", "/adapters", limit=2, next_page_token=first["nextPageToken"]).json()
    assert [one["name"] for one in first["adapters"] + last["adapters"]] == [
        "a",
        "b",
        "c",
    ] and "nextPageToken" not in last


def test_an_update_is_atomic_and_can_be_rolled_back(server, tenants, tmp_path):
    src = shutil.copytree(tenants["a"], tmp_path / "src")
    old = server.register("t", src).headers[VERSION]
    # Long enough to fill blocks of the prefix cache, which a new version must not read.
    long = PROMPT * 30
    server.continuation("t", long)
    reply, lines = server.stream("t", 1500)
    written = [next(lines)]

    shutil.copy(tenants["b"] / WEIGHTS, src)
    new = server.admin("POST", "/adapters/t/update", src=src).headers[VERSION]
    assert reply.headers[VERSION] == old != new == server.score("t").headers[VERSION]
    tokens, scores = server.continuation("t", long)
    assert_close(scores, tenants.expected("b", long + tokens)[-8:])
    written += lines
    ids = [39, 68, 75, 75, 78, *(line["token"]["id"] for line in written)]
    assert_close([line["token"]["logprob"] for line in written], tenants.expected("a", ids)[4:])

    (src / WEIGHTS).write_bytes(b"")
    server.admin("POST", "/adapters/t/update", src=src, status=424)
    tenants.assert_served(server, "t", "b")
    shutil.rmtree(src)
    assert server.admin("POST", "/adapters/t/rollback").headers[VERSION] == old
    tenants.assert_served(server, "t", "a")


def test_a_stream_outlives_the_removal_of_its_adapter(server, tenants):
    server.register("t", tenants["a"])
    _, lines = server.stream("t", 1500)
    next(lines)
    server.unregister("t")
    assert server.score("t").status_code == 404
    assert list(lines)[-1]["details"]["generated_tokens"] == 1500


def test_equal_adapters_share_no_prefix_cache(server, tenants):
    def hits(name):
        before = server.metric("vllm:prefix_cache_hits_total")
        server.continuation(name, PROMPT * 31)
        return (
            until(lambda: not server.metric("vllm:num_requests_running"))
            and server.metric("vllm:prefix_cache_hits_total") - before
        )

    for name in ("one", "two"):
        server.register(name, tenants["a"])
    assert (hits("one"), hits("two")) == (0, 0) and hits("one") > 0


def test_a_pin_keeps_its_place_until_it_is_undone(server, tenants):
    for name in "abc":
        server.register(name, tenants[name], pin=name == "a")

    def misses_after_others():
        together(server.logprobs, "bcbc")
        for name in "bc":
            server.logprobs(name)
        before = server.metric("lorahost_cache_lookups_total", tier="host", result="miss")
        tenants.assert_served(server, "a", "a")
        return server.metric("lorahost_cache_lookups_total", tier="host", result="miss") - before

    assert misses_after_others() == 0
    server.admin("POST", "/adapters/a/update", pin=False)
    assert misses_after_others() == 1 and held(server) == (2, 2, 3)


def test_a_rare_adapter_is_not_starved_by_popular_ones(server, tenants):
    for name in "abc":
        server.register(name, tenants[name])
    answered = []

    def call(name):
        if name == "c":
            until(lambda: server.metric("lorahost_in_flight") >= 4)
            answered.append(server.score("c", PROMPT).ok)
        while not answered:
            server.continuation(name, count=50)

    together(call, "aaaabbbbc")
    assert answered == [True]


@pytest.mark.parametrize("harm", [lambda path: path.write_bytes(path.read_bytes()[:-1] + b"x"), os.unlink])
def test_a_damaged_cache_entry_is_fetched_again(harm, server, tenants):
    server.register("a", tenants["a"], preload=False)
    harm(*cached(server))
    tenants.assert_served(server, "a", "a")


def test_a_deleted_source_and_an_evicted_adapter_hurt_no_one(server, tenants, tmp_path):
    server.register("a", shutil.copytree(tenants["a"], tmp_path / "a"))
    shutil.rmtree(tmp_path / "a")
    for name in "bc":
        server.register(name, tenants[name])
    tenants.assert_served(server, "a", "a")


def test_the_disk_cache_keeps_to_its_size(sharded, tenants, tmp_path):
    size = int(2.5 * (tenants["a"] / WEIGHTS).stat().st_size)
    with Server(sharded, enable_lora=True, max_loras=2, max_cpu_loras=2, adapter_cache_size=size) as server:
        server.register("a", tenants["a"], pin=True)
        for name in "bcd":
            server.register(name, shutil.copytree(tenants[name], tmp_path / name))
        for name in "dcba":
            tenants.assert_served(server, name, name)
        assert server.metric("lorahost_disk_bytes") <= size and until(lambda: len(cached(server)) == 2)
        shutil.copy(tenants["b"] / WEIGHTS, tmp_path / "d")
        assert "its source has changed" in server.score("d").text
        server.admin("POST", "/adapters", name="only-copy", data=packed(tenants["e"]))
        assert "option.adapter_cache_size" in server.register("f", tenants["f"], status=507).text
        tenants.assert_served(server, "only-copy", "e")


def test_metrics_by_adapter(server, tenants):
    server.register("m", tenants["a"])
    server.continuation("m", count=5)
    server.post("/invocations", {"inputs": "", "adapters": "m"})
    server.score("nobody")
    counts = [
        server.metric(f"lorahost_{name}", adapter="m")
        for name in (
            "requests_total",
            "errors_total",
            "prompt_tokens_total",
            "generated_tokens_total",
            "request_seconds_count",
        )
    ]
    assert counts == [2, 1, len(PROMPT), 5, 2]
    assert all(server.metric("lorahost_load_seconds_count", tier=tier) for tier in ("disk", "host", "device"))
    server.unregister("m")
    text = server.admin("GET", "/metrics").text
    assert "vllm:generation_tokens_total" in text and '"m"' not in text and "nobody" not in text


def test_the_adapters_command(server, tenants, prefix):
    def adapters(*words, status=0):
        return lorahost("adapters", *words, "--url", server.url, status=status).output

    assert adapters("add", "org/t", tenants["a"], "--pin") == "Adapter org/t registered\n"
    assert "has no source to read" in adapters("update", "org/t", status=1)
    adapters("update", "org/t", upload(tenants["b"], prefix), "--unpin")
    upload(tenants["c"], prefix)
    adapters("update", "org/t")
    tenants.assert_served(server, "org/t", "c")
    adapters("rollback", "org/t")
    tenants.assert_served(server, "org/t", "b")
    assert json.loads(adapters("list", "--json")) == server.admin("GET", "/adapters").json()["adapters"]
    assert adapters("list").splitlines()[1].split()[:3:2] == ["org/t", "no"]
    adapters("remove", "org/t")
    assert "No adapter is registered as 'org/t'" in adapters("remove", "org/t", status=1)


def test_registering_goes_on_after_the_helper_was_killed(folder, tenants):
    with Server(folder, enable_lora=True) as server:
        (helper,) = [child for child, nice in server.on_each_child(psutil.Process.nice).items() if nice > 0]
        helper.send_signal(signal.SIGKILL)
        until(lambda: helper.status() == "zombie")
        server.register("a", tenants["a"])
        tenants.assert_served(server, "a", "a")

        def low_priority():
            found = server.on_each_child(lambda child: child.nice() > 0 and child.status() != "zombie")
            return {child for child in found if found[child]}

        # The new helper's child stays for the next adapter, unless it is killed or refuses one.
        (child,) = [one for one in low_priority() if one.ppid() != server.pid]
        server.register("b", tenants["b"])
        assert len(low_priority()) == 2 and child in low_priority()
        child.send_signal(signal.SIGKILL)
        until(lambda: not child.is_running())
        server.register("c", tenants["c"])
        tenants.assert_served(server, "c", "c")
        server.register("d", folder, status=424)
        until(lambda: len(low_priority()) == 1)


def test_a_pinned_adapter_keeps_its_vocabulary_slot(sharded, tenants, tmp_path):
    sources = {
        name: make_lora(
            tenants.base, tmp_path / name, seed=ord(name), target_modules=["lm_head"], use_dora=True
        )
        for name in "abc"
    }
    # Says which adapters the worker puts into slots.
    logged = """
from lorahost.engine.worker.lora.slot_manager import SlotManager
activate = SlotManager._activate
SlotManager._activate = lambda *all, keep: [print("activated", all[1], flush=True), activate(*all, keep)]
"""
    options = {"adapter_features": "vocabulary", "max_vocabulary_adapters": 2, "max_loras": 4}
    with Server(sharded, before=logged, **options) as server:
        for name, src in sources.items():
            assert "warnings" not in server.register(name, src, pin=name == "a").json()
        first = server.logprobs("a")
        pinned = server.output.partition("activated")[2].split()[0]
        together(lambda name: server.continuation(name, count=20), "bcbcbc")
        assert server.logprobs("a") == first and server.output.count(f"activated {pinned}") == 1
        (warning,) = server.admin("POST", "/adapters/b/update", pin=True).json()["warnings"]
        assert "option.max_vocabulary_adapters=3" in warning and server.score("c").ok
