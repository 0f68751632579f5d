"""One model on two machines that share nothing but a cable and S3."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from tests.server.conftest import TOLERANCE, assert_close
from tests.support.machines import ServerOn, is_running, machines
from tests.support.models import largest_difference, token_logprobs
from tests.support.server import PROMPT, together, until
from tests.support.zoo import load_peft, make_lora

ENDLESS = 20_000
# So that a tiny adapter takes many.
SMALL_PIECES = "from lorahost.engine.frontend import workers\nworkers.PIECE_BYTES = 50_000\n"


@contextmanager
def started(model, *, second=(), before=SMALL_PIECES, prepare=None, **options):
    """Two nodes with one command. `second` has the options that differ on node 1."""
    with machines(2) as both:
        if prepare:
            prepare(*both)
        options = dict(model_id=model, nnodes=2, master_addr=both[0].address, master_port=29600, **options)
        nodes = [
            ServerOn(both[0], before=before, node_rank=0, **options),
            ServerOn(both[1], before=before, node_rank=1, **options | dict(second)),
        ]
        try:
            yield nodes
        finally:
            for number, node in enumerate(nodes):
                node.kill()
                print(f"Node {number}:\n{node.output[-6000:]}")


@contextmanager
def serving(model, **options):
    with started(model, **options) as (first, second):
        assert first.starts()
        until(lambda: "Node 1 started" in second.output)
        yield first, second


@pytest.fixture(scope="class", params=[(2, 1), (1, 2), (2, 2)], ids=["tensor", "pipeline", "both"])
def degrees(request):
    return request.param


@pytest.fixture(scope="class")
def dora(tenants, tmp_path_factory):
    # Its rank and its feature size the slots, and node 1 never looks at start-up adapters.
    return make_lora(tenants.base, tmp_path_factory.mktemp("dora") / "a", use_dora=True, r=128)


@pytest.fixture(scope="class")
def nodes(degrees, chunks, in_s3, dora):
    options = {"max_loras": 2, "max_cpu_loras": 2, "lora_adapters": f"dora={in_s3(dora)}"}
    with serving(chunks(*degrees), second={"headless": True}, **options) as running:
        yield running


class TestServing:
    def test_each_node_has_read_its_own_chunks_alone(self, nodes, degrees):
        ranks = [f"pp{pp}-tp{tp}/0" for pp in range(degrees[1]) for tp in range(degrees[0])]
        half = len(ranks) // 2
        assert [sorted(set(node.machine.chunks_read())) for node in nodes] == [ranks[:half], ranks[half:]]

    def test_the_base_and_a_start_up_adapter(self, nodes, dora, tenants):
        tenants.assert_served(nodes[0], None, None)
        assert_close(nodes[0].logprobs("dora"), token_logprobs(load_peft(tenants.base, dora), PROMPT))

    def test_an_adapter_registered_while_serving(self, nodes, tenants, in_s3):
        first, second = nodes
        assert largest_difference(tenants.expected("a"), tenants.expected(None)) > 100 * TOLERANCE
        reply, lines = first.stream(count=ENDLESS)
        with reply:
            next(lines)
            asked = len(second.machine.s3.seen)
            first.register("a", in_s3(tenants["a"]))
            tenants.assert_served(first, "a", "a")
            tokens, scores = first.continuation("a")
            assert_close(scores, tenants.expected("a", PROMPT + tokens)[-8:])
            print("Largest difference:", largest_difference(first.logprobs("a"), tenants.expected("a")))
            assert first.metric("lorahost_in_flight") == 1 and "token" in next(lines)
        assert len(second.machine.s3.seen) == asked
        on_disk = [list(node.machine_path(node.cache).rglob("*.safetensors")) for node in nodes]
        assert on_disk[0] and not on_disk[1]

    def test_evicted_adapters_are_sent_again(self, nodes, tenants, in_s3):
        for name in "bcd":
            nodes[0].register(name, in_s3(tenants[name]))
        expected = {name: tenants.expected(name) for name in [*"bcd", None]}
        together(lambda name: assert_close(nodes[0].logprobs(name), expected[name]), [*expected] * 3)

    def test_a_grammar_reaches_the_rank_that_samples(self, nodes):
        body = {"model": "dora", "prompt": PROMPT, "structured_outputs": {"choice": ["north", "south"]}}
        assert nodes[0].post("/v1/completions", body).json()["choices"][0]["text"] in ("north", "south")

    def test_the_second_node_serves_no_api(self, nodes):
        listening = psutil.Process(nodes[1].pid).net_connections()
        assert psutil.CONN_LISTEN not in {connection.status for connection in listening}


def kill_first(first, _):
    os.kill(first.pid, signal.SIGKILL)
    return None, "Node 0 was lost: its process ended"


def kill_second(_, second):
    os.kill(second.pid, signal.SIGKILL)
    return "Node 1 was lost: its process ended", None


def kill_a_worker_of_the_second(_, second):
    second.named("VllmWorker")[0].kill()
    return "Node 1 failed: The process of a worker ended", "The process of a worker ended"


def kill_the_engine_core(first, _):
    first.named("EngineCore")[0].kill()
    return "its process ended", "Node 0 failed: The engine stopped"


def cut_the_cable(first, _):
    # Down, as a port that has merely left the bridge still lets packets in.
    first.machine.ip("link", "set", "port0", "down")
    return "Node 1 was lost: it has not answered", "Node 0 was lost: it has not answered"


@pytest.mark.parametrize(
    "fault", [kill_first, kill_second, kill_a_worker_of_the_second, kill_the_engine_core, cut_the_cable]
)
def test_a_loss_ends_both_nodes_and_every_request(fault, chunks):
    with ThreadPoolExecutor() as pool, serving(chunks(2, 1)) as nodes:
        first, children = nodes[0], [child for node in nodes for child in node.children()]
        body = {"prompt": PROMPT, "max_tokens": ENDLESS, "ignore_eos": True}
        call = pool.submit(first.post, "/v1/completions", body)
        until(lambda: first.metric("vllm:num_requests_running"))
        for node, reason in zip(nodes, fault(*nodes), strict=True):
            if reason:
                assert node.wait(60) == 1 and reason in node.last_line
        if fault is not kill_first:
            assert call.result().status_code >= 500 and "Send the request again" in call.result().text
        until(lambda: not any(map(is_running, children)))


@pytest.mark.parametrize("stopped", [0, 1])
def test_stopping_either_node_drains_the_replica(stopped, chunks):
    with serving(chunks(1, 2)) as nodes:
        _, lines = nodes[0].stream(count=200)
        next(lines)
        os.kill(nodes[stopped].pid, signal.SIGTERM)
        assert len([line for line in lines if "token" in line]) == 199
        assert [node.wait(60) for node in nodes] == [0, 0]
        assert not any(" ERROR " in node.output for node in nodes)


def test_nodes_that_differ_are_refused(chunks):
    with started(chunks(2, 1), max_loras=2, second={"max_loras": 3}) as nodes:
        for node in nodes:
            assert "option.max_loras is '2' on node 0 and '3' on node 1" in node.refusal()


def test_a_node_that_cannot_load_ends_the_other(chunks):
    def deny_chunks(_, second):
        second.s3.fault = lambda _, path: (403, "AccessDenied") if ".chunk" in path else None

    with started(chunks(2, 1), prepare=deny_chunks) as nodes:
        for node in nodes:
            assert node.wait(120) == 1 and "pp0-tp1/0.chunk" in node.last_line


def test_an_adapter_damaged_on_the_way_is_never_served(tenants, in_s3):
    damage = (
        "from lorahost.engine.frontend import workers\n"
        "read = workers._read_piece\n"
        "workers._read_piece = lambda *given: read(*given)[:-1] + b'?'\n"
    )
    # Node 0's own rank reads the sound file. The model is not sharded, which works across nodes too.
    with serving(in_s3(tenants.base), before=damage, enable_lora=True, dtype="float32") as (first, _):
        assert "damag" in first.register("a", in_s3(tenants["a"]), status=503).text
        assert not first.listed()
        tenants.assert_served(first, None, None)
