"""What a user needs when a step fails: SageMaker's reason, the end of the log, and what still costs money."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lorahost.deploy import names
from lorahost.deploy.account import Account, Description, ResourceKind, aws_errors
from lorahost.deploy.deploy_error import DeployError
from lorahost.errors import LorahostError

_LOG_LINES = 30


def expect_in_service(
    account: Account, kind: ResourceKind, name: str, applied: Callable[[Description], bool]
) -> None:
    """Waits for a change. A failed update returns to InService, so `applied` must confirm it."""
    found = account.wait(kind, name)
    if account.dry_run:
        return
    if found is None:
        raise DeployError(f"The {kind} {name} was deleted while it was starting.")
    status = found[f"{kind.value}Status"]
    if status == "InService" and applied(found):
        return
    outcome = "was rolled back and serves as before" if status == "InService" else f"is {status}"
    reason = found.get("FailureReason") or "it gave no reason."
    # Adapters have no container of their own: the base component logs for them.
    group = (
        f"/aws/sagemaker/Endpoints/{name}"
        if kind is ResourceKind.endpoint
        else f"/aws/sagemaker/InferenceComponents/{names.base_component(account.deployment)}"
    )
    raise DeployError(f"The {kind} {name} {outcome}. SageMaker says: {reason}\n{_log_tail(account, group)}")


@contextmanager
def billing_reminder(account: Account, root: str | None) -> Iterator[None]:
    try:
        yield
    except LorahostError as error:
        if account.dry_run:
            raise
        raise DeployError(f"{error}\n{_still_billed(account, root)}") from None
    except KeyboardInterrupt:
        account.say(f"Stopped; SageMaker goes on with what it began. {_still_billed(account, root)}")
        raise


def _log_tail(account: Account, group: str) -> str:
    logs = account.clients["logs"]
    try:
        with aws_errors():
            streams = logs.describe_log_streams(
                logGroupName=group, orderBy="LastEventTime", descending=True, limit=1
            )["logStreams"]
            if not streams:
                return f"The log {group} is empty."
            events = logs.get_log_events(
                logGroupName=group, logStreamName=streams[0]["logStreamName"], limit=_LOG_LINES
            )["events"]
    except DeployError as error:
        return f"The log {group} cannot be shown. {error}"
    return "\n".join(
        [f"The end of the log {group}:", *(f"  {event['message'].rstrip()}" for event in events)]
    )


def _still_billed(account: Account, root: str | None) -> str:
    name = account.deployment
    bucket = f" --bucket {root.removesuffix(f'/lorahost/{name}')}" if root else ""
    remedy = f"To remove everything: lorahost deploy delete --name {name}{bucket}"
    stored = f"any files uploaded to {root or 'S3'}"
    try:
        endpoint = account.describe(ResourceKind.endpoint, name)
    except DeployError:
        return f"Possibly still billed: the instances of endpoint {name}, and {stored}. {remedy}"
    if endpoint is None or endpoint["EndpointStatus"] == "Failed":
        return f"No instance is running. Still billed: {stored}. {remedy}"
    return f"Still billed: the instances of endpoint {name}, by the hour, and {stored}. {remedy}"
