"""sentence-transformers' files at the top of a model's folder: its modules, prompts and input options."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, StringConstraints

from lorahost.checkpoint.model_task import MODULES_FILE
from lorahost.checkpoint.pooling.backbone import Backbone
from lorahost.checkpoint.pooling.config_files import read_config, read_value, validated
from lorahost.checkpoint.pooling.file_names import MAX_MODULES, MODEL_FILE, TRANSFORMER_FILES
from lorahost.errors import CheckpointError, safe_repr

MAX_PROMPTS = 256
MAX_PROMPT_LENGTH = 8192

_PromptName = Annotated[str, StringConstraints(max_length=256)]
_Prompt = Annotated[str, StringConstraints(max_length=MAX_PROMPT_LENGTH)]
# Options of the Transformer module, and of what it loads, that leave the numbers as they are.
_HARMLESS = frozenset({
    "unpad_inputs", "module_output_name", "backend", "trust_remote_code", "dtype", "torch_dtype",
    "attn_implementation", "device_map", "padding_side", "use_fast", "use_cache", "model_max_length",
})  # fmt: skip
_LOADING_OPTIONS = (
    "model_args", "model_kwargs", "config_args", "config_kwargs", "tokenizer_args", "processor_kwargs",
)  # fmt: skip
_OUTPUTS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits"}
# transformers writes 1e30 for a tokenizer with no limit.
_NO_LIMIT = 2**31


class Module(BaseModel):
    """One entry of modules.json."""

    type: str
    path: str

    @property
    def kind(self) -> str:
        """A class of the library by its bare name, as they have moved between releases. Any other in full."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _ModelConfig(BaseModel):
    """config_sentence_transformers.json."""

    model_type: str = "SentenceTransformer"
    prompts: Annotated[dict[_PromptName, _Prompt | None], Field(max_length=MAX_PROMPTS)] | None = None
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None
    activation_fn: str | None = None


class _TokenizerConfig(BaseModel):
    """The limit in tokenizer_config.json, or in the options that a tokenizer is loaded with."""

    model_max_length: Annotated[float, Field(ge=1)] | None = None

    @property
    def limit(self) -> int | None:
        length = self.model_max_length
        return int(length) if length and length < _NO_LIMIT else None


class _TransformerConfig(BaseModel):
    """sentence_bert_config.json."""

    model_config = ConfigDict(extra="allow")

    transformer_task: str = "feature-extraction"
    modality_config: dict[str, dict[str, Any]] | None = None
    max_seq_length: Annotated[int, Field(gt=0, lt=_NO_LIMIT)] | None = None
    do_lower_case: bool | None = None


@dataclass(frozen=True)
class SentenceConfig:
    """A folder that sentence-transformers saved."""

    folder: Path
    modules: list[Module]
    model: _ModelConfig

    @property
    def is_cross_encoder(self) -> bool:
        return self.model.model_type == "CrossEncoder"

    def input_fields(self, backbone: Backbone) -> dict[str, Any]:
        """The fields of a `PoolerConfig` that say how text becomes tokens."""
        prompts = {name: text or "" for name, text in (self.model.prompts or {}).items()}
        prompts = prompts if self.is_cross_encoder else default_prompts() | prompts
        default = self.model.default_prompt_name
        if default is not None and default not in prompts:
            raise CheckpointError(
                f"default_prompt_name in {MODEL_FILE} is {safe_repr(default)}, which is not among its "
                "prompts. Correct it."
            )
        name, transformer = self._transformer()
        extra = transformer.model_extra or {}
        loading = extra.get("tokenizer_args") or extra.get("processor_kwargs") or {}
        limit = validated(loading, _TokenizerConfig, name).limit or transformer.max_seq_length
        return {
            "max_tokens": limit or tokenizer_limit(self.folder, backbone),
            "lower_case": bool(transformer.do_lower_case),
            "prompts": dict(sorted(prompts.items())),
            "default_prompt": default,
        }

    @property
    def uses_transformers_head(self) -> bool:
        return self._transformer()[1].transformer_task == "sequence-classification"

    def _transformer(self) -> tuple[str, _TransformerConfig]:
        name = next((one for one in TRANSFORMER_FILES if read_value(self.folder, one)), TRANSFORMER_FILES[0])
        config = read_config(self.folder, name, _TransformerConfig)
        _check_transformer(config, name)
        return name, config


def read_sentence_config(folder: Path) -> SentenceConfig | None:
    """None without modules.json, as sentence-transformers then reads none of its other files."""
    if not (folder / MODULES_FILE).exists():
        return None
    model = read_config(folder, MODEL_FILE, _ModelConfig)
    if model.model_type not in ("SentenceTransformer", "CrossEncoder"):
        raise CheckpointError(
            f"{MODEL_FILE} says that it is a {safe_repr(model.model_type)}. Only a SentenceTransformer and a "
            "CrossEncoder are served: one dense vector, or one set of scores, for each input."
        )
    modules = read_config(folder, MODULES_FILE, list[Module])
    if len(modules) > MAX_MODULES:
        raise CheckpointError(f"{MODULES_FILE} lists more than {MAX_MODULES} modules. Save it with fewer.")
    if not modules or modules[0].kind != "Transformer" or modules[0].path not in ("", "."):
        first = f"{safe_repr(modules[0].kind)} in {safe_repr(modules[0].path)}" if modules else "nothing"
        raise CheckpointError(
            f"{MODULES_FILE} starts with {first}. Only a Transformer at the top of the folder is served. "
            "Use a model with one, saved by a current sentence-transformers."
        )
    return SentenceConfig(folder, modules[1:], model)


def default_prompts() -> dict[str, str]:
    """Every SentenceTransformer knows these two names."""
    return {"document": "", "query": ""}


def tokenizer_limit(folder: Path, backbone: Backbone) -> int | None:
    """The length that the folder's tokenizer cuts inputs to, or else the base's, within the model's own."""
    name = "tokenizer_config.json"
    limit = read_config(folder if (folder / name).exists() else backbone.folder, name, _TokenizerConfig).limit
    return min(filter(None, (limit, backbone.max_positions)), default=None)


def activation_named(path: str | None) -> Literal["identity", "sigmoid", "softmax"] | None:
    """A CrossEncoder's activation, from the name of its class."""
    match path and (torch_class(path) or path):
        case None | "":
            return None
        case "Identity":
            return "identity"
        case "Sigmoid":
            return "sigmoid"
        case "Softmax":
            return "softmax"
    raise CheckpointError(
        f"The CrossEncoder's activation is {safe_repr(path)}, and only torch's Identity, Sigmoid and Softmax "
        "are served. Save it with one of those."
    )


def torch_class(path: str) -> str | None:
    """The bare name of one of torch's layers, such as `Tanh`, from its full one."""
    return path.rpartition(".")[2] if path.startswith("torch.nn.") else None


def _check_transformer(config: _TransformerConfig, name: str) -> None:
    output = _OUTPUTS.get(config.transformer_task)
    if output is None:
        raise CheckpointError(
            f"transformer_task in {name} is {safe_repr(config.transformer_task)}, and only "
            f"{' and '.join(_OUTPUTS)} are served. Convert a reranker that scores by a token's logit to a "
            "sequence classifier."
        )
    modalities = config.modality_config or {"text": {"method": "forward", "method_output_name": output}}
    if "message" in modalities:
        raise CheckpointError(
            f"modality_config in {name} has `message`, so its inputs go through a chat template, which is "
            "not implemented. Remove that entry and send text that is already templated, or train with a "
            "tokenizer that has no chat template."
        )
    text = modalities.get("text", {})
    if (text.get("method"), text.get("method_output_name")) != ("forward", output):
        raise CheckpointError(
            f"modality_config in {name} takes {safe_repr(text)} for text, and only the `{output}` of "
            "`forward` is served. Use a model that pools those."
        )
    for key, value in (config.model_extra or {}).items():
        options = value if key in _LOADING_OPTIONS and isinstance(value, dict) else {key: value or None}
        if unknown := [one for one in options if one not in _HARMLESS and options[one] is not None]:
            raise CheckpointError(
                f"{name} sets {safe_repr(unknown[0])}, whose effect is not implemented. Save the model "
                "without it."
            )
