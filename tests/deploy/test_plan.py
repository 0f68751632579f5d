import gzip
import json
import subprocess
import sys
from importlib.resources import files

import botocore.session
import pytest

from lorahost.deploy.deploy_error import DeployError
from lorahost.deploy.instances import gpus_of
from lorahost.deploy.plan import GPU_HOST_IMAGE, DeployRequest, make_plan
from lorahost.errors import SettingsError
from tests.deploy import folders
from tests.deploy.conftest import IMAGE, ROLE

SERVICE = botocore.session.get_session().get_service_model("sagemaker")


def plan(folder, **changes):
    usual = {"name": "llm", "image": IMAGE, "role": ROLE, "bucket": "b", "instance_type": "ml.g6.12xlarge"}
    return make_plan(DeployRequest(folder, **usual | changes))


def test_gpu_table_agrees_with_ec2():
    offered = SERVICE.shape_for("ProductionVariantInstanceType").enum
    checked = [name for name in offered if name.startswith(("ml.g", "ml.p4", "ml.p5", "ml.p6-"))]
    assert len(checked) > 40
    recorded = json.loads(
        gzip.decompress((files("moto") / "ec2/resources/instance_types.json.gz").read_bytes())
    )
    for name in checked:
        (described,) = recorded[name.removeprefix("ml.")]["GpuInfo"]["Gpus"]
        assert gpus_of(name) == (described["Count"], described["MemoryInfo"]["SizeInMiB"]), name


def test_copies_share_an_instance_when_its_gpus_allow(tmp_path):
    planned = plan(folders.sharded(tmp_path, 2), copies=3, max_copies=7)
    (variant,) = planned.endpoint_config()["production_variants"]
    assert (
        planned.component("m")["compute_resource_requirements"]["number_of_accelerator_devices_required"] == 2
    )
    assert variant["initial_instance_count"] == 2
    assert variant["managed_instance_scaling"]["max_instance_count"] == 4 + 1
    assert variant["inference_ami_version"] == GPU_HOST_IMAGE
    assert GPU_HOST_IMAGE in SERVICE.shape_for("ProductionVariantInferenceAmiVersion").enum


@pytest.mark.parametrize(("properties", "gpus"), [("", 4), ("option.tensor_parallel_degree=2", 2)])
def test_an_unsharded_model_reserves_the_gpus_that_the_server_will_use(tmp_path, properties, gpus):
    assert plan(folders.plain(tmp_path, properties)).gpus_a_copy == gpus


def test_a_cpu_instance_reserves_no_gpu(tmp_path):
    planned = plan(folders.plain(tmp_path), instance_type="ml.c7i.4xlarge")
    assert list(planned.component("m")["compute_resource_requirements"]) == ["min_memory_required_in_mb"]
    assert "inference_ami_version" not in planned.endpoint_config()["production_variants"][0]


def test_timeouts_follow_the_size_of_the_model(tmp_path):
    def timeouts(gibibytes, **changes):
        folder = folders.sharded(tmp_path / str(gibibytes), 4, chunks=gibibytes, chunk_size=2**28)
        planned = plan(folder, instance_type="ml.p5.48xlarge", **changes)
        own = planned.environment.get("OPTION_MODEL_LOADING_TIMEOUT")
        return *planned.component("m")["startup_parameters"].values(), own

    assert timeouts(1) == (600, 621, None)
    assert timeouts(60) == (600, 1888, "1888")
    assert timeouts(60, network_isolation=True) == (1888, 1888, "1888")
    assert timeouts(200) == (600, 3600, "3600")


def test_weights_larger_than_the_gpus_are_refused(tmp_path):
    with pytest.raises(DeployError, match="take 25 GiB, and a copy gets 22 GiB"):
        plan(folders.sharded(tmp_path, chunks=100, chunk_size=2**28))


def test_all_gpus_must_divide_the_heads(tmp_path):
    with pytest.raises(SettingsError, match="does not fit this model's 4 attention heads"):
        plan(folders.plain(tmp_path), instance_type="ml.g6.48xlarge")


def test_settings_come_from_env_flags_and_not_from_the_shell(tmp_path, monkeypatch):
    monkeypatch.setenv("OPTION_TENSOR_PARALLEL_DEGREE", "1")
    assert plan(folders.plain(tmp_path)).gpus_a_copy == 4
    assert plan(tmp_path, environment={"OPTION_TENSOR_PARALLEL_DEGREE": "2"}).gpus_a_copy == 2


def test_lora_is_turned_on_unless_the_folder_says_otherwise(tmp_path):
    assert plan(folders.plain(tmp_path)).environment == {"OPTION_ENABLE_LORA": "true"}
    assert plan(folders.plain(tmp_path, "option.enable_lora=false")).environment == {}


@pytest.mark.parametrize("model_id", ["weights", "/opt/ml/model/weights"])
def test_a_model_in_a_subfolder_streams(tmp_path, model_id):
    folders.sharded(tmp_path / "weights")
    (tmp_path / "serving.properties").write_text(f"option.model_id={model_id}")
    assert plan(tmp_path).streamed == "weights/shards"


def test_a_model_that_the_endpoint_could_not_reach_is_refused(tmp_path):
    (tmp_path / "serving.properties").write_text(f"option.model_id={folders.plain(tmp_path / 'weights')}")
    with pytest.raises(DeployError, match="is a path on this machine"):
        plan(tmp_path)
    (tmp_path / "serving.properties").write_text("option.model_id=s3://tests/model")
    with pytest.raises(DeployError, match="can reach neither S3 nor the hub"):
        plan(tmp_path, network_isolation=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "my_model"}, "letters, digits and inner hyphens"),
        ({"name": "n" * 51}, "up to 50"),
        ({"role": "SageMakerRole"}, "must be an ARN"),
        ({"image": "lorahost:gpu"}, "not in Amazon ECR"),
        ({"instance_type": "g6.12xlarge"}, "Try ml.g6.12xlarge"),
        ({"instance_type": "ml.inf2.xlarge"}, "do not run on"),
        ({"instance_type": "ml.c7g.xlarge"}, "do not run on"),
        ({"instance_type": "ml.g6.xlarge"}, "set up for 2 GPUs and ml.g6.xlarge has 1"),
        ({"copies": 2, "max_copies": 2}, "must be above --copies"),
        ({"subnets": ("subnet-1",)}, "together"),
    ],
)
def test_refusals(tmp_path, changes, message):
    with pytest.raises(DeployError, match=message):
        plan(folders.sharded(tmp_path, 2), **changes)


def test_imports_stay_light():
    script = """
import sys
import lorahost.deploy.subcommands
assert not {"boto3", "sagemaker"} & sys.modules.keys()
import lorahost.deploy.adapter_components
assert not {"torch", "vllm", "transformers", "safetensors"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
