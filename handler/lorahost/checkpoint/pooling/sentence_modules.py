"""The modules that follow sentence-transformers' Transformer: Pooling, Dense, LayerNorm and Normalize."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from lorahost.checkpoint.model_task import MODULES_FILE
from lorahost.checkpoint.pooling.config_files import read_config
from lorahost.checkpoint.pooling.file_names import CONFIG_FILE, MODULE_WEIGHTS
from lorahost.checkpoint.pooling.pooler import LayerKind, PoolerLayer, PoolingMode
from lorahost.checkpoint.pooling.sentence_config import Module, SentenceConfig, torch_class
from lorahost.checkpoint.pooling.stack import LayerStack
from lorahost.errors import CheckpointError, safe_repr

if TYPE_CHECKING:
    from torch import Tensor

# Reads a file of weights. An adapter's is not trusted as the base's is.
WeightsReader = Callable[[Path], Mapping[str, "Tensor"]]

_VECTOR = "sentence_embedding"
# The older spelling has a flag for each mode, and joins them in this order.
_FLAGS: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str | None, LayerKind | None] = {
    "Identity": None, "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu", "SiLU": "silu", "Sigmoid": "sigmoid",
}  # fmt: skip


class _Pooling(BaseModel):
    """The config of a Pooling module, in either spelling."""

    model_config = ConfigDict(extra="allow")

    size: int = Field(validation_alias=AliasChoices("embedding_dimension", "word_embedding_dimension"))
    pooling_mode: PoolingMode | Annotated[tuple[PoolingMode, ...], Field(min_length=1, max_length=6)] = "mean"
    include_prompt: bool = True

    @property
    def modes(self) -> tuple[PoolingMode, ...]:
        flagged = tuple(mode for flag, mode in _FLAGS.items() if (self.model_extra or {}).get(flag))
        if flagged and "pooling_mode" not in self.model_fields_set:
            return flagged
        return (self.pooling_mode,) if isinstance(self.pooling_mode, str) else self.pooling_mode


class _Layer(BaseModel):
    """The config of a Dense module. LayerNorm and Normalize have at most its first two fields."""

    module_input_name: str = _VECTOR
    module_output_name: str | None = None
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


def read_modules(
    sentence: SentenceConfig, hidden_size: int, read_weights: WeightsReader
) -> tuple[LayerStack, dict[str, Any]]:
    """The layers, and the other fields of a `PoolerConfig` that the modules give."""
    modules = [module for module in sentence.modules if module.kind != "Dropout"]
    for number, module in enumerate(modules):
        _check_module(module, is_first=number == 0)
    if not modules:
        raise CheckpointError(f"{MODULES_FILE} lists no Pooling module. Save the model with one.")
    pooling = _read_pooling(sentence.folder, modules[0], hidden_size)
    stack, output = LayerStack(pooling.modes, hidden_size), _VECTOR
    for module in modules[1:]:
        output = _add_module(stack, sentence.folder, module, output, read_weights)
    if output != (wanted := "scores" if sentence.is_cross_encoder else _VECTOR):
        raise CheckpointError(
            f"The last module in {MODULES_FILE} gives {safe_repr(output)}, where `{wanted}` is needed. Only "
            "modules that follow one another are served."
        )
    return stack, {"include_prompt": pooling.include_prompt}


def _check_module(module: Module, *, is_first: bool) -> None:
    if module.kind not in (("Pooling",) if is_first else ("Dense", "LayerNorm", "Normalize")):
        raise CheckpointError(
            f"{MODULES_FILE} lists the module {safe_repr(module.kind)}, which is not implemented there. Use "
            "a Transformer, then Pooling, then any of Dense, LayerNorm, Normalize and Dropout."
        )
    # The name of one folder, which cannot lead out of the model's own.
    if not re.fullmatch(r"\w[\w .-]{0,99}", module.path, re.ASCII):
        raise CheckpointError(
            f"{MODULES_FILE} puts {module.kind} in {safe_repr(module.path)}. Put it in a folder beside that "
            "file, with a plain name such as 1_Pooling."
        )


def _required(folder: Path, module: Module, *files: str) -> str:
    """The first of the module's files that is there."""
    for name in (f"{module.path}/{file}" for file in files):
        if (folder / name).is_file():
            return name
    raise CheckpointError(
        f"{MODULES_FILE} lists {module.kind}, but {module.path}/{files[0]} is missing. Copy the whole "
        "folder, with the folders in it."
    )


def _read_pooling(folder: Path, module: Module, hidden_size: int) -> _Pooling:
    name = _required(folder, module, CONFIG_FILE)
    pooling = read_config(folder, name, _Pooling)
    if unknown := (pooling.model_extra or {}).keys() - _FLAGS.keys() - {"word_embedding_dimension"}:
        raise CheckpointError(
            f"{name} sets {safe_repr(min(unknown))}, whose effect is not implemented. Save the model "
            "without it."
        )
    if pooling.size != hidden_size:
        raise CheckpointError(
            f"{name} is for hidden states of size {safe_repr(pooling.size)}, and this model's have "
            f"{hidden_size}. Use the files that were saved with this base model."
        )
    return pooling


def _add_module(
    stack: LayerStack, folder: Path, module: Module, given: str, read_weights: WeightsReader
) -> str:
    """Adds the module's layers. `given` names the value that they get, and the result the one they give."""
    name = f"{module.path}/{CONFIG_FILE}"
    config = read_config(
        folder, _required(folder, module, CONFIG_FILE) if module.kind == "Dense" else name, _Layer
    )
    if config.module_input_name != given:
        raise CheckpointError(
            f"{name} reads {safe_repr(config.module_input_name)}, and the module before it gives "
            f"{safe_repr(given)}. Only modules that follow one another are served."
        )
    if module.kind == "Normalize":
        stack.add(PoolerLayer(kind="normalize"))
    elif module.kind == "LayerNorm":
        tensors = _tensors(folder, module, ["norm.weight", "norm.bias"], read_weights)
        stack.add(PoolerLayer(kind="layer_norm"), module.path, *tensors)
    else:
        activation = _activation(config, name)
        keys = ["linear.weight", "linear.bias"] if config.bias else ["linear.weight"]
        stack.add(PoolerLayer(kind="linear"), module.path, *_tensors(folder, module, keys, read_weights))
        if activation:
            stack.add(PoolerLayer(kind=activation))
    return config.module_output_name or given


def _activation(config: _Layer, name: str) -> LayerKind | None:
    if config.use_residual:
        raise CheckpointError(f"{name} sets use_residual, which is not implemented. Train without it.")
    if (known := torch_class(config.activation_function)) not in _ACTIVATIONS:
        raise CheckpointError(
            f"activation_function in {name} is {safe_repr(config.activation_function)}, and only torch's "
            f"{', '.join(map(str, _ACTIVATIONS))} are served. Train with one of those."
        )
    return _ACTIVATIONS[known]


def _tensors(folder: Path, module: Module, keys: list[str], read_weights: WeightsReader) -> list["Tensor"]:
    name = _required(folder, module, *MODULE_WEIGHTS)
    tensors = read_weights(folder / name)
    if tensors.keys() != set(keys):
        raise CheckpointError(
            f"{name} holds {safe_repr(sorted(tensors))}, and by its config it must hold {keys}. Save the "
            "model again."
        )
    return [tensors[key] for key in keys]
