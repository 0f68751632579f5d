"""What a deployment's resources are called, and the tags that prove they are its own."""

import hashlib
import json
import re
from typing import Any

from lorahost.deploy.deploy_error import DeployError
from lorahost.errors import safe_repr

OWNER_TAG = "lorahost:deployment"
FILES_TAG = "lorahost:files"
VARIANT = "AllTraffic"

_LONGEST = 63
_DIGEST_LENGTH = 12


def check_deployment_name(name: str) -> None:
    _check(name, "--name", _LONGEST - _DIGEST_LENGTH - 1)


def check_adapter_name(name: str) -> None:
    _check(name, "The adapter's name", _LONGEST)


def base_component(name: str) -> str:
    return f"{name}-base"


def versioned(name: str, content: dict[str, Any]) -> str:
    """Models and endpoint configurations cannot be changed, so each is named after its content."""
    digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    return f"{name}-{digest[:_DIGEST_LENGTH]}"


def is_version_of(name: str, candidate: str) -> bool:
    return re.fullmatch(f"{name}-[0-9a-f]{{{_DIGEST_LENGTH}}}", candidate) is not None


def files_root(name: str, bucket: str) -> str:
    return f"s3://{bucket.removeprefix('s3://').strip('/')}/lorahost/{name}"


def tags(name: str, root: str) -> list[dict[str, str]]:
    return [{"key": OWNER_TAG, "value": name}, {"key": FILES_TAG, "value": root}]


def _check(name: str, subject: str, longest: int) -> None:
    if len(name) > longest or not re.fullmatch(r"[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?", name):
        raise DeployError(
            f"{subject} {safe_repr(name)} is not a name that SageMaker takes. "
            f"Use up to {longest} letters, digits and inner hyphens."
        )
