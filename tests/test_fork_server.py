"""The fork server, with children that echo, fail and die."""

import os
import signal
from contextlib import closing
from functools import partial

import psutil
import pytest

from lorahost.errors import AdapterRefused, ChildFailed
from lorahost.processes.fork_server import ForkServer, Ready, receive


def run(code):
    exec(code, globals())


def serve(to_server):
    run(to_server.recv())
    to_server.send(os.getppid())


def set_up(warm_up=""):
    return Ready(None, serve, partial(run, warm_up))


def ask(server, code=""):
    with server.new_child() as child:
        child.send(code)
        return receive(child)


@pytest.fixture
def server():
    with closing(ForkServer("echoes", set_up)) as server:
        yield server


def test_a_childs_failure_reaches_the_caller_and_spares_the_fork_server(server):
    first = ask(server)
    with pytest.raises(AdapterRefused, match="No"):
        ask(server, "raise AdapterRefused('No')")
    with pytest.raises(ChildFailed, match=r"(?s)Traceback.*ZeroDivisionError"):
        ask(server, "1 / 0")
    with pytest.raises(EOFError):
        ask(server, f"os.kill(os.getpid(), {int(signal.SIGKILL)})")
    assert ask(server) == first


def test_a_fork_server_that_was_killed_is_replaced(server):
    first = psutil.Process(ask(server))
    first.kill()
    os.waitid(os.P_PID, first.pid, os.WEXITED | os.WNOWAIT)
    assert ask(server) != first.pid and not first.is_running()


def test_a_failure_after_set_up_is_not_taken_for_the_childs_death():
    with closing(ForkServer("fails", partial(set_up, "1 / 0"))) as server:
        with pytest.raises((EOFError, ConnectionError)):
            ask(server)
        with pytest.raises(ChildFailed, match="ZeroDivisionError"):
            server.check()
