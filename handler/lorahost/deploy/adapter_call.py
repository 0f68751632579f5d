"""Calls an adapter's component once. SageMaker loads it only then, so "InService" proves nothing."""

from typing import Any

from botocore.exceptions import ClientError

from lorahost.deploy.account import Account
from lorahost.deploy.connection import aws_errors
from lorahost.deploy.deploy_error import DeployError
from lorahost.deploy.sample_body import sample_body
from lorahost.settings import Settings
from lorahost.tasks import Task
from lorahost.text import json_object

_ATTEMPTS = 4
# The server's statuses that may pass. With 0 SageMaker says that it stopped waiting, as for a large adapter.
_PASSING = (0, 429, 503, 504)


def own_key(settings: Settings) -> str | None:
    """The deployment's key that may call any adapter, if it has one."""
    key = settings.api_key or (settings.admin_key if settings.tenants_location else None)
    return key.get_secret_value() if key else None


def call_adapter(account: Account, component: str, task: Task, key: str | None) -> str | None:
    """Returns the digest of the weights that answered, or raises the server's reason."""
    subject = {"EndpointName": account.deployment, "InferenceComponentName": component}
    if not account.proceed(f"Calling {component}", "sagemaker_runtime.invoke_endpoint", subject):
        return None
    attributes = {"CustomAttributes": f"x-api-key={key}"} if key else {}
    attempt = 1
    while True:
        with aws_errors():
            try:
                reply = account.clients["sagemaker_runtime"].invoke_endpoint(
                    **subject, **attributes, ContentType="application/json", Body=sample_body(task, tokens=1)
                )
                reply["Body"].read()
                return str(reply.get("CustomAttributes", "")).partition("adapter-version=")[2] or None
            except ClientError as error:
                details: dict[str, Any] = dict(error.response)
                status = details.get("OriginalStatusCode")
                if attempt == _ATTEMPTS or not (status in _PASSING or "no capacity" in str(error)):
                    if status is None:
                        raise
                    raise DeployError(
                        _refusal(status, details.get("OriginalMessage") or str(error))
                    ) from None
        attempt += 1
        account.pause()


def _refusal(status: int, body: str) -> str:
    try:
        reason = str(json_object(body.encode()).get("error", body))
    except ValueError:
        reason = body
    if status in (401, 403):
        reason += (
            " Give --key a key that may call this adapter. If it is one, the deployed image is too old to "
            "let SageMaker load an adapter: push a current one."
        )
    return f"The server answered {status}: {reason}"
