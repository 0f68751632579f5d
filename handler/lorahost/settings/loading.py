"""Merges every source of settings by precedence, and says what it could not use."""

import difflib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from lorahost.errors import SettingsError, safe_repr
from lorahost.settings.environment import Environment, SettingValue, read_environment
from lorahost.settings.flags.command_line import CommandLine
from lorahost.settings.flags.reading import Reading, read_command_line
from lorahost.settings.flags.sagemaker_vllm import read_flag_variables
from lorahost.settings.flags.values import FURTHER_VALUES, FlagValues, flag_values
from lorahost.settings.names import ALIASES, OWN_KEYS, SECRET_KEYS, flag_name
from lorahost.settings.properties import FILE_NAME, MAX_BYTES, parse_properties
from lorahost.settings.schema import Settings
from lorahost.settings.vllm_defaults import vllm_defaults
from lorahost.settings.vllm_options import option_kinds, parse_option
from lorahost.tasks import Task, task_named

Given = dict[str, SettingValue]
ReadRemote = Callable[[str], bytes | None]

DEFAULT_FOLDER = Path("/opt/ml/model")
# Real keys of DJL, which would otherwise be taken for misspellings.
_DJL_ONLY = {
    "engine", "entrypoint", "rolling_batch", "async_mode", "mpi_mode", "handler", "model_dir",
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
    command_line: CommandLine | None = None,
    flags: Mapping[str, str] | None = None,
    options: Mapping[str, str] | None = None,
    variables: Mapping[str, str] | None = None,
    read_remote: ReadRemote | None = None,
) -> LoadedSettings:
    """Reads and merges the settings. `flags` are a command's own; `options` those that DJL has resolved.

    `read_remote` fetches the properties file under an S3 prefix; without it no network is touched.
    """
    if folder is not None and not os.path.isdir(folder):
        raise SettingsError(f"{folder} is not a folder. Name the folder that holds the model or {FILE_NAME}.")
    variables = os.environ if variables is None else variables
    environment, line = read_environment(variables), read_command_line(command_line or CommandLine())
    aws_flags = read_flag_variables(variables)
    from_aws = flag_values(aws_flags)
    folder = (line.folder or folder or DEFAULT_FOLDER).absolute()

    from_file = _keyed(read_properties_file(folder), FILE_NAME)
    from_file |= {key.lower(): SettingValue(value, "DJL") for key, value in (options or {}).items() if value}
    weakest = environment.fallbacks | from_aws.settings
    if aws_flags and "model_id" not in from_aws.settings and os.path.isfile(folder / "config.json"):
        # In AWS's vLLM image, the model that SageMaker has unpacked wins over HF_MODEL_ID.
        weakest.pop("model_id", None)
    strongest = environment.overrides | line.values.settings
    strongest |= {key: SettingValue(value, flag_name(key)) for key, value in (flags or {}).items()}

    as_typed = line.values.model or from_aws.model
    named = weakest.get("model_id") if "model_id" not in from_file | environment.options else None
    named = strongest["model_id"] if line.values.model else named
    if named and named.origin in ("HF_MODEL_ID", as_typed and as_typed.origin):
        from_file = _properties_at(named, read_remote) | from_file

    given = weakest | _resolve_aliases(environment.options | from_file) | strongest
    for values in (from_aws, line.values):
        _drop_overridden_values(given, values.settings)
    model = given.get("model_id")
    if not (as_typed and model and model.origin == as_typed.origin):
        is_left_to_aws = aws_flags and (model is None or model.origin == "HF_MODEL_ID")
        as_typed = (model or SettingValue(str(folder), aws_flags[0].origin)) if is_left_to_aws else None
    if as_typed:
        given = vllm_defaults(as_typed, given) | given
    elif environment.tgi_origin:
        given.setdefault("tgi_compat", SettingValue("true", f"implied by {environment.tgi_origin}"))
    if line.is_for_tgi:
        _adapt_to_tgi(given, line)
    _refuse_other_engines(given)
    if "quantize" in given and given["quantize"].value.lower() == "none":
        del given["quantize"]
    about_task = _resolve_task(given)

    fixed = {"folder": folder, "folder_name": line.folder_name, "on_sagemaker": environment.on_sagemaker}
    settings = _validated(given, fixed)
    unknown = {key: item for key, item in given.items() if key not in OWN_KEYS and key not in option_kinds()}
    origins = {key: item.origin for key, item in given.items() if key not in unknown}
    warnings = _warnings(unknown, [from_aws, line.values]) + _open_updates_warning(settings, environment)
    return LoadedSettings(settings, origins, about_task + warnings)


def _properties_at(model: SettingValue, read_remote: ReadRemote | None) -> Given:
    """A model's own properties, which count as DJL counts those in HF_MODEL_ID."""
    is_remote = model.value.startswith("s3://")
    data = read_remote(model.value) if is_remote and read_remote else read_properties_file(Path(model.value))
    return _keyed(data, f"{FILE_NAME} in {model.origin}")


def _drop_overridden_values(given: Given, from_flags: Given) -> None:
    """A flag's further values go with its first, or a key that has been replaced would still be valid."""
    for key, others in FURTHER_VALUES.items():
        is_of_one_flag = {key, others} <= from_flags.keys() and from_flags[key].origin == from_flags[
            others
        ].origin
        if is_of_one_flag and given[key] != from_flags[key] and given.get(others) == from_flags[others]:
            del given[others]


def _adapt_to_tgi(given: Given, line: Reading) -> None:
    given.setdefault("tgi_compat", SettingValue("true", "implied by TGI's flags"))
    for key in ("master_addr", "master_port"):
        # TGI's are for the shards of one machine, and vLLM's for several nodes.
        if key in line.values.settings and "nnodes" not in given:
            line.values.ignored.append(given.pop(key).origin)


def _validated(given: Given, fixed: Mapping[str, object]) -> Settings:
    own = {key: item.value for key, item in given.items() if key in OWN_KEYS}
    engine = {key: item.value for key, item in given.items() if key not in own and key in option_kinds()}
    for key, value in engine.items():
        try:
            parse_option(key, value)
        except ValueError as error:
            raise _bad_value(key, given[key], str(error)) from None
    try:
        return Settings.model_validate({**fixed, "engine_options": engine, **own})
    except ValidationError as error:
        fault = error.errors()[0]
        reason = fault["msg"].removeprefix("Value error, ")
        if not fault["loc"]:
            raise SettingsError(f"{reason}.") from None
        raise _bad_value(str(fault["loc"][0]), given[str(fault["loc"][0])], reason) from None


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


def _keyed(data: bytes | None, origin: str) -> Given:
    """Keys without their prefix. Where a name is given several ways, `option.` wins."""
    properties = parse_properties(data or b"")
    in_order = sorted(properties.items(), key=lambda pair: pair[0].startswith("option."))
    return {setting_name(key): SettingValue(value, origin) for key, value in in_order if value}


def setting_name(key: str) -> str:
    """A key of the properties file without its prefix, such as `max_loras` for `option.max-loras`."""
    return key.removeprefix("option.").removeprefix("serving.").replace("-", "_")


def _resolve_aliases(given: Given) -> Given:
    resolved = {key: item for key, item in given.items() if key not in ALIASES}
    for alias, key in ALIASES.items():
        if alias in given and resolved.setdefault(key, given[alias]).value != given[alias].value:
            raise SettingsError(
                f"option.{alias}={safe_repr(given[alias].value)} ({given[alias].origin}) conflicts with "
                f"option.{key}={safe_repr(resolved[key].value)} ({resolved[key].origin}). "
                "They are one setting: remove one."
            )
    return resolved


def _resolve_task(given: Given) -> list[str]:
    """Gives `task` its own name, or that of vLLM's `convert`. Returns a warning if it names no task."""
    item = given.pop("task", None) or given.get("convert")
    if item and (task := task_named(item.value)):
        given["task"] = SettingValue(task, item.origin)
    elif item and item.value.lower() not in ("auto", "none"):
        # No error, as DJL has many more tasks, such as `conversational`, that mean generation here.
        return [
            f"The task {safe_repr(item.value)} ({item.origin}) is none of {', '.join(Task)}, so the model's "
            "own is served."
        ]
    return []


def _refuse_other_engines(given: Given) -> None:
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


def _open_updates_warning(settings: Settings, environment: Environment) -> list[str]:
    if environment.allows_updates is not False or settings.admin_key:
        return []
    return [
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING turns nothing off here: whoever may call the model may load and "
        "unload adapters. Set option.admin_key."
    ]


def _warnings(unknown: Given, from_flags: Sequence[FlagValues]) -> list[str]:
    warnings = [warning for values in from_flags for warning in values.warnings]
    ignored = [flag for values in from_flags for flag in values.ignored]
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
