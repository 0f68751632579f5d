import json
import re
from pathlib import Path

import botocore.session
import pytest
import yaml

from lorahost.settings import load_settings
from lorahost.settings.topology import Topology

TEMPLATES = Path(__file__).parent.parent / "serving_templates"
# What each template exists to set.
PURPOSES = {
    "multi-lora": {"enable_lora": True, "host_slots": 32},
    "awq-fast-loader": {"load_format": "sagemaker_fast_model_loader", "model_id": None, "max_loras": 10},
    "multi-gpu": {"tensor_parallel_degree": 8},
    "adapter-per-customer": {"adapter_store": "s3://my-bucket/adapters", "max_adapter_size": 2**30},
    "from-tgi": {"tgi_compat": True},
    "cpu": {"dtype": "float32"},
    "embeddings": {"task": "text-embedding", "normalize": True, "enable_lora": True},
    "classifier-per-customer": {"task": "text-classification", "adapter_store": "s3://my-bucket/classifiers"},
    "reranker": {"task": "text-classification", "max_choices": 256},
    "hosted-in-djl": {"enable_lora": True},
}


@pytest.mark.parametrize("name", sorted(path.parent.name for path in TEMPLATES.glob("*/serving.properties")))
def test_properties_load(name):
    loaded = load_settings(TEMPLATES / name, variables={})
    assert {key: getattr(loaded.settings, key) for key in PURPOSES[name]} == PURPOSES[name]
    unused = set(re.findall(r"'(\w+)'", " ".join(loaded.warnings)))
    for_djl = {"engine", "entrypoint", "async_mode", "rolling_batch"}
    assert unused <= (for_djl if name == "hosted-in-djl" else set())


def test_the_tgi_template_equals_the_variables_in_its_comments(tmp_path):
    text = (TEMPLATES / "from-tgi/serving.properties").read_text()
    variables = dict(re.findall(r"^# ([A-Z_]+)\n[\w.]+=(.*)$", text, re.MULTILINE))
    from_variables = load_settings(tmp_path, variables=variables).settings
    from_file = load_settings(TEMPLATES / "from-tgi", variables={}).settings
    assert from_variables.model_dump(exclude={"folder"}) == from_file.model_dump(exclude={"folder"})


def test_the_kubernetes_deployment_loads_and_is_reachable(tmp_path):
    deployment, service = yaml.safe_load_all((TEMPLATES / "kubernetes/deployment.yaml").read_text())
    pod = deployment["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    variables = {item["name"]: item.get("value", "secret") for item in container["env"]}
    loaded = load_settings(tmp_path, variables=variables)
    assert not loaded.warnings and loaded.settings.api_key
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert ports[service["spec"]["ports"][0]["targetPort"]] == loaded.settings.port
    assert service["spec"]["selector"] == pod["metadata"]["labels"]


def test_the_leader_worker_set_makes_one_replica_of_its_pods(tmp_path):
    group, service, policy = yaml.safe_load_all((TEMPLATES / "kubernetes/leader-worker-set.yaml").read_text())
    templates, name = group["spec"]["leaderWorkerTemplate"], group["metadata"]["name"]
    (leader,), (worker,) = (
        templates[f"{role}Template"]["spec"]["containers"] for role in ("leader", "worker")
    )
    for number, container in enumerate([leader, worker]):
        of_controller = {
            "$(LWS_GROUP_SIZE)": str(templates["size"]),
            "$(LWS_WORKER_INDEX)": str(number),
            "$(LWS_LEADER_ADDRESS)": "leader.test",
        }
        given = {item["name"]: item.get("value", "secret") for item in container["env"]}
        variables = {key: of_controller.get(value, value) for key, value in given.items()}
        loaded = load_settings(tmp_path, variables=variables)
        settings = loaded.settings
        assert not loaded.warnings and settings.api_key
        topology = Topology.of(settings)
        assert (topology.nodes, topology.node, topology.master_addr) == (2, number, "leader.test")
        ranks = settings.tensor_parallel_degree * settings.pipeline_parallel_degree
        assert ranks == topology.nodes * container["resources"]["limits"]["nvidia.com/gpu"]
    # A probe would kill a pod that serves no API.
    assert not [key for key in worker if key.endswith("Probe")]
    own_pods = {"leaderworkerset.sigs.k8s.io/name": name}
    assert service["spec"]["selector"] == own_pods | {"leaderworkerset.sigs.k8s.io/worker-index": "0"}
    assert service["metadata"]["name"] != name
    assert leader["ports"] == [
        {"name": service["spec"]["ports"][0]["targetPort"], "containerPort": settings.port}
    ]
    assert policy["spec"]["ingress"] == [
        {"from": [{"podSelector": {"matchLabels": own_pods}}]},
        {"ports": [{"port": settings.port}]},
    ]


@pytest.mark.parametrize("name", ["endpoint", "deployer"])
def test_policies_name_only_real_actions(name):
    # Permissions that are not operations of the service of that name.
    others = {"s3:ListBucket", "iam:PassRole", "sagemaker:InvokeEndpoint"}
    session = botocore.session.get_session()
    for statement in json.loads((TEMPLATES / f"iam/{name}.json").read_text())["Statement"]:
        actions = statement["Action"]
        for action in ({actions} if isinstance(actions, str) else set(actions)) - others:
            service, operation = action.split(":")
            assert operation in session.get_service_model(service).operation_names, action


def test_the_endpoints_role_trusts_only_sagemaker():
    (statement,) = json.loads((TEMPLATES / "iam/endpoint-trust.json").read_text())["Statement"]
    assert statement["Principal"] == {"Service": "sagemaker.amazonaws.com"}
