import ast
import re

import pytest

from lorahost.checkpoint.verify import check_folder
from lorahost.deploy import account, artifacts
from lorahost.deploy.deploy_error import DeployError
from lorahost.errors import CheckpointError
from lorahost.settings import load_settings
from lorahost.storage import open_storage
from tests.deploy import folders
from tests.deploy.conftest import IMAGE, ROLE
from tests.test_serving_templates import TEMPLATES

SMALL_FILES = {"config.json", "tokenizer.json", "serving.properties"}
CREATION = ["CreateModel", "CreateEndpointConfig", "CreateEndpoint", "CreateInferenceComponent"]


def copied(container):
    return container["ModelDataSource"]["S3DataSource"]["S3Uri"]


def test_a_sharded_model_streams_and_only_its_small_files_are_copied(aws, site, tmp_path):
    (site.folder / ".env").write_text("HF_TOKEN=secret")
    output = site.deploy()

    assert aws.changes() == CREATION
    assert f"{site.base}: Creating" in output and f"{site.base}: InService" in output
    container = site.container()
    assert container["ModelDataSource"]["S3DataSource"]["CompressionType"] == "None"
    assert copied(container).endswith("/") and site.files(copied(container)) == SMALL_FILES

    # What the container is given must be a model that the server accepts.
    given, store = tmp_path / "opt-ml-model", open_storage(copied(container))
    given.mkdir()
    for entry in store.entries(0):
        store.download(entry, given / entry.name)
    found = check_folder(load_settings(given, variables=container["Environment"]).settings)
    assert found.chunks.location.startswith("s3://") and found.weight_bytes == 8192


def test_the_printed_call_runs(aws, site):
    snippet, scope = site.deploy().partition("Call it:")[2], {}
    exec(snippet.replace('print(json.load(reply["Body"]))', ""), scope)
    assert f'InferenceComponentName="{site.base}"' in snippet
    assert scope["reply"]["ResponseMetadata"]["HTTPStatusCode"] == 200


def test_network_isolation_has_the_platform_copy_the_chunks(aws, site):
    site.deploy("--network-isolation", "--subnet", "subnet-1", "--security-group", "sg-1")
    assert "shards/pp0-tp0/1.chunk" in site.files(copied(site.container()))
    assert "SM_FAST_MODEL_LOADER_S3_URI" not in site.container()["Environment"]
    config = aws.request("CreateEndpointConfig")
    assert config["EnableNetworkIsolation"]
    assert config["VpcConfig"] == {"Subnets": ["subnet-1"], "SecurityGroupIds": ["sg-1"]}


def test_a_broken_folder_is_refused_before_any_call(aws, site):
    (site.folder / "shards/pp0-tp0/1.chunk").unlink()
    with pytest.raises(CheckpointError, match=r"1\.chunk is missing"):
        site.deploy()
    assert not aws.calls and not site.files()


def test_running_again_changes_nothing(aws, site, uploads):
    site.deploy()
    uploads.clear()
    site.deploy()
    assert aws.changes() == CREATION and not uploads


def test_an_update_uploads_what_changed_and_clears_the_old_version(aws, site, uploads, monkeypatch):
    # The manifest is below this and the chunk is not, so both ways of copying run.
    monkeypatch.setattr(artifacts, "_LARGEST_PLAIN_COPY", 4096)
    site.deploy()
    before = site.container()
    uploads.clear()
    (site.folder / "shards/pp0-tp0/1.chunk").write_bytes(b"x" * 4096)
    site.deploy()

    assert uploads == ["1.chunk"]
    assert aws.changes()[4:] == ["CreateModel", "UpdateInferenceComponent", "DeleteModel"]
    chunks = open_storage(site.container()["Environment"]["SM_FAST_MODEL_LOADER_S3_URI"])
    for name in ("shards/pp0-tp0/0.chunk", "shards/pp0-tp0/1.chunk"):
        assert chunks.read(name, 4096) == (site.folder / name).read_bytes()
    assert not site.files(before["Environment"]["SM_FAST_MODEL_LOADER_S3_URI"])
    assert site.files(copied(before)) == SMALL_FILES


def test_a_new_instance_type_and_count_update_in_place(aws, site):
    site.deploy()
    site.deploy("--instance-type", "ml.g4dn.2xlarge", "--copies", "2")
    assert aws.changes()[4:] == [
        "CreateEndpointConfig",
        "UpdateEndpoint",
        "UpdateInferenceComponentRuntimeConfig",
        "DeleteEndpointConfig",
    ]
    config = aws.request("CreateEndpointConfig")["EndpointConfigName"]
    assert site.sagemaker.describe_endpoint(EndpointName=site.name)["EndpointConfigName"] == config


def test_autoscaling_keeps_its_count_through_an_update_and_can_be_turned_off(aws, site):
    site.deploy("--max-copies", "4", "--target-concurrency", "8")
    resource = f"inference-component/{site.base}"
    assert (aws.targets[resource]["MinCapacity"], aws.targets[resource]["MaxCapacity"]) == (1, 4)
    assert aws.policies[resource]["TargetValue"] == 8
    service = account.connect().clients["autoscaling"].meta.service_model
    metric = aws.policies[resource]["PredefinedMetricSpecification"]["PredefinedMetricType"]
    assert metric in service.shape_for("MetricType").enum
    assert aws.targets[resource]["ScalableDimension"] in service.shape_for("ScalableDimension").enum

    aws.components[site.base]["RuntimeConfig"]["DesiredCopyCount"] = 3
    site.deploy("--max-copies", "4", "--env", "OPTION_MAX_LORAS=8")
    assert "RollingUpdatePolicy" in aws.request("UpdateInferenceComponent")["DeploymentConfig"]
    assert aws.components[site.base]["RuntimeConfig"]["DesiredCopyCount"] == 3

    site.deploy()
    assert not aws.targets and aws.components[site.base]["RuntimeConfig"]["DesiredCopyCount"] == 1


def test_a_dry_run_prints_every_call_and_makes_none(aws, site):
    output = site.deploy("--dry-run", "--max-copies", "2", "--env", "HF_TOKEN=hf_secret")
    assert not aws.changes() and not site.files()
    assert "hf_secret" not in output
    calls = [ast.unparse(ast.parse(line).body[0].value.func) for line in output.splitlines() if "=" in line]
    assert calls.count("s3.upload_file") == 6
    assert [call for call in calls if not call.startswith("s3.")] == [
        "Model.create",
        "EndpointConfig.create",
        "Endpoint.create",
        "InferenceComponent.create",
        "application_autoscaling.register_scalable_target",
        "application_autoscaling.put_scaling_policy",
    ]


def test_a_failed_start_shows_reason_log_and_bill_and_a_second_run_mends_it(aws, site, log):
    log(*[f"line {number}" for number in range(100)], "[error] CUDA out of memory")
    aws.failure = "The container did not pass the ping health check."
    with pytest.raises(DeployError) as caught:
        site.deploy()
    message = str(caught.value)
    assert aws.failure in message and "CUDA out of memory" in message and "line 1\n" not in message
    assert f"Still billed: the instances of endpoint {site.name}" in message
    assert f"lorahost deploy delete --name {site.name} --bucket {site.bucket}" in message

    aws.failure = None
    site.deploy()
    assert aws.changes()[4:] == ["DeleteInferenceComponent", "CreateInferenceComponent"]


def test_a_rolled_back_update_fails_and_keeps_the_files_in_use(aws, site):
    site.deploy()
    before = site.container()
    (site.folder / "tokenizer.json").write_text("{ }")
    aws.failure = "No capacity."
    with pytest.raises(DeployError, match=r"rolled back.*No capacity"):
        site.deploy()
    assert site.container() == before and site.files(copied(before)) == SMALL_FILES


def test_a_failed_endpoint_is_made_anew(aws, site):
    site.deploy()
    aws.components.clear()
    aws.moto_endpoint(site.name).endpoint_status = "Failed"
    site.deploy()
    assert aws.changes()[4:] == ["DeleteEndpoint", "CreateEndpoint", "CreateInferenceComponent"]


def test_a_run_that_gave_up_waiting_is_taken_up_by_the_next(aws, site, monkeypatch):
    with monkeypatch.context() as impatient, pytest.raises(DeployError, match="still Creating"):
        impatient.setattr(account, "MAX_WAIT_SECONDS", 0)
        site.deploy()
    aws.pending[site.base] = (3, {})
    site.deploy("--env", "OPTION_MAX_LORAS=8")
    assert site.container()["Environment"]["OPTION_MAX_LORAS"] == "8"


def test_another_bucket_is_refused(aws, site):
    site.deploy()
    with pytest.raises(DeployError, match="Give the same --bucket"):
        site.deploy("--bucket", f"{site.bucket}/other")


def test_someone_elses_endpoint_is_neither_updated_nor_deleted(aws, site):
    variant = {"VariantName": "v", "InstanceType": "ml.m5.large", "InitialInstanceCount": 1}
    site.sagemaker.create_endpoint_config(EndpointConfigName=site.name, ProductionVariants=[variant])
    site.sagemaker.create_endpoint(EndpointName=site.name, EndpointConfigName=site.name)
    aws.calls.clear()
    for command in (site.deploy, lambda: site.run("delete")):
        with pytest.raises(DeployError, match="did not make it"):
            command()
    assert not aws.changes() and not site.files()


def test_delete_removes_all_that_was_made_and_nothing_else(aws, site, tmp_path):
    site.deploy("--max-copies", "2")
    site.run("add-adapter", f"{site.name}-sql", folders.adapter(tmp_path / "sql"))
    lookalike = f"{site.name}-0123456789ab"
    site.sagemaker.create_model(ModelName=lookalike, ExecutionRoleArn=ROLE, PrimaryContainer={"Image": IMAGE})
    others = {f"lorahost/{site.name}/model/notes.txt", f"lorahost/{site.name}-2/model/0123456789abcdef/a"}
    for name in others:
        open_storage(site.bucket).write(name, b"mine")

    before = site.resources(), site.files()
    assert f"Endpoint.get('{site.name}').delete()" in site.run("delete", "--dry-run")
    assert (site.resources(), site.files()) == before

    site.run("delete")
    assert site.resources() == [("Model", lookalike)] and site.files() == others
    assert not aws.components and not aws.targets
    with pytest.raises(DeployError, match="Nothing of a deployment"):
        site.run("delete")


def test_delete_stops_at_a_component_that_someone_else_added(aws, site):
    site.deploy()
    aws.CreateInferenceComponent("theirs", site.name, {"BaseInferenceComponentName": site.base})
    with pytest.raises(DeployError, match="also hosts theirs"):
        site.run("delete")
    assert aws.changes() == CREATION


def test_delete_with_a_bucket_finds_files_that_no_resource_names(aws, site):
    open_storage(site.bucket).write(f"lorahost/{site.name}/chunks/0123456789abcdef/shards/0.chunk", b"")
    site.run("delete", "--bucket", site.bucket)
    assert not site.files()


def test_the_deployers_policy_allows_every_call_of_a_whole_life(aws, site, tmp_path):
    site.deploy()
    site.deploy("--copies", "2", "--instance-type", "ml.g4dn.2xlarge", "--env", "OPTION_MAX_LORAS=8")
    site.deploy("--max-copies", "3")
    site.run("add-adapter", "sql", folders.adapter(tmp_path / "sql"))
    site.run("delete")
    policy = (TEMPLATES / "iam/deployer.json").read_text()
    allowed = set(re.findall(r'"(?:sagemaker|application-autoscaling):([A-Z]\w+)"', policy))
    # The first is asked of whoever creates with tags; the second is for calling the endpoint.
    assert allowed - {"AddTags", "InvokeEndpoint"} == {name for name, _ in aws.calls}
