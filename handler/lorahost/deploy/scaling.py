"""Scales the base component's copies by concurrent requests, through Application Auto Scaling."""

from typing import Any

from lorahost.deploy import names
from lorahost.deploy.account import Account, aws_errors
from lorahost.deploy.plan import DeployRequest

_DIMENSION = {
    "ServiceNamespace": "sagemaker",
    "ScalableDimension": "sagemaker:inference-component:DesiredCopyCount",
}
_METRIC = "SageMakerInferenceComponentConcurrentRequestsPerCopyHighResolution"


def start_scaling(account: Account, request: DeployRequest) -> None:
    """Sets the range of copies and the scaling policy, over those of any earlier run."""
    doing = f"Scaling from {request.copies} to {request.max_copies} copies"
    _call(
        account, doing, "register_scalable_target", MinCapacity=request.copies, MaxCapacity=request.max_copies
    )
    _call(
        account,
        None,
        "put_scaling_policy",
        PolicyName="lorahost-concurrency",
        PolicyType="TargetTrackingScaling",
        TargetTrackingScalingPolicyConfiguration={
            "PredefinedMetricSpecification": {"PredefinedMetricType": _METRIC},
            "TargetValue": request.target_concurrency,
            "ScaleOutCooldown": 60,
            # A copy takes minutes to come back, so give one up slowly.
            "ScaleInCooldown": 600,
        },
    )


def stop_scaling(account: Account) -> None:
    """Deregisters the scaling target, which also deletes the policy and its alarms."""
    with aws_errors():
        targets = account.clients["autoscaling"].describe_scalable_targets(
            **_DIMENSION, ResourceIds=[_resource(account)]
        )
    if targets["ScalableTargets"]:
        _call(account, "Turning autoscaling off", "deregister_scalable_target")


def _resource(account: Account) -> str:
    return f"inference-component/{names.base_component(account.deployment)}"


def _call(account: Account, doing: str | None, operation: str, **arguments: Any) -> None:
    arguments = {**_DIMENSION, "ResourceId": _resource(account), **arguments}
    if account.proceed(doing, f"application_autoscaling.{operation}", arguments):
        with aws_errors():
            getattr(account.clients["autoscaling"], operation)(**arguments)
