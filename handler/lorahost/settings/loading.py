"""Merges every source of settings by precedence, and says what it could not use."""

import difflib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from lorahost.errors import SettingsError, safe_repr
from lorahost.settings.environment import SettingValue, read_environment
from lorahost.settings.properties import FILE_NAME, MAX_BYTES, parse_properties
from lorahost.settings.schema import Settings
from lorahost.settings.tgi_flags import read_tgi_flags
from lorahost.settings.vllm_options import option_kinds, parse_option

DEFAULT_FOLDER = Path("/opt/ml/model")
OWN_KEYS = tuple(
    key for key in Settings.model_fields if key not in ("folder", "engine_options", "on_sagemaker")
)
SECRET_KEYS = ("hf_token", "api_key", "admin_key", "env")
ALIASES = {
    "s3url": "model_id",
    "model": "model_id",
    "quantization": "quantize",
    "tensor_parallel_size": "tensor_parallel_degree",
    "pipeline_parallel_size": "pipeline_parallel_degree",
    "max_num_seqs": "max_rolling_batch_size",
    "max_rolling_batch_prefill_tokens": "max_num_batched_tokens",
}
# Real keys of DJL, which would otherwise be taken for misspellings.
_DJL_ONLY = {
    "engine", "entrypoint", "rolling_batch", "async_mode", "task", "mpi_mode", "handler", "model_dir",
    "device_id", "minworkers", "maxworkers", "min_workers", "max_workers", "batch_size", "max_batch_delay",
    "max_idle_time", "load_on_devices", "parallel_loading", "enable_streaming", "pythonexecutable",
    "retry_threshold", "features", "adapters", "cluster_size", "request_tracking_id",
}  # fmt: skip
_OTHER_ENGINES = {
    "neuron": "AWS Neuron",
    "tnx": "AWS Neuron",
    "trtllm": "TensorRT-LLM",
    "tensorrt": "TensorRT-LLM",
    "deepspeed": "DeepSpeed",
    "fastertransformer": "FasterTransformer",
}


@dataclass(frozen=True)
class LoadedSettings:
    """The settings, the origin of each that was given, and warnings about what was ignored."""

    settings: Settings
    origins: dict[str, str]
    warnings: list[str]


def load_settings(
    folder: Path | None = None,
    *,
    flags: Mapping[str, str] | None = None,
    tgi_flags: Sequence[str] = (),
    options: Mapping[str, str] | None = None,
    variables: Mapping[str, str] | None = None,
    read_remote: Callable[[str], bytes | None] | None = None,
) -> LoadedSettings:
    """Reads and merges the settings. `options` are those that DJL has read and resolved itself.

    `read_remote` fetches the properties file under an S3 prefix; without it no network is touched.
    """
    if folder is not None and not os.path.isdir(folder):
        raise SettingsError(f"{folder} is not a folder. Name the folder that holds the model or {FILE_NAME}.")
    folder = (folder or DEFAULT_FOLDER).absolute()
    environment = read_environment(variables)
    from_tgi, ignored = read_tgi_flags(tgi_flags)

    from_file = _keyed(read_properties_file(folder), FILE_NAME)
    from_file |= {key.lower(): SettingValue(value, "DJL") for key, value in (options or {}).items() if value}
    named = environment.fallbacks.get("model_id")
    if named and named.origin == "HF_MODEL_ID" and "model_id" not in from_file | environment.options:
        # DJL takes such a location as the model folder, with its own properties.
        remote = named.value.startswith("s3://") and read_remote
        data = remote(named.value) if remote else read_properties_file(Path(named.value))
        from_file = _keyed(data, f"{FILE_NAME} in HF_MODEL_ID") | from_file

    given = environment.fallbacks | _resolve_aliases(environment.options | from_file) | environment.overrides
    given |= from_tgi | {
        key: SettingValue(value, f"--{key.replace('_', '-')}") for key, value in (flags or {}).items()
    }
    _refuse_other_engines(given)
    if tgi_origin := "TGI's flags" if tgi_flags else environment.tgi_origin:
        given.setdefault("tgi_compat", SettingValue("true", f"implied by {tgi_origin}"))
    if "quantize" in given and given["quantize"].value.lower() == "none":
        del given["quantize"]

    own = {key: item.value for key, item in given.items() if key in OWN_KEYS}
    engine = {key: item.value for key, item in given.items() if key not in own and key in option_kinds()}
    for key, value in engine.items():
        try:
            parse_option(key, value)
        except ValueError as error:
            raise _bad_value(key, given[key], str(error)) from None
    try:
        settings = Settings.model_validate(
            {"folder": folder, "engine_options": engine, "on_sagemaker": environment.on_sagemaker, **own}
        )
    except ValidationError as error:
        fault = error.errors()[0]
        reason = fault["msg"].removeprefix("Value error, ")
        if not fault["loc"]:
            raise SettingsError(f"{reason}.") from None
        raise _bad_value(str(fault["loc"][0]), given[str(fault["loc"][0])], reason) from None
    unknown = {key: item for key, item in given.items() if key not in own and key not in engine}
    origins = {key: item.origin for key, item in given.items() if key not in unknown}
    return LoadedSettings(settings, origins, _warnings(unknown, ignored))


def read_properties_file(folder: Path) -> bytes | None:
    if not os.path.isdir(folder):
        return None
    try:
        names = [name for name in sorted(os.listdir(folder)) if name.lower() == FILE_NAME]
        if not names:
            return None
        with (folder / names[-1]).open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise SettingsError(f"Cannot read {folder / FILE_NAME}: {error.strerror}.") from None


def _keyed(data: bytes | None, origin: str) -> dict[str, SettingValue]:
    """Keys without their prefix. Where a name is given several ways, `option.` wins."""
    properties = parse_properties(data or b"")
    in_order = sorted(properties.items(), key=lambda pair: pair[0].startswith("option."))
    return {setting_name(key): SettingValue(value, origin) for key, value in in_order if value}


def setting_name(key: str) -> str:
    """A key of the properties file without its prefix, such as `max_loras` for `option.max-loras`."""
    return key.removeprefix("option.").removeprefix("serving.").replace("-", "_")


def _resolve_aliases(given: dict[str, SettingValue]) -> dict[str, SettingValue]:
    resolved = {key: item for key, item in given.items() if key not in ALIASES}
    for alias, key in ALIASES.items():
        if alias in given and resolved.setdefault(key, given[alias]).value != given[alias].value:
            raise SettingsError(
                f"option.{alias}={safe_repr(given[alias].value)} ({given[alias].origin}) conflicts with "
                f"option.{key}={safe_repr(resolved[key].value)} ({resolved[key].origin}). "
                "They are one setting: remove one."
            )
    return resolved


def _refuse_other_engines(given: dict[str, SettingValue]) -> None:
    for key in ("engine", "entrypoint", "rolling_batch"):
        for marker, engine in _OTHER_ENGINES.items():
            if key in given and marker in given[key].value.lower():
                raise SettingsError(
                    f"{key}={safe_repr(given[key].value)} ({given[key].origin}) is a set-up for {engine}, "
                    "and lorahost runs vLLM on GPUs and CPUs. Point option.model_id at the Hugging Face "
                    "checkpoint and start from a file in serving_templates/."
                )


def _bad_value(key: str, given: SettingValue, reason: str) -> SettingsError:
    value = "" if key in SECRET_KEYS else f"={safe_repr(given.value)}"
    return SettingsError(f"option.{key}{value} (from {given.origin}): {reason}.")


def _warnings(unknown: dict[str, SettingValue], ignored: list[str]) -> list[str]:
    warnings = []
    known = [*OWN_KEYS, *ALIASES, *option_kinds()]
    for count, (key, item) in enumerate(unknown.items()):
        worth_comparing = key not in _DJL_ONLY and len(key) < 80 and count < 100
        nearest = difflib.get_close_matches(key, known, n=1, cutoff=0.85) if worth_comparing else []
        if nearest:
            warnings.append(
                f"{safe_repr(key)} ({item.origin}) is not a setting. Did you mean option.{nearest[0]}?"
            )
        else:
            ignored.append(safe_repr(key))
    if ignored:
        warnings.append(f"Ignored, as they mean nothing here: {', '.join(ignored)}.")
    return warnings
