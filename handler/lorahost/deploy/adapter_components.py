"""Adapters as inference components of their own, which callers pick by name."""

import gzip
import tarfile
import tempfile
from pathlib import Path

from lorahost.adapters.sources.fetch import fetch_adapter
from lorahost.deploy import names
from lorahost.deploy.account import Account, Description, ResourceKind
from lorahost.deploy.artifacts import Artifacts, visible_files
from lorahost.deploy.deploy_error import DeployError
from lorahost.deploy.endpoint import usable
from lorahost.deploy.failure_reports import billing_reminder, expect_in_service
from lorahost.settings import Settings

_ARCHIVE = "adapter.tar.gz"
_KIND = ResourceKind.inference_component


def add_adapter(account: Account, adapter: str, src: str) -> None:
    """Gives an adapter that exists these weights instead."""
    base = names.base_component(account.deployment)
    root = _files_root(account, adapter)
    if not (running := account.settled(_KIND, base)) or running["InferenceComponentStatus"] == "Failed":
        raise DeployError(f"{account.deployment} has no base model in service. Run `lorahost deploy` first.")
    account.find(_KIND, adapter)
    artifacts, group = Artifacts(account, root), f"adapters/{adapter}"
    with tempfile.TemporaryDirectory() as scratch:
        fetched, packed = Path(scratch, "fetched"), Path(scratch, "packed")
        fetched.mkdir()
        packed.mkdir()
        limit = Settings.model_fields["max_adapter_size"].default
        pack(fetch_adapter(src, fetched, max_size=limit), packed / _ARCHIVE)
        prefix = artifacts.publish(group, packed, visible_files(packed))
    container = {"artifact_url": f"{prefix}/{_ARCHIVE}"}

    def applied(now: Description) -> bool:
        return bool(now["Specification"]["Container"]["ArtifactUrl"] == container["artifact_url"])

    with billing_reminder(account, root):
        found = usable(account, _KIND, adapter)
        if not found:
            account.create(
                _KIND,
                adapter,
                endpoint_name=account.deployment,
                specification={"base_inference_component_name": base, "container": container},
                tags=names.tags(account.deployment, root),
            )
            expect_in_service(account, _KIND, adapter, applied)
        elif not applied(found):
            account.change(_KIND, adapter, "update", specification={"container": container})
            expect_in_service(account, _KIND, adapter, applied)
        artifacts.prune([group], keep=[prefix])


def remove_adapter(account: Account, adapter: str) -> None:
    root = _files_root(account, adapter)
    found = account.settled(_KIND, adapter)
    if found:
        account.delete(_KIND, adapter)
    if not Artifacts(account, root).prune([f"adapters/{adapter}"]) and not found:
        raise DeployError(f"{account.deployment} has no adapter component named {adapter}.")


def pack(folder: Path, archive: Path) -> None:
    """The files at the archive's top, with no times or owners, so one adapter always packs the same."""
    # Weights hardly compress, so the fastest level does.
    with (
        archive.open("wb") as file,
        gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as tar,
    ):
        for entry in visible_files(folder):
            member = tarfile.TarInfo(entry.name)
            member.size = entry.size
            with (folder / entry.name).open("rb") as content:
                tar.addfile(member, content)


def _files_root(account: Account, adapter: str) -> str:
    names.check_adapter_name(adapter)
    if adapter == names.base_component(account.deployment):
        raise DeployError(f"{adapter} is the base model's component, not an adapter.")
    endpoint = account.find(ResourceKind.endpoint, account.deployment)
    if not endpoint:
        raise DeployError(
            f"There is no endpoint named {account.deployment} in {account.region}. "
            "Check --name and the region, or run `lorahost deploy` first."
        )
    return account.tags(ResourceKind.endpoint, endpoint)[names.FILES_TAG]
