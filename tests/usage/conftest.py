import asyncio
import csv
import sys

import pytest

from lorahost import cli
from lorahost.storage import s3
from lorahost.usage import log
from lorahost.usage.log import UsageLog
from lorahost.usage.record import UsageRecord
from tests.support.stand_ins import FaultyS3

RECORD = UsageRecord("2026-03-31T12:00:00.000+00:00", "r", "acme", "acme/a", "v", 10, 4, 3, 200)


def records(count, **fields):
    return [RECORD._replace(request_id=f"r{number}", **fields) for number in range(count)]


def opened(location):
    usage_log = UsageLog(str(location))
    asyncio.run(usage_log.open())
    return usage_log


def store(location, lines):
    """As one replica does in its life."""
    usage_log = opened(location)
    for record in lines:
        usage_log.add(record)
    asyncio.run(usage_log.close(60))
    assert (usage_log.spooled, usage_log.dropped) == (0, 0)


@pytest.fixture(params=["folder", "s3"])
def location(request, tmp_path):
    return request.getfixturevalue("prefix") if request.param == "s3" else str(tmp_path / "usage")


@pytest.fixture
def proxy(bucket, monkeypatch):
    """An S3 that fails on demand, with short waits between a log's writes."""
    with FaultyS3() as faulty:
        monkeypatch.setenv("AWS_ENDPOINT_URL", faulty.url)
        monkeypatch.setattr(s3, "_clients", {})
        monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
        monkeypatch.setattr(log, "FLUSH_SECONDS", 0.01)
        monkeypatch.setattr(log, "RETRY_SECONDS", 0.01)
        yield faulty


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs `lorahost` in this process, and returns what it printed."""

    def run(*words, status=0):
        ended = []
        capsys.readouterr()
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["lorahost", *map(str, words)])
            patch.setattr(cli.os, "_exit", ended.append)
            cli.main()
        printed = capsys.readouterr()
        assert ended == [status], printed
        return printed

    return run


@pytest.fixture
def sums(run):
    """The rows of `lorahost usage --csv`, without the header, of a log that reads without a message."""

    def sums(*words):
        printed = run("usage", *words, "--csv")
        assert not printed.err
        return [" ".join(row) for row in csv.reader(printed.out.splitlines()[1:])]

    return sums
