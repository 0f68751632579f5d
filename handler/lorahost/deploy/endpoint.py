"""Brings an endpoint to what a plan describes, from whatever state an earlier run left it in."""

from typing import Any

from lorahost.deploy import names
from lorahost.deploy.account import Account, Description, ResourceKind
from lorahost.deploy.artifacts import Artifacts, visible_files
from lorahost.deploy.deploy_error import DeployError
from lorahost.deploy.failure_reports import billing_reminder, expect_in_service
from lorahost.deploy.plan import DeploymentPlan
from lorahost.deploy.scaling import start_scaling, stop_scaling
from lorahost.deploy.teardown import own_versions

# One copy at a time, so that an update needs one spare instance rather than a second fleet.
_ROLLING = {
    "rolling_update_policy": {
        "maximum_batch_size": {"type": "COPY_COUNT", "value": 1},
        "wait_interval_in_seconds": 60,
    }
}


def deploy(account: Account, plan: DeploymentPlan) -> None:
    request = plan.request
    # Before the upload, which may take an hour.
    account.find(ResourceKind.inference_component, names.base_component(request.name))
    endpoint = account.find(ResourceKind.endpoint, request.name)
    if endpoint and (root := account.tags(ResourceKind.endpoint, endpoint)[names.FILES_TAG]) != plan.root:
        raise DeployError(
            f"{request.name} keeps its files in {root}. Give the same --bucket, or delete it first."
        )
    artifacts = Artifacts(account, plan.root)
    with billing_reminder(account, plan.root):
        files, chunks = _upload(artifacts, plan)
        model = _ensure_version(account, plan, ResourceKind.model, plan.model(files, chunks))
        config = _ensure_version(account, plan, ResourceKind.endpoint_config, plan.endpoint_config())
        _ensure_endpoint(account, plan, config)
        if not request.max_copies:
            stop_scaling(account)
        _ensure_base(account, plan, model)
        if request.max_copies:
            start_scaling(account, request)

        # Only now, as a failed update goes back to the versions before it.
        for kind, current in ((ResourceKind.model, model), (ResourceKind.endpoint_config, config)):
            for name in sorted(own_versions(account, kind).keys() - {current}):
                account.delete(kind, name)
        artifacts.prune(("model", "chunks"), keep=(files, chunks))


def _upload(artifacts: Artifacts, plan: DeploymentPlan) -> tuple[str | None, str | None]:
    """The prefix that SageMaker copies to /opt/ml/model, and the one that the server streams."""
    folder = plan.request.folder
    entries = visible_files(folder)
    chunks = None
    if plan.streamed:
        inside = f"{plan.streamed}/"
        parent = inside.removesuffix("shards/")
        streamed = [
            entry._replace(name=entry.name.removeprefix(parent))
            for entry in entries
            if entry.name.startswith(inside)
        ]
        chunks = artifacts.publish("chunks", folder / parent, streamed)
        entries = [entry for entry in entries if not entry.name.startswith(inside)]
    return artifacts.publish("model", folder, entries) if entries else None, chunks


def _ensure_version(
    account: Account, plan: DeploymentPlan, kind: ResourceKind, content: dict[str, Any]
) -> str:
    name = names.versioned(account.deployment, content)
    if not account.find(kind, name):
        account.create(kind, name, **content, tags=names.tags(account.deployment, plan.root))
    return name


def _ensure_endpoint(account: Account, plan: DeploymentPlan, config: str) -> None:
    name = account.deployment
    found = usable(account, ResourceKind.endpoint, name)
    if not found:
        account.create(
            ResourceKind.endpoint, name, endpoint_config_name=config, tags=names.tags(name, plan.root)
        )
    elif found["EndpointConfigName"] != config:
        account.change(ResourceKind.endpoint, name, "update", endpoint_config_name=config)
    else:
        return
    expect_in_service(account, ResourceKind.endpoint, name, lambda now: now["EndpointConfigName"] == config)


def _ensure_base(account: Account, plan: DeploymentPlan, model: str) -> None:
    kind, request = ResourceKind.inference_component, plan.request
    name, wanted = names.base_component(request.name), plan.component(model)

    def applied(now: Description) -> bool:
        running = now["Specification"]
        gpus = running["ComputeResourceRequirements"].get("NumberOfAcceleratorDevicesRequired", 0)
        return (running["ModelName"], gpus) == (model, plan.gpus_a_copy)

    found = usable(account, kind, name)
    if not found:
        account.create(
            kind,
            name,
            endpoint_name=request.name,
            variant_name=names.VARIANT,
            specification=wanted,
            runtime_config={"copy_count": request.copies},
            tags=names.tags(request.name, plan.root),
        )
        expect_in_service(account, kind, name, applied)
        return
    if not applied(found):
        rolling = {"deployment_config": _ROLLING} if _copies(found) > 1 else {}
        account.change(kind, name, "update", specification=wanted, **rolling)
        expect_in_service(account, kind, name, applied)
    # With autoscaling on, the count is the policy's to choose.
    if not request.max_copies and _copies(found) != request.copies:
        count = {"copy_count": request.copies}
        account.change(kind, name, "update_runtime_configs", desired_runtime_config=count)
        expect_in_service(account, kind, name, lambda now: _copies(now) == request.copies)


def usable(account: Account, kind: ResourceKind, name: str) -> Description | None:
    """The resource if it can be updated. A failed one cannot, so it is deleted to make way."""
    found = account.settled(kind, name)
    if found and found[f"{kind.value}Status"] == "Failed":
        account.delete(kind, name)
        return None
    return found


def _copies(component: Description) -> int:
    return int(component["RuntimeConfig"]["DesiredCopyCount"])
