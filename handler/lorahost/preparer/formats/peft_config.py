"""adapter_config.json as PEFT writes it. A field is implemented, known to be harmless, or refused."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from lorahost.errors import AdapterRefused, describe_invalid, safe_repr
from lorahost.preparer.convert.parsed_adapter import Initialisation

Number = Annotated[float, Field(allow_inf_nan=False)]
LoraRank = Annotated[int, Field(gt=0, lt=2**31)]
Selection = str | list[str] | None

_MERGE = "Merge the adapter into the model and serve that"
_CONVERT = (
    "Save it with save_pretrained(..., path_initial_model_for_weight_conversion=...), which makes it a "
    "plain LoRA"
)
# Descriptions, and settings of training or initialisation that leave no trace in the forward pass.
_HARMLESS = frozenset({
    "auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "task_type",
    "lora_dropout", "fan_in_fan_out", "merge_weights", "runtime_config", "megatron_core", "qalora_group_size",
    "loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "feedforward_modules",
    "target_r", "tinit", "tfinal", "deltaT", "beta1", "beta2", "orth_reg_weight", "total_step",
})  # fmt: skip
_UNSUPPORTED = {
    "alora_invocation_tokens": "Activated LoRA applies to part of a sequence only. Train a plain LoRA",
    "arrow_config": "Arrow routes between several adapters. Register each of them by itself",
    "layer_replication": f"It adds layers to the model. {_MERGE}",
    "use_bdlora": f"Block-diagonal LoRA is not implemented. {_MERGE}",
    "use_qalora": f"QA-LoRA pools each layer's input. {_MERGE}",
    "enable_lora": f"PEFT itself has dropped this way of adapting part of a matrix. {_MERGE}",
    "alpha": 'PEFT ignores it and reads "lora_alpha". Rename it',
    "rank": 'PEFT ignores it and reads "r". Rename it',
    "dropout": 'PEFT ignores it and reads "lora_dropout". Rename it',
}
# Initialisations that leave the base's weights alone, and the two whose change can be rebuilt.
_INITIALISATIONS = ("gaussian", "eva", "orthogonal", "mica", "nora", "pissa", "olora")


class PeftConfig(BaseModel):
    """The fields of adapter_config.json that lorahost implements, with PEFT's defaults."""

    model_config = ConfigDict(frozen=True)

    peft_type: Literal["LORA", "ADALORA", "IA3"]
    target_modules: Selection = None
    exclude_modules: Selection = None
    target_parameters: list[str] = []
    layers_to_transform: int | list[int] | None = None
    layers_pattern: Selection = None
    r: LoraRank = 8
    init_r: LoraRank = 12
    lora_alpha: Number = 8
    # AdaLoRA keeps masks of the surviving ranks here.
    rank_pattern: dict[str, LoraRank | list[bool]] = {}
    alpha_pattern: dict[str, Number] = {}
    use_rslora: bool = False
    use_dora: bool = False
    init_lora_weights: bool | str = True
    init_ia3_weights: bool = True
    bias: Literal["none", "all", "lora_only"] = "none"
    lora_bias: bool = False
    modules_to_save: list[str] = []
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] | None = None
    ensure_weight_tying: bool = False

    @property
    def initialisation(self) -> Initialisation | None:
        name = str(self.init_lora_weights).lower() if self.peft_type == "LORA" else ""
        return "pissa" if name == "pissa" else "olora" if name == "olora" else None

    @property
    def kind(self) -> str:
        if self.peft_type != "LORA":
            return {"ADALORA": "AdaLoRA", "IA3": "IA3"}[self.peft_type]
        return ("DoRA" if self.use_dora else "LoRA") + (" with rsLoRA scaling" if self.use_rslora else "")


def parse_config(fields: dict[str, Any]) -> PeftConfig:
    _check_kind(fields)
    for name, value in fields.items():
        if value and name not in PeftConfig.model_fields and name not in _HARMLESS:
            reason = _UNSUPPORTED.get(
                name,
                f"Its meaning is not implemented. {_MERGE}, or remove the field if only training reads it",
            )
            raise AdapterRefused(
                f"adapter_config.json sets {safe_repr(name)} to {safe_repr(value, 60)}. {reason}."
            )
    given = {name: value for name, value in fields.items() if value is not None}
    if "init_lora_weights" in fields:
        # For PEFT, null is one more way to say false.
        given.setdefault("init_lora_weights", False)
    try:
        config = PeftConfig.model_validate(given)
    except ValidationError as error:
        raise AdapterRefused(f"adapter_config.json: {describe_invalid(error)}. Correct the field.") from None
    _check_initialisation(config.init_lora_weights)
    if config.use_dora and (config.lora_bias or config.peft_type != "LORA"):
        raise AdapterRefused(
            "adapter_config.json sets use_dora beside lora_bias or another peft_type than LORA, which "
            "PEFT does not run either. Restore the config that training saved."
        )
    return config


def _check_kind(fields: dict[str, Any]) -> None:
    kind = fields.get("peft_type")
    if kind is None:
        renames = [name for name in ("alpha", "rank", "dropout") if name in fields]
        raise AdapterRefused(
            "adapter_config.json has no peft_type, so PEFT did not write it. Use the file that training "
            'saved, or add "peft_type": "LORA"'
            + (
                f" and give {', '.join(renames)} PEFT's names (lora_alpha, r, lora_dropout)."
                if renames
                else "."
            )
        )
    if kind not in ("LORA", "ADALORA", "IA3"):
        raise AdapterRefused(
            f"Its peft_type is {safe_repr(kind)}, and only LORA, ADALORA and IA3 are served. Train one of "
            "those, or merge the adapter into the model if its kind allows that."
        )


def _check_initialisation(name: bool | str) -> None:
    if isinstance(name, bool) or name.lower() in _INITIALISATIONS:
        return
    if name.startswith("pissa_niter"):
        reason = f"That decomposition is randomised, so the base it left cannot be rebuilt. {_CONVERT}"
    elif name == "loftq":
        reason = (
            "LoftQ changes the base's weights. Serve the base that LoftQ saved, and set the field to true"
        )
    elif name.startswith(("corda", "astra", "lora_ga")):
        reason = f"It changes the base's weights by way of training data. {_CONVERT}"
    else:
        reason = "Its effect on the base's weights is unknown. If it has none, set the field to true"
    raise AdapterRefused(f"adapter_config.json sets init_lora_weights to {safe_repr(name)}. {reason}.")
