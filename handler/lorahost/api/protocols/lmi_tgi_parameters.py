"""The `parameters` of LMI, TGI and LoRAX. One that cannot be honoured is refused, never ignored."""

import difflib
import secrets
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError, field_validator

from lorahost.engine.interface import GenerationParams
from lorahost.errors import InvalidRequest, describe_invalid, safe_repr
from lorahost.settings import Settings

LONGEST_STOP = 1024
_Count = Annotated[int, Field(gt=0, lt=2**31)]
_Id = Annotated[int, Field(ge=0, lt=2**31)]
_Phrase = Annotated[str, StringConstraints(min_length=1, max_length=LONGEST_STOP)]

_ALIASES = {
    "stop_sequences": "stop",
    "max_tokens": "max_new_tokens",
    "min_new_tokens": "min_tokens",
    "ignore_eos_token": "ignore_eos",
    "truncate_prompt_tokens": "truncate",
    "n": "best_of",
    "logprobs": "top_n_tokens",
    "return_k_alternatives": "top_n_tokens",
    "response_format": "grammar",
}
# Known to these protocols, with the value that asks for nothing.
_NOT_IMPLEMENTED = {
    "typical_p": 1,
    "watermark": False,
    "num_beams": 1,
    "api_token": None,
}
_SELECT_THE_ADAPTER = ("adapter_id", "adapter_source", "merged_adapters")
_TURN_SAMPLING_ON = ("temperature", "top_p", "top_k", "min_p")
_PASSED_ON = {
    *_TURN_SAMPLING_ON,
    *("repetition_penalty", "frequency_penalty", "presence_penalty", "min_tokens", "ignore_eos"),
    *("stop_token_ids", "allowed_token_ids", "logit_bias", "bad_words"),
}


class Parameters(BaseModel):
    """The `parameters` object of a request, validated and under one name each."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    max_new_tokens: _Count | None = None
    min_tokens: _Id | None = None
    do_sample: bool | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=1e-6, le=1e6)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**64)] | None = None
    best_of: _Count = 1
    stop: list[_Phrase] = []
    stop_token_ids: list[_Id] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool = False
    allowed_token_ids: list[_Id] | None = None
    logit_bias: dict[_Id, Annotated[float, Field(ge=-100, le=100)]] | None = None
    bad_words: list[_Phrase] | None = None
    grammar: dict[str, Any] | None = None
    truncate: _Count | None = None
    skip_special_tokens: bool = True
    return_full_text: bool = False
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: _Id = 0

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @classmethod
    def read(cls, given: object) -> Self:
        if not isinstance(given, dict | None):
            raise InvalidRequest("`parameters` must be an object.")
        values: dict[str, Any] = {}
        for name, value in (given or {}).items():
            key = _ALIASES.get(name, name)
            if (
                value is None
                or value == []
                or name in _SELECT_THE_ADAPTER
                or _NOT_IMPLEMENTED.get(name) == value
            ):
                continue
            if key not in cls.model_fields:
                raise _unknown(name, [*cls.model_fields, *_ALIASES, *_SELECT_THE_ADAPTER])
            if values.setdefault(key, value) != value:
                raise InvalidRequest(f"`{name}` is given under two names, with different values. Remove one.")
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InvalidRequest(f"parameters.{describe_invalid(error)}") from None

    def check_as_tgi(self, *, zero_is_greedy: bool) -> None:
        if self.temperature == 0 and not zero_is_greedy:
            raise InvalidRequest("`temperature` must be strictly positive. Leave it out for greedy decoding.")
        if self.top_p == 1:
            raise InvalidRequest("`top_p` must be > 0.0 and < 1.0. Leave it out to keep every token.")
        if self.top_k is not None and self.top_k <= 0:
            raise InvalidRequest("`top_k` must be strictly positive. Leave it out to keep every token.")

    def samples(self, *, tgi: bool) -> bool:
        # TGI's clients send do_sample=false beside a temperature, and TGI samples. DJL would not.
        if self.temperature == 0 or (self.do_sample is False and not tgi):
            return False
        return bool(self.do_sample) or any(getattr(self, name) is not None for name in _TURN_SAMPLING_ON)

    def generation_params(self, settings: Settings, *, tgi: bool, streamed: bool) -> list[GenerationParams]:
        """How to generate each of the `best_of` sequences."""
        samples = self.samples(tgi=tgi)
        self._check_limits(settings, samples=samples, streamed=streamed)
        sampling = self.model_dump(include=_PASSED_ON, exclude_none=True) | (
            {} if samples else {"temperature": 0}
        )
        seed = secrets.randbits(48) if self.seed is None and self.details else self.seed
        # vLLM keeps seeds in signed 64-bit arrays.
        seeds = [
            {"seed": (seed + n) % 2**63} if samples and seed is not None else {} for n in range(self.best_of)
        ]
        return [
            GenerationParams(
                sampling | own_seed,
                max_new_tokens=self.max_new_tokens or (None if tgi else 30),
                structured_output=_structured_output(self.grammar) if self.grammar else None,
                stop=self.stop,
                keep_stop=tgi if self.include_stop_str_in_output is None else self.include_stop_str_in_output,
                keep_special=not self.skip_special_tokens,
                logprobs=streamed or self.details or self.best_of > 1,
                top_logprobs=self.top_n_tokens,
                prompt_logprobs=self.decoder_input_details and self.details,
                repeats_prompt=number > 0,
            )
            for number, own_seed in enumerate(seeds)
        ]

    def _check_limits(self, settings: Settings, *, samples: bool, streamed: bool) -> None:
        if len(self.stop) > settings.max_stop_sequences:
            raise InvalidRequest(
                f"`stop` may hold option.max_stop_sequences={settings.max_stop_sequences} at most."
            )
        if self.best_of > settings.max_best_of:
            raise InvalidRequest(f"`best_of` may be option.max_best_of={settings.max_best_of} at most.")
        if self.best_of > 1 and (streamed or not samples):
            raise InvalidRequest("`best_of` above 1 needs do_sample=true, and cannot be streamed.")
        if self.decoder_input_details and streamed:
            raise InvalidRequest("`decoder_input_details` cannot be streamed. Remove one of the two.")


def _unknown(name: str, known: list[str]) -> InvalidRequest:
    if name in _NOT_IMPLEMENTED:
        return InvalidRequest(f"The parameter `{name}` is not supported by this server. Remove it.")
    nearest = difflib.get_close_matches(name[:80], known, n=1)
    return InvalidRequest(
        f"Unknown parameter {safe_repr(name)}. {f'Did you mean `{nearest[0]}`?' if nearest else 'Remove it.'}"
    )


def _structured_output(grammar: dict[str, Any]) -> dict[str, Any]:
    """vLLM's arguments for TGI's `grammar` or LoRAX's `response_format`."""
    kind, value = grammar.get("type"), grammar.get("value", grammar.get("schema"))
    if kind == "json_schema" and isinstance(value, dict):
        value = value.get("schema", value)
    if kind == "regex" and isinstance(value, str):
        return {"regex": value}
    if kind in ("json", "json_object", "json_schema") and isinstance(value, dict | str | None):
        return {"json": value} if value else {"json_object": True}
    raise InvalidRequest(
        '`grammar` must be {"type": "json", "value": SCHEMA} or {"type": "regex", "value": "..."}.'
    )
