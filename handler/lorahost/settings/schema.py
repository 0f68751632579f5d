"""The settings that lorahost itself acts on. docs/settings.md describes each."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    SecretStr,
    TypeAdapter,
    field_validator,
    model_validator,
)

from lorahost.adapter_features import Feature
from lorahost.tasks import Task

FAST_LOADER = "sagemaker_fast_model_loader"
LARGEST_RANK = 512
MOST_MERGE_PARTS = 64

Dtype = Literal["auto", "float32", "float16", "bfloat16"]

_BOOLEAN = TypeAdapter(bool)
_DTYPE_NAMES = {
    "fp32": "float32",
    "float": "float32",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
}


class NamedSource(NamedTuple):
    """One item of option.lora_adapters."""

    name: str
    src: str


def split_list(text: str) -> list[str]:
    """Items separated by commas, also when written as a JSON or Python list."""
    items = (item.strip().strip("\"'") for item in text.strip().strip("[]").split(","))
    return [item for item in items if item]


def exact_list(text: str) -> list[str]:
    """Like `split_list`, but the items of a JSON list of strings may hold commas and quotes."""
    items = _json_list(text)
    return items if items and all(isinstance(item, str) for item in items) else split_list(text)


def _json_list(text: str) -> list[Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(items := json.loads(text), list):
            return items
    return []


def dtype_name(value: object) -> object:
    return _DTYPE_NAMES.get(value.lower(), value.lower()) if isinstance(value, str) else value


def _lowered(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _listed(value: object) -> object:
    return split_list(value) if isinstance(value, str) else value


Lowered = BeforeValidator(_lowered)
Listed = BeforeValidator(_listed)
ExactlyListed = BeforeValidator(lambda value: exact_list(value) if isinstance(value, str) else value)
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Size = Annotated[ByteSize, Field(gt=0)]


class Settings(BaseModel):
    """Every effective setting. vLLM's own options are in `engine_options`, still as text."""

    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())

    folder: Path
    engine_options: dict[str, str] = {}

    model_id: str | None = None
    revision: str | None = None
    task: Task | None = None
    normalize: bool | None = None
    served_model_name: str = "lmi"
    other_model_names: Annotated[tuple[str, ...], ExactlyListed] = ()
    load_format: Annotated[str, Lowered] = "auto"
    chunks_uri: str | None = None
    dtype: Annotated[Dtype, BeforeValidator(dtype_name)] = "auto"
    quantize: Annotated[str | None, Lowered] = None
    tensor_parallel_degree: Annotated[PositiveInt | Literal["max"] | None, Lowered] = None
    pipeline_parallel_degree: PositiveInt | None = None
    headless: bool = False
    max_rolling_batch_size: PositiveInt | None = None
    trust_remote_code: bool = False
    model_loading_timeout: Seconds = 1200
    env: dict[str, SecretStr] = {}
    hf_token: SecretStr | None = None
    hf_token_secret: str | None = None
    cache_dir: Path | None = None
    compile_cache: str | None = None

    enable_lora: bool | None = None
    max_loras: PositiveInt = 4
    max_cpu_loras: PositiveInt | None = None
    max_lora_rank: Annotated[int, Field(ge=1, le=LARGEST_RANK)] | None = None
    max_expert_lora_rank: Annotated[int, Field(ge=0, le=LARGEST_RANK)] | None = None
    max_embedding_lora_rank: Annotated[int, Field(ge=0, le=LARGEST_RANK)] | None = None
    lora_target_modules: Annotated[tuple[str, ...] | None, Listed] = None
    lora_adapters: tuple[NamedSource, ...] = ()
    adapter_features: frozenset[Feature] | None = None
    max_vocabulary_adapters: PositiveInt = 1
    max_added_tokens: NonNegativeInt | None = None
    adapter_store: str | None = None
    adapter_registry: str | None = None
    max_adapter_versions: Annotated[int, Field(ge=1, le=100)] = 10
    adapter_refresh_interval: Seconds = 5
    adapter_sources: Annotated[tuple[str, ...] | None, Listed] = None
    adapter_cache_size: Size = ByteSize(20 * 2**30)
    max_adapter_size: Size = ByteSize(8 * 2**30)
    max_merge_parts: Annotated[int, Field(ge=0, le=MOST_MERGE_PARTS)] = 8
    merge_cache_size: Size | None = None
    trust_adapter_code: bool = False
    components_dir: Path = Path("/opt/ml/models")

    images: bool = False
    allowed_media_domains: Annotated[tuple[str, ...], Listed] = ()
    max_images: PositiveInt = 4
    max_image_size: Size = ByteSize(20 * 2**20)
    max_image_pixels: PositiveInt = 25_000_000

    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=1, le=65535)] = 8080
    output_formatter: Annotated[Literal["json", "jsonlines", "sse"], Lowered] = "json"
    tgi_compat: bool = False
    max_input_tokens: PositiveInt | None = None
    max_stop_sequences: PositiveInt = 32
    max_choices: PositiveInt = 128
    max_best_of: PositiveInt = 2
    max_request_size: Size = ByteSize(64 * 2**20)
    job_queue_size: PositiveInt = 1000
    max_requests_per_adapter: PositiveInt | None = None
    predict_timeout: Seconds = 240
    api_key: SecretStr | None = None
    other_api_keys: Annotated[tuple[Annotated[SecretStr, Field(min_length=1)], ...], ExactlyListed] = ()
    admin_key: SecretStr | None = None
    metrics_need_key: bool = True
    tenants: str | None = None
    usage_log: str | None = None
    log_format: Annotated[Literal["text", "json"], Lowered] = "text"
    endpoint_name: str | None = None
    batch_transform: bool = False
    on_sagemaker: bool = False
    # The folder as it was typed, where that is one more name of the base.
    folder_name: str | None = None

    @property
    def model_source(self) -> str:
        """Where the weights are. A relative folder is looked for inside the model folder first."""
        if self.model_id is None:
            return str(self.folder)
        inside = self.folder / self.model_id
        # Path.is_dir raises on a name that is too long, or a folder that may not be read.
        return str(inside) if "://" not in self.model_id and os.path.isdir(inside) else self.model_id

    @property
    def tenants_location(self) -> str | None:
        """Where the tenants file is. A relative path starts at the model folder."""
        location = (self.tenants or "").strip()
        if "://" in location:
            return location
        return str(self.folder / os.path.expanduser(location)) if location else None

    @property
    def takes_images(self) -> bool:
        """Whether the model's encoders are loaded."""
        return self.images or self.leaves_media_to_vllm

    @property
    def leaves_media_to_vllm(self) -> bool:
        """Whether vLLM's own option has turned media on, which then come under vLLM's limits, not ours."""
        text_only = self.engine_options.get("language_model_only", "true")
        return not (self.images or _BOOLEAN.validate_python(text_only))

    @property
    def host_slots(self) -> int:
        return self.max_cpu_loras or 4 * self.max_loras

    @property
    def merge_cache_bytes(self) -> int:
        return self.merge_cache_size or self.adapter_cache_size // 10

    @field_validator("adapter_features", mode="before")
    @classmethod
    def _features(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        names = split_list(value.lower())
        return list(Feature) if names == ["all"] else [] if names == ["none"] else names

    @field_validator("env", mode="before")
    @classmethod
    def _variables(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        pairs = [item.partition("=") for item in split_list(value)]
        if not all(name.strip() and equals for name, equals, _ in pairs) or "\0" in value:
            raise ValueError("write it as NAME=value,OTHER=value")
        return {name.strip(): text.strip() for name, _, text in pairs}

    @field_validator("lora_adapters", mode="before")
    @classmethod
    def _named_sources(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if (items := _json_list(value)) and all(isinstance(item, dict) for item in items):
            return [(item.get("name"), item.get("path")) for item in items]
        sources = []
        for item in split_list(value):
            if item.count("=") > 1 or item.count("@") > 1:
                raise ValueError(f"{item!r} must be written id[=path][@revision]")
            rest, at, revision = item.partition("@")
            name, _, path = (part.strip() for part in rest.partition("="))
            sources.append(NamedSource(name, path or f"{name}{at}{revision.strip()}"))
        return sources

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.host_slots < self.max_loras:
            raise ValueError(
                f"option.max_cpu_loras={self.max_cpu_loras} must be at least "
                f"option.max_loras={self.max_loras}"
            )
        for key in ("max_expert_lora_rank", "max_embedding_lora_rank"):
            if (getattr(self, key) or 0) > (self.max_lora_rank or LARGEST_RANK):
                raise ValueError(f"option.{key} cannot exceed option.max_lora_rank={self.max_lora_rank}")
        if self.other_api_keys and not self.api_key:
            raise ValueError("option.other_api_keys needs option.api_key, or no key would be asked for")
        if self.enable_lora is False:
            for key in ("lora_adapters", "adapter_store", "adapter_registry"):
                if getattr(self, key):
                    raise ValueError(f"option.{key} needs adapters: remove option.enable_lora=false")
        return self
