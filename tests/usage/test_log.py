"""Lines reach the storage once each, whatever it does, or are counted as lost."""

import asyncio
import os
import subprocess
import sys
import threading
import time

import pytest

from lorahost.errors import SettingsError
from lorahost.usage import log
from lorahost.usage.file_format import encode_line
from lorahost.usage.log import UsageLog
from tests.usage.conftest import RECORD, opened, records, store


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def writes(proxy):
    return [path for method, path in proxy.seen if method == "PUT" and path.endswith(".jsonl")]


def test_replicas_are_summed(location, sums):
    store(location, [])
    assert sums(location) == []
    for replica in "abc":
        store(location, [RECORD._replace(request_id=replica)])
    assert sums(location) == ["acme 3 0 30 12 9"]


def test_lines_are_stored_while_the_server_runs(proxy, prefix, sums):
    usage_log = opened(prefix)
    usage_log.add(RECORD)
    wait_for(lambda: not usage_log.spooled)
    assert sums(prefix) == ["acme 1 0 10 4 3"]
    usage_log.flush_at_exit(60)
    assert len(writes(proxy)) == 1


def test_a_file_has_one_day_and_a_bounded_size(tmp_path, monkeypatch, sums):
    monkeypatch.setattr(log, "MAX_FILE_BYTES", 1000)
    store(tmp_path, [*records(20), *records(2, time="2026-04-01T00:00:00.000Z"), RECORD])
    assert (
        max(file.stat().st_size for file in tmp_path.rglob("*.jsonl")) < 1000 + len(encode_line(RECORD)) + 2
    )
    assert sums(tmp_path, "--by=day") == ["2026-03-31 21 0 210 84 63", "2026-04-01 2 0 20 8 6"]


@pytest.mark.parametrize("fault", ["lose", (503, "SlowDown"), (400, "ExpiredToken"), (403, "AccessDenied")])
def test_an_outage_loses_and_doubles_nothing(fault, proxy, prefix, sums, caplog):
    usage_log = opened(prefix)
    proxy.fault = lambda *_: fault
    for count, record in enumerate(records(3), 1):
        usage_log.add(record)
        wait_for(lambda count=count: len(writes(proxy)) >= 4 * count)
    assert usage_log.spooled == 3
    proxy.fault = lambda *_: None
    asyncio.run(usage_log.close(60))
    assert sums(prefix) == ["acme 3 0 30 12 9"]
    assert caplog.text.count("cannot be written") == 1 and "lost" not in caplog.text


def test_a_full_spool_drops_new_lines_and_then_recovers(proxy, prefix, monkeypatch, sums, caplog):
    lines = records(9)
    monkeypatch.setattr(log, "MAX_SPOOL_BYTES", 5 * len(encode_line(lines[0])))
    proxy.fault = lambda *_: (503, "SlowDown")
    usage_log = opened(prefix)
    for record in lines[:8]:
        usage_log.add(record)
    assert (usage_log.spooled, usage_log.dropped) == (5, 3)
    assert caplog.text.count("The usage log is full") == 1
    proxy.fault = lambda *_: None
    wait_for(lambda: not usage_log.spooled)
    usage_log.add(lines[8])
    usage_log.flush_at_exit(60)
    assert sums(prefix) == ["acme 6 0 60 24 18"]
    assert "3 that did not fit" in caplog.text


def test_a_stalled_s3_holds_up_neither_start_nor_end(proxy, prefix, monkeypatch, caplog):
    monkeypatch.setattr(log, "OPEN_SECONDS", 0.05)
    released = threading.Event()
    proxy.fault = lambda *_: released.wait(60) and None

    async def serve():
        # Without default threads, any use of them raises.
        await asyncio.get_running_loop().shutdown_default_executor()
        usage_log = UsageLog(prefix)
        await usage_log.open()
        usage_log.add(RECORD)
        await usage_log.close(0.05)
        usage_log.flush_at_exit(600)
        usage_log.add(RECORD)
        return usage_log

    usage_log = asyncio.run(serve())
    assert (usage_log.spooled, usage_log.dropped) == (1, 1)
    assert caplog.text.count("1 that were not stored") == 1 and "is closed" in caplog.text
    released.set()
    wait_for(lambda: "usage-log" not in [thread.name for thread in threading.enumerate()])


def test_an_exit_handler_stores_the_rest(tmp_path, sums):
    program = f"""
import asyncio, atexit
from lorahost.usage.log import UsageLog, UsageRecord
usage_log = UsageLog({str(tmp_path)!r})
asyncio.run(usage_log.open())
atexit.register(usage_log.flush_at_exit, 60)
usage_log.add({RECORD!r})
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert sums(tmp_path) == ["acme 1 0 10 4 3"]


def test_a_location_that_cannot_work_stops_start_up(proxy, prefix, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for location, reason in [
        (tmp_path / "file", "file is a file"),
        (tmp_path / "file/usage", "file is a file"),
        ("s3://no-such-bucket/usage", "bucket .* does not exist"),
        ("gs://bucket/usage", "not supported"),
    ]:
        with pytest.raises(SettingsError, match=f"option.usage_log .*{reason}"):
            opened(location)
    proxy.fault = lambda *_: (403, "AccessDenied")
    with pytest.raises(SettingsError, match="s3:PutObject"):
        opened(prefix)
    # Permission bits would not stop root.
    monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(SettingsError, match="read-only"):
        opened(tmp_path / "usage")


def test_refused_requests_leave_half_of_the_spool_to_billed_ones(proxy, prefix, monkeypatch):
    lines = records(9)
    monkeypatch.setattr(log, "MAX_SPOOL_BYTES", 8 * len(encode_line(lines[0])))
    proxy.fault = lambda *_: (503, "SlowDown")
    usage_log = opened(prefix)
    for record in lines:
        usage_log.add(record._replace(prompt_tokens=0, generated_tokens=0))
    for record in lines[:4]:
        usage_log.add(record)
    assert (usage_log.spooled, usage_log.dropped) == (8, 5)
    usage_log.flush_at_exit(0)


def test_a_burst_is_stored_before_it_is_due(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "FLUSH_SECONDS", 600)
    monkeypatch.setattr(log, "MAX_FILE_BYTES", 1000)
    usage_log = opened(tmp_path)
    for record in records(20):
        usage_log.add(record)
    wait_for(lambda: usage_log.spooled < 20)
    usage_log.flush_at_exit(60)
