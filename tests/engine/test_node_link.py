"""Nodes that meet and part, over real sockets on loopback, with a sleeping process for an engine."""

import multiprocessing
import os
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from unittest.mock import patch

import pytest

from lorahost.engine.nodes.connection import NodeConnection, Ready, Start
from lorahost.engine.nodes.link import NodeLink
from lorahost.engine.nodes.rendezvous import connect_to_first_node
from lorahost.errors import CheckpointError, EngineError, LorahostError, SettingsError
from lorahost.settings.topology import Topology
from tests.support.server import free_port, until

ALIKE, START = {"version": "1"}, Start(slots=None, derived={"dtype": "float32"})


class Replica:
    def __init__(self, pool, nodes):
        self.pool, self._nodes, self.port = pool, nodes, free_port()
        # By node, the exception that its engine has had.
        self.recorded = {}

    def topology(self, node):
        return Topology(self._nodes, node, "127.0.0.1", self.port)

    def start(self, node, description=ALIKE, seconds=60):
        """A future of the node's link once all have met, and of the stack whose end closes it."""

        def meet():
            with ExitStack() as stack:
                link = stack.enter_context(NodeLink(self.topology(node), lambda: self.recorded.get(node)))
                if node:
                    assert link.join(description, time.monotonic() + seconds) == START
                else:
                    link.gather(description, START, time.monotonic() + seconds)
                link.watch()
                return link, stack.pop_all()

        return self.pool.submit(meet)

    def start_all(self):
        return zip(*[one.result() for one in [self.start(node) for node in range(self._nodes)]], strict=True)

    def bare_connection(self, node):
        return connect_to_first_node(self.topology(node), ALIKE, time.monotonic() + 60)


def error_after(stack, error=None):
    """What a node reports when that error ends it. By default its engine was killed."""
    with pytest.raises(LorahostError) as raised, stack:
        raise error or EngineError("The engine stopped: its process ended")
    return str(raised.value)


@pytest.fixture
def replica():
    with patch.dict(os.environ), ThreadPoolExecutor(4) as pool:
        for name in ("VLLM_HOST_IP", "GLOO_SOCKET_IFNAME"):
            os.environ.pop(name, None)
        yield Replica(pool, 3)


def test_an_orderly_stop_is_no_failure(replica):
    links, stacks = replica.start_all()
    assert (os.environ["VLLM_HOST_IP"], os.environ["GLOO_SOCKET_IFNAME"]) == ("127.0.0.1", "lo")
    # vLLM's store listens there next.
    socket.create_server(("127.0.0.1", replica.port)).close()
    links[0].send(Ready())
    stacks[0].close()
    for link, stack in zip(links[1:], stacks[1:], strict=True):
        with stack:
            assert link.has_ended.wait(60) and link.is_ready.is_set() and link.was_stopped


def test_one_nodes_failure_kills_the_engine_and_reaches_every_node(replica):
    links, stacks = replica.start_all()
    forking = multiprocessing.get_context("fork")
    engine, other = (
        forking.Process(target=time.sleep, args=(60,), name=name, daemon=True) for name in ("EngineCore", "x")
    )
    engine.start(), other.start()
    replica.recorded[0] = "Reset by peer"
    failing = replica.pool.submit(error_after, stacks[2], CheckpointError("A chunk is damaged."))
    until(lambda: engine.exitcode == -9)
    causes = "Node 2 failed: A chunk is damaged. Node 0 failed: Reset by peer."
    assert error_after(stacks[0]) == causes
    assert links[1].has_ended.wait(60) and error_after(stacks[1]) == causes
    assert "A chunk is damaged." in failing.result() and other.is_alive()
    other.kill()


def test_a_node_that_fails_hears_of_the_failure_that_came_first(replica, monkeypatch):
    monkeypatch.setattr("lorahost.engine.nodes.link._LAST_WORD_SECONDS", 60)
    links, stacks = replica.start_all()
    links[1].note_failure("A worker ended.")
    first = replica.pool.submit(error_after, stacks[0], EngineError("Reset by peer."))
    assert links[1].has_ended.wait(60) and "Node 1 failed: A worker ended." in error_after(stacks[1])
    assert first.result() == "Node 0 failed: Reset by peer. Node 1 failed: A worker ended."
    stacks[2].close()


def test_a_node_that_vanishes_is_named(replica):
    meeting, vanishing = [replica.start(0), replica.start(1)], replica.bare_connection(2)
    (first, stack), (_, other) = (one.result() for one in meeting)
    vanishing.close()
    with other:
        assert first.has_ended.wait(60)
        # It closes with `Start` unread, which sends a reset.
        assert error_after(stack) == "Node 2 was lost: its process ended, or the network failed."


@pytest.mark.parametrize(
    ("resets", "cause"), [(False, "its process ended"), (True, "its process ended, or the network failed")]
)
def test_a_reset_is_not_blamed_on_the_process_alone(resets, cause):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()) as peer:
            connection = NodeConnection(listener.accept()[0])
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))
        with closing(connection), pytest.raises(ConnectionError, match=f"^{cause}$"):
            connection.receive(60)


def test_a_health_check_and_a_restarted_node_do_not_spoil_the_meeting(replica):
    first = replica.start(0)
    replica.bare_connection(1).close()
    with socket.create_connection(("127.0.0.1", replica.port)) as probe:
        probe.sendall(b"GET /ping HTTP/1.1\r\n\r\n")
    meeting = first, replica.start(1), replica.start(2)
    links, stacks = zip(*[one.result() for one in meeting], strict=True)
    links[0].send(Ready())
    assert all(link.is_ready.wait(60) for link in links[1:])
    for stack in stacks:
        stack.close()


@pytest.mark.parametrize(
    ("others", "words"),
    [
        ([(1, {"version": "2"})], "version is '1' on node 0 and '2' on node 1"),
        ([(1, ALIKE), (1, ALIKE)], "Two nodes have option.node_rank=1"),
    ],
)
def test_a_refusal_reaches_both_ends(others, words, replica):
    for node in [replica.start(0), *(replica.start(*other) for other in others)]:
        with pytest.raises(LorahostError, match=words):
            node.result()


def test_a_missing_node_is_named(replica):
    with pytest.raises(EngineError, match=f"Node 1 did not connect to port {replica.port}"):
        replica.start(0, seconds=0).result()
    with pytest.raises(EngineError, match=f"Node 0 was not found at 127.0.0.1:{replica.port}"):
        replica.start(1, seconds=0).result()


def test_a_port_in_use_is_refused(replica):
    with socket.create_server(("127.0.0.1", replica.port)), pytest.raises(SettingsError, match="a free port"):
        replica.start(0).result()
