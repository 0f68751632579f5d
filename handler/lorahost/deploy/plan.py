"""Checks a model folder against the hardware asked for, and sizes the deployment. Changes nothing."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

from lorahost.checkpoint.model_task import CLASSIFIER_SUFFIX, architecture_of
from lorahost.checkpoint.verify import check_folder
from lorahost.deploy.deploy_error import DeployError
from lorahost.deploy.hub_access import container_token, hub_access
from lorahost.deploy.instances import check_runs_transform_jobs, gpus_of
from lorahost.deploy.request import DeployRequest, Hosting, check_request
from lorahost.deploy.sizing import Reserved, rolling_batch, size_copies
from lorahost.deploy.variables import CHUNKS_VARIABLE, check_variables, default_variables, flag_variables
from lorahost.errors import safe_repr
from lorahost.settings import Settings, load_settings
from lorahost.settings.loading import DEFAULT_FOLDER
from lorahost.tasks import Task

# Both deliberately slow: a timeout that is too short throws away a start that was nearly done.
_BYTES_A_SECOND = 50 * 10**6
_FIXED_SECONDS = 600
_LONGEST_TIMEOUT = 3600


@dataclass(frozen=True)
class DeploymentPlan:
    """The sizes and settings of a deployment, from which its SageMaker resources are described."""

    request: DeployRequest
    settings: Settings
    # The folder of chunks that the server streams, relative to the model folder.
    streamed: str | None
    environment: dict[str, str]
    reserved: Reserved
    fewest_instances: int
    # With the spare ones
    most_instances: int
    weight_bytes: int
    warnings: list[str]
    task: Task
    # Whether the base is to classify, and its class has no head.
    may_lack_head: bool


def timeout(weight_bytes: int) -> int:
    return min(_FIXED_SECONDS + weight_bytes // _BYTES_A_SECOND, _LONGEST_TIMEOUT)


def needs_key(settings: Settings) -> bool:
    """Whether the server refuses an inference request without a key."""
    return bool(settings.api_key or settings.tenants_location)


def make_plan(request: DeployRequest, region: str) -> DeploymentPlan:
    check_request(request, region)
    for instance_type in request.instance_types:
        gpus_of(instance_type)
    # Only --env, as the container will not see this shell's variables.
    given = load_settings(request.folder, variables=request.environment).settings
    environment = flag_variables(request, given) | request.environment
    loaded = load_settings(request.folder, variables=environment)
    settings = loaded.settings
    if settings.model_id and Path(settings.model_id).is_relative_to(DEFAULT_FOLDER):
        # That is where the endpoint will have this folder.
        relative = Path(settings.model_id).relative_to(DEFAULT_FOLDER)
        settings = settings.model_copy(update={"model_id": str(relative)})
    if request.hosting is Hosting.TRANSFORM:
        _check_transform(request, settings)
    inside = _model_inside_folder(settings, request)
    with hub_access(settings, container_token(settings)):
        found = check_folder(settings)
    sizing = size_copies(request, settings, found)

    environment = default_variables(request, settings, region, timeout(found.weight_bytes)) | environment
    if found.task.pools:
        # Later commands read it back, to know which adapters and bodies the server takes.
        environment["OPTION_TASK"] = found.task.value
    streams = found.manifest and inside and not settings.chunks_uri and not request.network_isolation
    streamed = (inside / "shards").as_posix() if inside and streams else None
    # The prefix of the chunks ends in a hash that is not known yet.
    check_variables(environment | ({CHUNKS_VARIABLE: f"{request.root}/{'x' * 32}"} if streamed else {}))

    densest, sparsest = max(sizing.copies_an_instance), min(sizing.copies_an_instance)
    warnings = [*loaded.warnings, *sizing.warnings, *_spare_warning(request, sparsest)]
    if given.hf_token:
        warnings.append("Whoever may read the model can read the hub's token. --hf-token-secret hides it.")
    return DeploymentPlan(
        request,
        settings,
        streamed,
        environment,
        sizing.reserved,
        math.ceil(request.copies / densest),
        math.ceil(request.most_copies / sparsest) + request.spare_instances,
        found.weight_bytes,
        warnings,
        found.task,
        found.task is Task.CLASSIFICATION and not architecture_of(found.config).endswith(CLASSIFIER_SUFFIX),
    )


def _spare_warning(request: DeployRequest, copies_an_instance: int) -> list[str]:
    batch = rolling_batch(request.most_copies)
    needed = math.ceil(batch / copies_an_instance)
    if request.hosting is not Hosting.REAL_TIME or needed <= max(request.spare_instances, 1):
        return []
    return [
        f"An update of {request.most_copies} copies replaces {batch} at a time, and fails without room for "
        f"them. Give --spare-instances {needed}."
    ]


def _check_transform(request: DeployRequest, settings: Settings) -> None:
    check_runs_transform_jobs(request.instance_type)
    if needs_key(settings):
        raise DeployError(
            "Batch Transform sends no key, so the server would refuse every line. Remove option.api_key and "
            "option.tenants for this job: nobody else can reach its container."
        )


def _model_inside_folder(settings: Settings, request: DeployRequest) -> Path | None:
    """Where the weights are within the folder, or None if the server fetches them itself."""
    source = Path(settings.model_source)
    if settings.model_id is None:
        inside = Path()
    elif "://" in settings.model_id or not os.path.isdir(source):
        inside = None
    else:
        inside = Path(settings.model_id)
        if inside.is_absolute() or ".." in inside.parts or not source.is_relative_to(settings.folder):
            raise DeployError(
                f"option.model_id={safe_repr(settings.model_id)} is a path on this machine, which the "
                "endpoint will not have. Use a path inside the model folder and relative to it, s3:// or "
                "a hub id."
            )
    if request.network_isolation and (inside is None or settings.chunks_uri):
        raise DeployError(
            "With --network-isolation the server can reach neither S3 nor the hub. "
            "Put the weights in the model folder."
        )
    return inside
