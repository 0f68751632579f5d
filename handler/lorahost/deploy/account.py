"""Every call to SageMaker and the services beside it. In a dry run, changes are printed instead."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from functools import cache
from typing import Any, NamedTuple

import boto3
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
from rich.console import Console
from rich.markup import escape

from lorahost.deploy import names
from lorahost.deploy.deploy_error import DeployError

POLL_SECONDS = 10.0
MAX_WAIT_SECONDS = 3 * 3600.0

_BUSY = ("Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting")
_SECRET = re.compile(r"(TOKEN|KEY|SECRET|PASSWORD|OPTION_ENV)$", re.IGNORECASE)
_HINTS = {
    "ResourceLimitExceeded": "Raise the quota in Service Quotas, or ask for less: --spare-instances 0.",
    "AccessDeniedException": "serving_templates/iam/deployer.json lists the permissions needed.",
}

Description = dict[str, Any]


class ResourceKind(Enum):
    """A kind of SageMaker resource. The name is the SDK's argument, and the value its class."""

    model = "Model"
    endpoint_config = "EndpointConfig"
    endpoint = "Endpoint"
    inference_component = "InferenceComponent"

    def __str__(self) -> str:
        return self.name.replace("_", " ")


class Connection(NamedTuple):
    """The AWS session, the SageMaker SDK's resources, and the boto3 clients beside them."""

    session: boto3.Session
    resources: Any
    clients: dict[str, Any]


@cache
def connect() -> Connection:
    try:
        from sagemaker.core import resources  # type: ignore[import-untyped]
    except ModuleNotFoundError:
        raise DeployError(
            "Deploying needs the SageMaker SDK. In lorahost's folder, run: pip install '.[deploy]'"
        ) from None
    with aws_errors():
        session = boto3.Session()
        if not session.region_name:
            raise DeployError("No AWS region is set. Set AWS_DEFAULT_REGION, or one in your AWS profile.")
        clients = {
            "sagemaker": resources.Base.get_sagemaker_client(session, session.region_name),
            "autoscaling": session.client("application-autoscaling"),
            "logs": session.client("logs"),
        }
    return Connection(session, resources, clients)


@contextmanager
def aws_errors() -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        code, message = (error.response.get("Error", {}).get(key, "") for key in ("Code", "Message"))
        refusal = f"AWS refused {error.operation_name} ({code}): {message}"
        raise DeployError(f"{refusal}\n{_HINTS[code]}" if code in _HINTS else refusal) from None
    except NoCredentialsError:
        raise DeployError("No AWS credentials were found. Set AWS_PROFILE, or run `aws configure`.") from None
    except BotoCoreError as error:
        raise DeployError(f"The call to AWS failed: {error}") from None


class Account:
    """One AWS account and region, as seen by the deployment called `deployment`."""

    def __init__(self, deployment: str, *, dry_run: bool) -> None:
        names.check_deployment_name(deployment)
        self.deployment = deployment
        self.dry_run = dry_run
        self.console = Console(soft_wrap=True, highlight=False, emoji=False)
        self._session, self._resources, self.clients = connect()
        self.region = self._session.region_name

    def say(self, text: str) -> None:
        self.console.print(text, markup=False)

    def describe(self, kind: ResourceKind, name: str) -> Description | None:
        describe = getattr(self.clients["sagemaker"], f"describe_{kind.name}")
        with aws_errors():
            try:
                found: Description = describe(**{f"{kind.value}Name": name})
            except ClientError as error:
                # SageMaker has no error code of its own for these.
                if "Could not find" in str(error):
                    return None
                raise
        return found

    def listed(self, kind: ResourceKind, **filters: str) -> list[Description]:
        return self._pages(f"list_{kind.name}s", f"{kind.value}s", **filters)

    def tags(self, kind: ResourceKind, found: Description) -> dict[str, str]:
        tags = self._pages("list_tags", "Tags", ResourceArn=found[f"{kind.value}Arn"])
        return {tag["Key"]: tag["Value"] for tag in tags}

    def owns(self, kind: ResourceKind, found: Description) -> bool:
        return self.tags(kind, found).get(names.OWNER_TAG) == self.deployment

    def find(self, kind: ResourceKind, name: str) -> Description | None:
        """The deployment's resource of that name. Someone else's is refused, so it is never touched."""
        found = self.describe(kind, name)
        if found and not self.owns(kind, found):
            raise DeployError(
                f"The {kind} {name} exists, but `lorahost deploy --name {self.deployment}` did not make it, "
                "so it is left alone. Names are shared by the whole account and region: choose another."
            )
        return found

    def create(self, kind: ResourceKind, name: str, **arguments: Any) -> None:
        arguments = {f"{kind.name}_name": name, **arguments}
        if self.proceed(f"Creating {kind} {name}", f"{kind.value}.create", arguments):
            with aws_errors():
                resource = getattr(self._resources, kind.value)
                resource.create(**arguments, session=self._session, region=self.region)

    def change(self, kind: ResourceKind, name: str, method: str, **arguments: Any) -> None:
        doing = "Deleting" if method == "delete" else "Updating"
        if self.proceed(f"{doing} {kind} {name}", f"{kind.value}.get({name!r}).{method}", arguments):
            with aws_errors():
                found = getattr(self._resources, kind.value).get(name, self._session, self.region)
                if "endpoint_config_name" in arguments:
                    # The SDK takes this one from the object rather than as an argument.
                    found.endpoint_config_name = arguments.pop("endpoint_config_name")
                getattr(found, method)(**arguments)

    def delete(self, kind: ResourceKind, name: str) -> None:
        self.change(kind, name, "delete")
        if kind in (ResourceKind.endpoint, ResourceKind.inference_component) and (
            left := self.wait(kind, name)
        ):
            raise DeployError(f"The {kind} {name} was not deleted: {left.get('FailureReason', 'no reason')}")

    def proceed(self, doing: str | None, call: str, arguments: dict[str, Any]) -> bool:
        """Announces a change, and says whether to make it."""
        if self.dry_run:
            listed = ", ".join(f"{key}={_masked(key, value)!r}" for key, value in arguments.items())
            self.say(f"{call}({listed})")
        elif doing:
            self.say(doing)
        return not self.dry_run

    def settled(self, kind: ResourceKind, name: str) -> Description | None:
        """As `find`, once any change that an earlier run left in progress has ended."""
        found = self.find(kind, name)
        if found and found[f"{kind.value}Status"] in _BUSY and not self.dry_run:
            return self.wait(kind, name)
        return found

    def wait(self, kind: ResourceKind, name: str) -> Description | None:
        """The resource once it is no longer changing, or None once it is gone."""
        started, last = time.monotonic(), None
        with self.console.status(f"Waiting for {kind} {name}") as spinner:
            while not self.dry_run:
                # First, as a description asked for at once may still be the one from before the change.
                time.sleep(POLL_SECONDS)
                found = self.describe(kind, name)
                status = found[f"{kind.value}Status"] if found else "Deleted"
                elapsed = time.monotonic() - started
                line = f"  {name}: {status} ({elapsed // 60:.0f} min {elapsed % 60:.0f} s)"
                spinner.update(escape(line))
                if status != last:
                    self.say(line)
                last = status
                if status not in _BUSY:
                    return found
                if elapsed > MAX_WAIT_SECONDS:
                    raise DeployError(f"The {kind} {name} is still {status}. Run this again to wait on.")
        return None

    def _pages(self, operation: str, key: str, **arguments: str) -> list[Description]:
        with aws_errors():
            pages = self.clients["sagemaker"].get_paginator(operation).paginate(**arguments)
            return [item for page in pages for item in page[key]]


def _masked(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {inner: _masked(inner, item) for inner, item in value.items()}
    # Variables are in capitals, unlike the API's own fields.
    return "***" if key.isupper() and _SECRET.search(key) else value
