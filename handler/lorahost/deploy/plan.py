"""Checks a model folder against the hardware asked for, and sizes the endpoint. Changes nothing."""

import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lorahost.adapters.gpu_memory import Gpus
from lorahost.checkpoint.model_files import ModelFiles
from lorahost.checkpoint.verify import check_folder, check_heads, degrees
from lorahost.deploy import names
from lorahost.deploy.deploy_error import DeployError
from lorahost.deploy.instances import gpus_of
from lorahost.errors import safe_repr
from lorahost.settings import Settings, load_settings
from lorahost.settings.loading import DEFAULT_FOLDER

# vLLM is built for CUDA 13, which the default host image's driver cannot run.
GPU_HOST_IMAGE = "al2023-ami-sagemaker-inference-gpu-4-1"
# Both deliberately slow: a timeout that is too short throws away a start that was nearly done.
_BYTES_A_SECOND = 50 * 10**6
_FIXED_SECONDS = 600
_LONGEST_TIMEOUT = 3600
_SERVER_MEBIBYTES = 4096


@dataclass(frozen=True)
class DeployRequest:
    """The arguments of `lorahost deploy`."""

    folder: Path
    name: str
    image: str
    role: str
    bucket: str
    instance_type: str
    copies: int = 1
    max_copies: int | None = None
    target_concurrency: int = 16
    spare_instances: int = 1
    environment: dict[str, str] = field(default_factory=dict)
    network_isolation: bool = False
    subnets: tuple[str, ...] = ()
    security_groups: tuple[str, ...] = ()


@dataclass(frozen=True)
class DeploymentPlan:
    """The sizes and settings of an endpoint, from which its SageMaker resources are described."""

    request: DeployRequest
    # The folder of chunks that the server streams, relative to the model folder.
    streamed: str | None
    environment: dict[str, str]
    gpus_a_copy: int
    copies_an_instance: int
    weight_bytes: int
    warnings: list[str]

    @property
    def root(self) -> str:
        return names.files_root(self.request.name, self.request.bucket)

    def model(self, files: str | None, chunks: str | None) -> dict[str, Any]:
        streaming = {"SM_FAST_MODEL_LOADER_S3_URI": chunks} if chunks else {}
        container: dict[str, Any] = {"image": self.request.image, "environment": self.environment | streaming}
        if files:
            source = {"s3_uri": f"{files}/", "s3_data_type": "S3Prefix", "compression_type": "None"}
            container["model_data_source"] = {"s3_data_source": source}
        return {"primary_container": container, **self._access()}

    def endpoint_config(self) -> dict[str, Any]:
        request = self.request
        fewest = math.ceil(request.copies / self.copies_an_instance)
        most = math.ceil((request.max_copies or request.copies) / self.copies_an_instance)
        variant = {
            "variant_name": names.VARIANT,
            "instance_type": request.instance_type,
            "initial_instance_count": fewest,
            "managed_instance_scaling": {
                "status": "ENABLED",
                "min_instance_count": fewest,
                "max_instance_count": most + request.spare_instances,
            },
            "routing_config": {"routing_strategy": "LEAST_OUTSTANDING_REQUESTS"},
        }
        if self.gpus_a_copy:
            variant["inference_ami_version"] = GPU_HOST_IMAGE
        return {"production_variants": [variant], **self._access()}

    def component(self, model_name: str) -> dict[str, Any]:
        compute = {"min_memory_required_in_mb": _SERVER_MEBIBYTES}
        if self.gpus_a_copy:
            compute["number_of_accelerator_devices_required"] = self.gpus_a_copy
        else:
            compute["min_memory_required_in_mb"] += self.weight_bytes // 2**20
        return {
            "model_name": model_name,
            "compute_resource_requirements": compute,
            "startup_parameters": {
                "model_data_download_timeout_in_seconds": timeout(0 if self.streamed else self.weight_bytes),
                "container_startup_health_check_timeout_in_seconds": timeout(self.weight_bytes),
            },
        }

    def _access(self) -> dict[str, Any]:
        request = self.request
        access = {"execution_role_arn": request.role, "enable_network_isolation": request.network_isolation}
        network = {"subnets": list(request.subnets), "security_group_ids": list(request.security_groups)}
        return access | {"vpc_config": network} if request.subnets else access


def timeout(weight_bytes: int) -> int:
    return min(_FIXED_SECONDS + weight_bytes // _BYTES_A_SECOND, _LONGEST_TIMEOUT)


def make_plan(request: DeployRequest) -> DeploymentPlan:
    _check_request(request)
    gpus = gpus_of(request.instance_type)
    # Only --env, as the container will not see this shell's variables.
    loaded = load_settings(request.folder, variables=request.environment)
    settings, warnings = loaded.settings, list(loaded.warnings)
    if settings.model_id and Path(settings.model_id).is_relative_to(DEFAULT_FOLDER):
        # That is where the endpoint will have this folder.
        relative = Path(settings.model_id).relative_to(DEFAULT_FOLDER)
        settings = settings.model_copy(update={"model_id": str(relative)})
    inside = _model_inside_folder(settings, request)
    found = check_folder(settings)

    gpus_a_copy, copies_an_instance = 0, 1
    if gpus:
        gpus_a_copy = math.prod(degrees(settings, found, gpus.devices))
        copies_an_instance = gpus.devices // gpus_a_copy
        warnings += _check_fit(found, settings, request.instance_type, gpus)

    defaults = {}
    if settings.enable_lora is None:
        # Adapter components arrive after start-up, when it is too late to turn LoRA on.
        defaults["OPTION_ENABLE_LORA"] = "true"
    if timeout(found.weight_bytes) > settings.model_loading_timeout:
        defaults["OPTION_MODEL_LOADING_TIMEOUT"] = str(timeout(found.weight_bytes))
    streams = found.manifest and inside and not settings.chunks_uri and not request.network_isolation
    streamed = (inside / "shards").as_posix() if inside and streams else None
    environment = defaults | request.environment
    return DeploymentPlan(
        request, streamed, environment, gpus_a_copy, copies_an_instance, found.weight_bytes, warnings
    )


def _check_fit(found: ModelFiles, settings: Settings, instance_type: str, gpus: Gpus) -> list[str]:
    """Returns warnings."""
    tensor, pipeline = degrees(settings, found, gpus.devices)
    if tensor * pipeline > gpus.devices:
        raise DeployError(
            f"The model is set up for {tensor * pipeline} GPUs and {instance_type} has {gpus.devices}. "
            "Choose a larger --instance-type, or a lower tensor-parallel degree."
        )
    check_heads(found, tensor)
    memory = tensor * pipeline * gpus.mebibytes_each * 2**20
    if found.weight_bytes <= memory:
        return []
    too_large = (
        f"The weights take {found.weight_bytes / 2**30:.0f} GiB, and a copy gets "
        f"{memory / 2**30:.0f} GiB of GPU memory on {instance_type}."
    )
    # Chunks load as they are; other weights may still shrink by a cast or by quantisation.
    if found.manifest:
        raise DeployError(f"{too_large} Choose larger GPUs, or shard for more of them.")
    return [too_large]


def _check_request(request: DeployRequest) -> None:
    names.check_deployment_name(request.name)
    if not re.fullmatch(r"arn:aws[a-z-]*:iam::\d{12}:role/\S+", request.role):
        raise DeployError(f"--role {safe_repr(request.role)} must be an ARN: arn:aws:iam::ACCOUNT:role/NAME.")
    if not re.fullmatch(r"\d{12}\.dkr[.-]ecr\S+/\S+", request.image):
        raise DeployError(
            f"--image {safe_repr(request.image)} is not in Amazon ECR, where SageMaker pulls from. "
            "scripts/push-image sends it there and prints its address."
        )
    if request.max_copies is not None and request.max_copies <= request.copies:
        raise DeployError(f"--max-copies must be above --copies, which is {request.copies}.")
    if bool(request.subnets) != bool(request.security_groups):
        raise DeployError("Give --subnet and --security-group together.")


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
