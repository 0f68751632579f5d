"""Ranges that are read without boto3 must go where boto3's go, as boto3's do."""

import hashlib
import hmac
import json
import os
import re
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import pytest

from lorahost.errors import MissingFile, StorageError
from lorahost.storage import open_storage, s3
from tests.support.stand_ins import FaultyS3

NAME, CONTENT = "a b+é%20~.bin", os.urandom(2**20)


@pytest.fixture
def connect(prefix, monkeypatch):
    """Gives a proxy that keeps each request's headers, and a storage behind it with new clients."""
    open_storage(prefix).write(NAME, CONTENT)

    def start(**options):
        proxy = running.enter_context(FaultyS3(**options))
        proxy.requests = []
        proxy.inspect = lambda request, _: proxy.requests.append(request.headers)
        for name, value in proxy.variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(s3, "_clients", {})
        return proxy, open_storage(prefix)

    with ExitStack() as running:
        yield start


def assert_reads(storage, times=1):
    for _ in range(times):
        targets = [memoryview(bytearray(size)) for size in (3, 0, 700_000, 11)]
        storage.read_scattered(NAME, targets, 5)
        assert b"".join(targets) == CONTENT[5:700_019]


def senders(proxy):
    return ["boto3" if "amz-sdk-invocation-id" in headers else "direct" for headers in proxy.requests]


def signer(path, headers, secret):
    """Checks a request as AWS describes Signature Version 4. Returns its key and region."""
    fields = r"AWS4-HMAC-SHA256 Credential=(\w+)/(\S+), SignedHeaders=(\S+), Signature=(\w+)"
    key, scope, names, signature = re.fullmatch(fields, headers["Authorization"]).groups()
    signed = [f"{name}:{headers[name]}" for name in names.split(";")]
    canonical = "\n".join(["GET", path, "", *signed, "", names, headers["X-Amz-Content-SHA256"]])
    text = ["AWS4-HMAC-SHA256", headers["X-Amz-Date"], scope, hashlib.sha256(canonical.encode()).hexdigest()]
    derived = f"AWS4{secret}".encode()
    for part in [*scope.split("/"), "\n".join(text)]:
        derived = hmac.digest(derived, part.encode(), "sha256")
    assert derived.hex() == signature
    return key, scope.split("/")[1]


@pytest.mark.parametrize("bundle", [None, "AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE"])
def test_later_reads_are_direct_and_signed_on_one_connection(bundle, connect, tmp_path, monkeypatch):
    proxy, storage = connect(certificate_folder=bundle and tmp_path)
    if bundle:
        monkeypatch.delenv("AWS_CA_BUNDLE")
        monkeypatch.setenv(bundle, proxy.variables["AWS_CA_BUNDLE"])
    keep, ports = proxy.inspect, []
    proxy.inspect = lambda request, body: (keep(request, body), ports.append(request.client_address))
    assert_reads(storage, 3)
    assert senders(proxy) == ["boto3", "direct", "direct"] and ports[1] == ports[2]
    [(_, path)] = set(proxy.seen)
    assert {signer(path, headers, "testing") for headers in proxy.requests} == {("testing", "us-east-1")}


def test_a_certificate_of_another_authority_is_not_trusted(connect, tmp_path):
    proxy, storage = connect(certificate_folder=tmp_path)
    assert_reads(storage)
    # The bundle now names another authority. boto3's open connection is the only one that may be used.
    FaultyS3(certificate_folder=tmp_path)
    assert_reads(storage)
    assert senders(proxy) == ["boto3", "boto3"]


def test_credentials_are_refreshed(connect, tmp_path, monkeypatch):
    def issue(key):
        expiry = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
        fields = {"AccessKeyId": key, "SecretAccessKey": key, "SessionToken": key, "Expiration": expiry}
        (tmp_path / "issued").write_text(json.dumps({"Version": 1} | fields))

    (tmp_path / "config").write_text(f"[default]\ncredential_process = cat {tmp_path / 'issued'}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    proxy, storage = connect()
    for key in ("first", "second", "third"):
        issue(key)
        assert_reads(storage)
        assert signer(proxy.seen[-1][1], proxy.requests[-1], key)[0] == key
        assert proxy.requests[-1]["X-Amz-Security-Token"] == key
    assert senders(proxy) == ["boto3", "direct", "direct"]


def test_a_bucket_in_another_region_is_signed_for_that_one(connect):
    proxy, storage = connect()
    faults = [(400, "AuthorizationHeaderMalformed", "</Message><Region>eu-west-3</Region><Message>")]
    proxy.fault = lambda *_: faults.pop() if faults else None
    assert_reads(storage, 2)
    assert senders(proxy)[-1] == "direct"
    assert signer(proxy.seen[-1][1], proxy.requests[-1], "testing") == ("testing", "eu-west-3")


def test_a_proxy_is_never_bypassed(connect, aws_endpoint, monkeypatch):
    proxy, storage = connect()
    monkeypatch.setenv("AWS_ENDPOINT_URL", aws_endpoint)
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "")
    assert_reads(storage, 3)
    assert [urlsplit(path).netloc for _, path in proxy.seen] == [urlsplit(aws_endpoint).netloc] * 3


@pytest.mark.parametrize("fault", [(503, "SlowDown"), "lose", "reset", "stall"])
def test_a_direct_read_that_fails_is_completed(fault, connect, monkeypatch):
    monkeypatch.setattr(s3, "READ_TIMEOUT", 0.5)
    proxy, storage = connect()
    assert_reads(storage)
    proxy.fault = lambda *_: fault if len(proxy.seen) == 2 else None
    assert_reads(storage, 2)
    assert senders(proxy)[1] == senders(proxy)[-1] == "direct"
    assert proxy.requests[2]["Range"] == f"bytes={350_012 if fault in ('reset', 'stall') else 5}-700018"


def test_a_refusal_is_explained_after_direct_reads_too(connect):
    _, storage = connect()
    for name, offset, version, kind, reason in (
        ("absent", 0, None, MissingFile, "does not exist"),
        (NAME, len(CONTENT) - 1, None, StorageError, "cut short"),
        (NAME, 0, '"other"', StorageError, "changed while"),
    ):
        assert_reads(storage, 2)
        with pytest.raises(kind, match=reason):
            storage.read_scattered(name, [memoryview(bytearray(9))], offset, version)
