import datetime
import io
import os
import tarfile

import pytest
from botocore.stub import ANY, Stubber

from lorahost.adapters.sources.fetch import fetch_adapter
from lorahost.deploy.deploy_error import DeployError
from lorahost.errors import AdapterRefused
from lorahost.storage.locations import open_parent
from tests.deploy import folders
from tests.deploy.components import ARN


def artifact(aws, name):
    return aws.components[name]["Specification"]["Container"]["ArtifactUrl"]


def test_add_update_and_remove(aws, site, tmp_path, uploads):
    site.deploy()
    without = site.files()
    folder = folders.adapter(tmp_path / "sql")
    (folder / "optimizer.pt").write_bytes(b"state")
    assert 'InferenceComponentName="sql"' in site.run("add-adapter", "sql", folder)
    first = artifact(aws, "sql")
    store, name = open_parent(first)
    with tarfile.open(fileobj=io.BytesIO(store.read(name, 2**20)), mode="r:gz") as tar:
        assert tar.getnames() == ["adapter_config.json", "adapter_model.safetensors"]

    os.utime(folder / "adapter_config.json", (0, 0))
    aws.calls.clear()
    uploads.clear()
    site.run("add-adapter", "sql", folder)
    assert not aws.changes() and not uploads

    site.run("add-adapter", "sql", folders.adapter(folder, 2.0))
    assert aws.changes() == ["UpdateInferenceComponent"] and store.stat(name) is None
    served = fetch_adapter(artifact(aws, "sql"), tmp_path, max_size=2**20) / "adapter_model.safetensors"
    assert served.read_bytes() == (folder / "adapter_model.safetensors").read_bytes()

    site.run("remove-adapter", "sql")
    assert list(aws.components) == [site.base] and site.files() == without


def test_redeploying_the_base_keeps_adapter_files(aws, site, tmp_path):
    site.deploy()
    site.run("add-adapter", "sql", folders.adapter(tmp_path / "sql"))
    site.deploy("--env", "OPTION_MAX_LORAS=8")
    store, name = open_parent(artifact(aws, "sql"))
    assert store.stat(name)


def test_an_adapter_that_the_server_refuses_shows_the_servers_log(aws, site, tmp_path, log):
    site.deploy()
    log("sql has rank 128, above option.max_lora_rank=64")
    aws.failure = "Unable to load adapter."
    with pytest.raises(DeployError, match=r"(?s)Unable to load adapter.*rank 128"):
        site.run("add-adapter", "sql", folders.adapter(tmp_path / "sql"))


def test_refusals(aws, site, tmp_path):
    folder = folders.adapter(tmp_path / "sql")
    with pytest.raises(DeployError, match="no endpoint named"):
        site.run("add-adapter", "sql", folder)
    site.deploy()
    aws.CreateInferenceComponent("theirs", "another-endpoint", {})
    aws.calls.clear()
    for arguments, message in [
        (("add-adapter", "my/sql", folder), "inner hyphens"),
        (("add-adapter", "theirs", folder), "did not make it"),
        (("remove-adapter", "theirs"), "did not make it"),
        (("remove-adapter", site.base), "not an adapter"),
        (("remove-adapter", "sql"), "no adapter component named sql"),
    ]:
        with pytest.raises(DeployError, match=message):
            site.run(*arguments)
    with pytest.raises(AdapterRefused, match="holds no adapter"):
        site.run("add-adapter", "sql", site.folder)
    assert not aws.changes()


def test_the_exact_calls_of_adding_an_adapter(site, tmp_path):
    root = f"{site.bucket}/lorahost/{site.name}"
    tags = [{"Key": "lorahost:deployment", "Value": site.name}, {"Key": "lorahost:files", "Value": root}]
    common = {
        "EndpointName": site.name,
        "EndpointArn": f"{ARN}:endpoint/{site.name}",
        "CreationTime": datetime.datetime.now(),
        "LastModifiedTime": datetime.datetime.now(),
    }
    base = common | {
        "InferenceComponentName": site.base,
        "InferenceComponentArn": f"{ARN}:inference-component/{site.base}",
        "InferenceComponentStatus": "InService",
    }
    endpoint = common | {"EndpointStatus": "InService"}
    creation = {
        "InferenceComponentName": "sql",
        "EndpointName": site.name,
        "Specification": {"BaseInferenceComponentName": site.base, "Container": {"ArtifactUrl": ANY}},
        "Tags": tags,
    }
    with Stubber(site.sagemaker) as stub:
        stub.add_response("describe_endpoint", endpoint, {"EndpointName": site.name})
        stub.add_response("list_tags", {"Tags": tags}, {"ResourceArn": common["EndpointArn"]})
        stub.add_response("list_tags", {"Tags": tags}, {"ResourceArn": common["EndpointArn"]})
        stub.add_response("describe_inference_component", base, {"InferenceComponentName": site.base})
        stub.add_response("list_tags", {"Tags": tags}, {"ResourceArn": base["InferenceComponentArn"]})
        for _ in range(2):
            absent = 'Could not find inference component "sql".'
            stub.add_client_error("describe_inference_component", "ValidationException", absent)
        stub.add_client_error(
            "create_inference_component", "ResourceLimitExceeded", "Too many.", expected_params=creation
        )
        stub.add_response("describe_endpoint", endpoint)
        with pytest.raises(
            DeployError, match=r"(?s)CreateInferenceComponent.*Too many.*Quotas.*Still billed"
        ):
            site.run("add-adapter", "sql", folders.adapter(tmp_path / "sql"))
        stub.assert_no_pending_responses()
