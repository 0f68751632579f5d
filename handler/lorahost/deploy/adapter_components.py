"""Adapters as inference components of their own, which callers pick by name."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lorahost.adapters.sources.fetch import fetch_adapter
from lorahost.deploy import adapter_history, components, inventory, names
from lorahost.deploy.account import Account, Description, ResourceKind, status_of
from lorahost.deploy.adapter_call import call_adapter, own_key
from lorahost.deploy.adapter_check import check_adapter
from lorahost.deploy.artifacts import Artifacts, visible_files
from lorahost.deploy.deploy_error import DeployError
from lorahost.deploy.deployed_server import read_deployed_server
from lorahost.deploy.failure_reports import billing_reminder
from lorahost.deploy.plan import needs_key
from lorahost.deploy.uploads import prefix_of, upload_archive
from lorahost.errors import AdapterRefused, LorahostError, StorageError


class AdapterComponent:
    """One adapter of a deployment whose base is in service. With `call`, new weights must answer a call."""

    def __init__(self, account: Account, name: str, *, key: str | None, call: bool) -> None:
        self._account, self._name, self._call = account, name, call
        endpoint = _find_endpoint(account, name)
        base = account.settled(components.KIND, names.base_component(account.deployment))
        if not base or status_of(components.KIND, base) == "Failed":
            raise DeployError(
                f"{account.deployment} has no base model in service. Run `lorahost deploy` first."
            )
        self._is_asleep = inventory.desired_copies(base) == 0
        self._found = account.settled(components.KIND, name)
        # As the endpoint's, so that an adapter carries the user's tags too.
        tags = account.tags(ResourceKind.endpoint, endpoint)
        root = tags[names.FILES_TAG]
        inherited = {key: value for key, value in tags.items() if not names.is_reserved_tag(key)}
        self._tags = names.tags(account.deployment, root) | inherited
        self._artifacts = Artifacts(account, root, inventory.config_of(account, endpoint).get("KmsKeyId"))
        self._server = read_deployed_server(account, base)
        self.settings = settings = self._server.settings
        self.task = self._server.task
        if settings.enable_lora is False:
            raise DeployError(
                f"{account.deployment} has option.enable_lora=false. Remove that, and deploy again."
            )
        self._key = key or own_key(settings)
        if call and needs_key(settings) and not self._key:
            raise DeployError(
                f"{account.deployment} has tenants and no option.admin_key, so calling the adapter needs a "
                "tenant's key. Give --key, or --no-call."
            )
        # A tenant's key opens only that tenant's names, and a trial's is not among them.
        self._may_try_aside = not settings.tenants_location or self._key == own_key(settings)

    def add(self, src: str) -> str:
        """Adds the adapter, or gives it these weights instead. Returns their version."""
        artifacts, group = self._artifacts, adapter_history.group_of(self._name)
        with tempfile.TemporaryDirectory() as scratch:
            folder = fetch_adapter(
                src, Path(scratch), max_size=self.settings.max_adapter_size, may_pool=self.task.pools
            )
            try:
                warnings = check_adapter(folder, self._server)
            except (AdapterRefused, StorageError) as refusal:
                raise AdapterRefused(
                    f"{src}: {refusal}\nNothing was uploaded. A changed option takes effect when "
                    "`lorahost deploy` has run again."
                ) from None
            for warning in warnings:
                self._account.say(f"Warning: {warning}")
            archive = upload_archive(artifacts, group, adapter_history.ARCHIVE, folder, visible_files(folder))
        current = inventory.archive_of(self._found) if self._found else None
        with billing_reminder(self._account, artifacts.root):
            try:
                self._serve(archive)
            except DeployError:
                # The first failure is the one to report, and a later run deletes what this one cannot.
                with suppress(LorahostError):
                    self._delete_unused_archives(current)
                raise
            adapter_history.record(
                artifacts, self._name, current, archive, self.settings.max_adapter_versions
            )
        return adapter_history.version_of(archive)

    def roll_back(self, version: str | None) -> str:
        """Serves the weights before the current ones, or those of `version`. Returns their version."""
        if not self._found:
            raise DeployError(f"{self._account.deployment} has no adapter component named {self._name}.")
        history = adapter_history.read_history(self._artifacts, self._name)
        kept = {adapter_history.version_of(archive): archive for archive in history.archives}
        archive = kept.get(version) if version else history.before(inventory.archive_of(self._found))
        if archive is None:
            wanted = f"version {version}" if version else "version before the one in service"
            raise DeployError(
                f"{self._name} has no {wanted}. Kept, oldest first: {', '.join(kept) or 'none'}. "
                "Name one with --to, or run add-adapter with the weights that you want."
            )
        with billing_reminder(self._account, self._artifacts.root):
            self._serve(archive)
        return adapter_history.version_of(archive)

    def _delete_unused_archives(self, earlier: str | None) -> None:
        """SageMaker reads an archive again for each new copy, so whichever it has now must stay."""
        now = self._account.find(components.KIND, self._name)
        history = adapter_history.read_history(self._artifacts, self._name)
        used = [*history.archives, history.to_restore, earlier, inventory.archive_of(now) if now else None]
        self._artifacts.prune([adapter_history.group_of(self._name)], [prefix_of(one) for one in used if one])

    def _serve(self, archive: str) -> None:
        if self._call and self._is_asleep:
            self._account.say("No copy is running. Starting one, to call the adapter.")
            components.set_copies(self._account, 1)
        if self._found and status_of(components.KIND, self._found) != "Failed":
            self._replace(inventory.archive_of(self._found), archive)
            return
        if self._found:
            self._account.delete(components.KIND, self._name)
        try:
            components.create_adapter(self._account, self._name, archive, self._tags)
            self._called(self._name)
        except DeployError as error:
            components.delete_if_present(self._account, self._name)
            raise DeployError(f"{error}\n{self._name} was not added.") from None

    def _replace(self, current: str, archive: str) -> None:
        if current == archive:
            self._called(self._name)
            return
        with self._keeping(current):
            expected = self._try_aside(archive) if self._call and self._may_try_aside else None
            components.update_adapter(self._account, self._name, archive)
            answered = self._called(self._name)
        if expected and answered != expected:
            self._account.say(
                f"Warning: SageMaker has the new archive, but the copy that was called still answers with "
                f"the old weights. If that lasts, run remove-adapter and add-adapter for {self._name}."
            )

    def _try_aside(self, archive: str) -> str | None:
        """Calls the weights under another name, so that callers never meet any that do not load."""
        trial = names.trial_component(self._account.deployment, self._name)
        components.delete_if_present(self._account, trial)
        try:
            components.create_adapter(self._account, trial, archive, self._tags)
            return self._called(trial)
        finally:
            if self._account.dry_run:
                self._account.delete(components.KIND, trial)
            components.delete_if_present(self._account, trial)

    @contextmanager
    def _keeping(self, working: str) -> Iterator[None]:
        """Puts the archive `working` back in service if the block fails."""
        try:
            yield
        except DeployError as error:
            try:
                now = self._account.settled(components.KIND, self._name)
                if now and status_of(components.KIND, now) != "Failed":
                    if inventory.archive_of(now) != working:
                        components.update_adapter(self._account, self._name, working)
                else:
                    components.delete_if_present(self._account, self._name)
                    components.create_adapter(self._account, self._name, working, self._tags)
            except DeployError as again:
                most = self.settings.max_adapter_versions
                adapter_history.record(self._artifacts, self._name, None, working, most)
                raise DeployError(
                    f"{error}\nPutting the earlier weights back failed too: {again}\nRun: lorahost deploy "
                    f"add-adapter {self._name} {working} --name {self._account.deployment}"
                ) from None
            raise DeployError(f"{error}\n{self._name} keeps the weights that it had.") from None

    def _called(self, component: str) -> str | None:
        return call_adapter(self._account, component, self.task, self._key) if self._call else None


def remove_adapter(account: Account, adapter: str) -> None:
    root = inventory.files_root(account, _find_endpoint(account, adapter))
    found = components.delete_if_present(account, adapter)
    components.delete_if_present(account, names.trial_component(account.deployment, adapter))
    if not adapter_history.forget(Artifacts(account, root), adapter) and not found:
        raise DeployError(f"{account.deployment} has no adapter component named {adapter}.")


def _find_endpoint(account: Account, adapter: str) -> Description:
    names.check_adapter_name(adapter)
    if adapter == names.base_component(account.deployment):
        raise DeployError(f"{adapter} is the base model's component, not an adapter.")
    endpoint = account.find(ResourceKind.endpoint, account.deployment)
    if not endpoint:
        raise DeployError(
            f"There is no endpoint named {account.deployment} in {account.region}. "
            "Check --name and the region, or run `lorahost deploy` first."
        )
    if inventory.is_async(endpoint):
        store = f"{inventory.files_root(account, endpoint)}/{names.STORE}"
        raise DeployError(
            f"{account.deployment} is asynchronous, and such an endpoint has no components. Deploy it with "
            f"--store, and copy the adapter to {store}/{adapter}/."
        )
    return endpoint
