"""Deletes all that a deployment made, known by its tags, and nothing else."""

from lorahost.deploy import names
from lorahost.deploy.account import Account, ResourceKind
from lorahost.deploy.artifacts import Artifacts
from lorahost.deploy.deploy_error import DeployError
from lorahost.deploy.failure_reports import billing_reminder
from lorahost.deploy.scaling import stop_scaling


def own_versions(account: Account, kind: ResourceKind) -> dict[str, str]:
    """The deployment's models or endpoint configurations, each with the S3 root of its files."""
    versions = {}
    for found in account.listed(kind, NameContains=account.deployment):
        name = found[f"{kind.value}Name"]
        tags = account.tags(kind, found) if names.is_version_of(account.deployment, name) else {}
        if tags.get(names.OWNER_TAG) == account.deployment:
            versions[name] = tags[names.FILES_TAG]
    return versions


def delete_deployment(account: Account, bucket: str | None) -> None:
    """Deletes a deployment. `bucket` finds the files of a run that made nothing in SageMaker."""
    name = account.deployment
    endpoint = account.find(ResourceKind.endpoint, name)
    components = _own_components(account) if endpoint else []
    versions = {
        kind: own_versions(account, kind) for kind in (ResourceKind.endpoint_config, ResourceKind.model)
    }
    roots = {root for found in versions.values() for root in found.values()}
    if endpoint:
        roots.add(account.tags(ResourceKind.endpoint, endpoint)[names.FILES_TAG])
    if bucket:
        roots.add(names.files_root(name, bucket))
    if not roots:
        raise DeployError(
            f"Nothing of a deployment named {name} is in {account.region}. Check --name and the region; "
            "add --bucket to delete the files of an upload that was cut short."
        )

    with billing_reminder(account, min(roots)):
        if endpoint:
            stop_scaling(account)
            for component in components:
                if account.settled(ResourceKind.inference_component, component):
                    account.delete(ResourceKind.inference_component, component)
            if account.settled(ResourceKind.endpoint, name):
                account.delete(ResourceKind.endpoint, name)
        # Files before the resources whose tags say where they are, so that a second run can finish.
        for root in sorted(roots):
            Artifacts(account, root).prune(("adapters", "model", "chunks"))
        for kind, found in versions.items():
            for version in found:
                account.delete(kind, version)


def _own_components(account: Account) -> list[str]:
    """Adapters first: SageMaker refuses to delete a base that still has any."""
    kind, base = ResourceKind.inference_component, names.base_component(account.deployment)
    listed = account.listed(kind, EndpointNameEquals=account.deployment)
    if others := [found["InferenceComponentName"] for found in listed if not account.owns(kind, found)]:
        raise DeployError(
            f"The endpoint {account.deployment} also hosts {', '.join(others)}, which lorahost did not make. "
            "Nothing was deleted, and the endpoint is still billed. Delete them, then run this again."
        )
    return sorted((found["InferenceComponentName"] for found in listed), key=lambda name: name == base)
