import os
from concurrent.futures import ThreadPoolExecutor

import psutil

from lorahost.engine.worker.cpu.worker import bind_team


def test_each_thread_of_a_team_gets_its_own_core():
    allowed = sorted(os.sched_getaffinity(0))
    cores = [allowed[-1], allowed[0]]
    before = {thread.id for thread in psutil.Process().threads()}

    def bound():
        bind_team(cores)
        team = sorted({thread.id for thread in psutil.Process().threads()} - before)
        return [os.sched_getaffinity(thread) for thread in team]

    # A new thread has a team of its own, which ends with it.
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(bound).result() == [{core} for core in cores]
    assert sorted(os.sched_getaffinity(0)) == allowed
