"""What S3, Secrets Manager and the hub do in earnest, and mocks leave out."""

import base64
import errno
import hashlib
import json
import os
import subprocess
import sys
import uuid
from functools import partial

import boto3
import pytest
from huggingface_hub import HfApi, constants

from lorahost.errors import SettingsError, StorageError, StorageUnavailable
from lorahost.settings import load_settings
from lorahost.startup import configuration
from lorahost.storage import hub, open_storage, s3
from lorahost.storage.aws import aws_session
from lorahost.storage.interfaces import FileEntry
from lorahost.storage.secrets import read_secret
from tests.support.stand_ins import FaultyS3, Hub

NO_KEY = "User: arn:aws:sts::1:assumed-role/r is not authorized to perform: kms:GenerateDataKey on resource"


@pytest.fixture
def proxy(bucket, monkeypatch):
    with FaultyS3() as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL", running.url)
        monkeypatch.setattr(s3, "_clients", {})
        yield running


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        ((403, "AccessDenied", "Access Denied"), "s3:PutObject"),
        ((403, "AccessDenied", ""), "s3:PutObject"),
        ((403, "", ""), "s3:PutObject"),
        ((404, "NoSuchBucket"), "bucket .* does not exist"),
        ((403, "AccessDenied", NO_KEY), "kms:Decrypt"),
        ((400, "KMS.DisabledException", "The key is disabled"), "must be enabled"),
        ((403, "InvalidObjectState", "Not valid for the object's storage class"), "Restore it"),
    ],
)
def test_a_refusal_is_explained_for_uploads_as_for_writes(fault, advice, proxy, prefix, tmp_path, caplog):
    proxy.fault, storage = lambda *_: fault, open_storage(prefix)
    (tmp_path / "file").write_bytes(b"x")
    for action in (partial(storage.upload, "a", tmp_path / "file"), partial(storage.write, "a", b"x")):
        with pytest.raises(StorageError, match=advice) as refusal:
            action()
        assert not isinstance(refusal.value, StorageUnavailable) and "arn:" not in str(refusal.value)
    assert len(fault) < 3 or fault[2] in caplog.text


def test_every_put_has_the_checksum_that_object_lock_needs(proxy, prefix, tmp_path):
    puts, storage = [], open_storage(prefix)
    proxy.inspect = lambda request, body: request.command == "PUT" and puts.append((request.headers, body))
    for size in (10, 9 * 2**20):
        (tmp_path / "file").write_bytes(content := os.urandom(size))
        storage.upload("file", tmp_path / "file")
        assert storage.read("file", size) == content
    storage.write("plain", b"a"), storage.write_if("conditional", b"b", None)
    assert len(puts) == 5
    for headers, body in puts:
        assert base64.b64decode(headers["Content-MD5"]) == hashlib.md5(body).digest()


def test_the_region_of_aws_containers_counts(monkeypatch):
    monkeypatch.setenv("AWS_REGION", "cn-north-1")
    assert aws_session().region_name == os.environ["AWS_DEFAULT_REGION"]
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    assert aws_session().region_name == "cn-north-1"


def test_a_transform_job_may_set_no_limit_on_the_payload(tmp_path):
    def settings(size):
        variables = {"SAGEMAKER_BATCH": "true", "SAGEMAKER_MAX_PAYLOAD_IN_MB": size}
        return load_settings(tmp_path, variables=variables).settings

    assert [settings(size).max_request_size for size in "06"] == [64 * 2**20, 6 * 2**20]
    assert settings("0").batch_transform


def secret(text, region=None):
    return boto3.client("secretsmanager", region).create_secret(Name=uuid.uuid4().hex, SecretString=text)


@pytest.mark.parametrize(
    "text", ["hf_x\n", json.dumps({"token": "hf_x"}), json.dumps({"user": "me", "HF_TOKEN": "hf_x"})]
)
def test_the_hubs_token_comes_from_secrets_manager(text, tmp_path, monkeypatch):
    monkeypatch.setattr(configuration, "configure_logging", lambda _format: None)
    for name in (secret(text)["Name"], secret(text, "eu-west-3")["ARN"]):
        monkeypatch.setenv("LORAHOST_HF_TOKEN_SECRET", name)
        assert configuration.read_settings(tmp_path).hf_token.get_secret_value() == "hf_x"


def test_a_secret_without_a_token_is_refused_unquoted():
    with pytest.raises(SettingsError, match="GetSecretValue"):
        read_secret("absent")
    for text in ('{"a": "hunter2", "b": "c"}', '{"hunter2'):
        with pytest.raises(SettingsError, match="under the key HF_TOKEN") as refusal:
            read_secret(secret(text)["Name"])
        assert "hunter2" not in str(refusal.value)


def test_the_hubs_rate_limit_is_waited_out_at_start_up(tmp_path, monkeypatch):
    (tmp_path / "repository").mkdir(), (tmp_path / "repository/config.json").touch()
    with Hub({"org/model": tmp_path / "repository"}) as server:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub, "HfApi", partial(HfApi, server.url, Hub.TOKEN))
        monkeypatch.setattr(hub, "sleep", (pauses := []).append)
        server.rate_limits = [{"Retry-After": "7"}, {"RateLimit": '"api";r=0;t=55'}]
        base = partial(hub.HubRepository, "org/model", at_start_up=True)
        assert [entry.name for entry in base().entries(0)] == ["config.json"]
        assert pauses == [7, 55]
        for server.rate_limits in ([{"Retry-After": "3600"}], [{}] * 4):
            with pytest.raises(StorageUnavailable, match="limiting requests"):
                base().entries(0)
        server.rate_limits = [{"Retry-After": "1"}]
        with pytest.raises(StorageUnavailable, match="limiting requests"):
            hub.HubRepository("org/model").entries(0)
        assert pauses[2:] == [5, 5, 5]


@pytest.mark.parametrize("lists_sizes", [True, False])
def test_a_base_has_its_size_on_a_mirror_that_lists_none(tmp_path, lists_sizes):
    (repository := tmp_path / "repository").mkdir()
    (repository / "config.json").write_text('{"architectures": ["LlamaForCausalLM"], "model_type": "llama"}')
    (repository / "model.safetensors").write_bytes(bytes(1234))
    (repository / "pytorch_model.bin").write_bytes(bytes(99))
    (tmp_path / "serving.properties").write_text("option.model_id=org/model")
    code = (
        "import pathlib, sys; from lorahost.checkpoint.model_files import open_model; "
        "from lorahost.settings import load_settings; "
        "print(open_model(load_settings(pathlib.Path(sys.argv[1])).settings).weight_bytes)"
    )
    with Hub({"org/model": repository}) as server:
        server.lists_sizes, server.withheld = lists_sizes, {"pytorch_model.bin"}
        variables = os.environ | server.variables(tmp_path / "cache")
        variables |= {"HF_TOKEN": Hub.TOKEN, "HF_HUB_OFFLINE": "0"}
        assert subprocess.check_output([sys.executable, "-c", code, tmp_path], env=variables) == b"1234\n"


def test_a_full_disk_is_not_blamed_on_the_network(monkeypatch):
    def download(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(hub, "hf_hub_download", download)
    with pytest.raises(StorageUnavailable, match="disk filled up"):
        hub.HubRepository("org/model").local_file(FileEntry("model.safetensors", 1, "main"))
