"""What the bodies of all formats share: how they are read, and the types of their inputs."""

from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from lorahost.engine.interface import PoolingInput
from lorahost.errors import EmptyInput, InvalidRequest, describe_invalid, safe_repr
from lorahost.settings import Settings
from lorahost.text import Json

# `adapter_selection` reads these, in the body and in its `parameters`.
_NAMING_FIELDS = ("model", "adapters", "merged_adapters", "user")
_NAMING_PARAMETERS = ("adapter_id", "adapter_source", "merged_adapters")
_MOST_FIELDS = 256


def given_fields(body: Json) -> Json:
    """The body's fields and its `parameters` as one, without those that are null or name the adapter."""
    parameters = body.get("parameters")
    if not isinstance(parameters, dict | None):
        raise InvalidRequest("`parameters` must be an object.")
    # Before any is read, as a body can hold millions.
    if len(body) + len(parameters or ()) > _MOST_FIELDS:
        raise InvalidRequest(f"The body has more than {_MOST_FIELDS} fields. Remove those that are not read.")
    if body.get("stream") not in (None, False):
        raise InvalidRequest("Embeddings and scores are not streamed. Remove `stream`.")
    fields = _without(body, (*_NAMING_FIELDS, "parameters", "stream"))
    inner = _without(parameters or {}, _NAMING_PARAMETERS)
    if twice := fields.keys() & inner.keys():
        raise InvalidRequest(f"{safe_repr(min(twice))} is in the body and in `parameters`. Give it once.")
    return fields | inner


def _without(fields: Json, names: tuple[str, ...]) -> Json:
    return {name: value for name, value in fields.items() if value is not None and name not in names}


class PoolingBody(BaseModel, strict=True, defer_build=True):
    """A body whose every field is honoured. Its validator is built on first use, to keep start-up short."""

    @classmethod
    def read(cls, body: Json, settings: Settings) -> Self:
        fields = given_fields(body)
        if unknown := fields.keys() - cls.model_fields.keys():
            raise InvalidRequest(
                f"{safe_repr(min(unknown))} is not supported here. Remove it. This body takes "
                f"{', '.join(sorted(cls.model_fields))}."
            )
        try:
            return cls.model_validate(fields, context=settings)
        except ValidationError as error:
            raise InvalidRequest(f"{describe_invalid(error)}.") from None


def batch_of(expected: str) -> WrapValidator:
    """For a field of inputs: counts them before it reads any, and gives one reason for a wrong shape."""

    def validate(value: Any, read: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        settings = info.context
        assert isinstance(settings, Settings), "`PoolingBody.read` passes them"
        if value == []:
            raise EmptyInput(f"`{info.field_name}` is empty. Send at least one input.")
        # A list of numbers is the token ids of one input.
        if isinstance(value, list) and type(value[0]) is not int and len(value) > settings.max_choices:
            raise InvalidRequest(
                f"`{info.field_name}` has {len(value):,} inputs, and option.max_choices="
                f"{settings.max_choices} is the most for one request. Split it, or raise that option."
            )
        try:
            return read(value)
        except ValidationError:
            raise ValueError(f"must be {expected}") from None

    return WrapValidator(validate)


Strings = Annotated[list[str], Field(fail_fast=True)]
TokenIds = Annotated[list[int], Field(fail_fast=True)]
Texts = Annotated[Strings, batch_of("a list of strings")]
TextOrTexts = Annotated[str | Strings, batch_of("a string, or a list of strings")]
TextsOrTokens = Annotated[
    str | Annotated[list[str | TokenIds], Field(fail_fast=True)] | TokenIds,
    Field(union_mode="left_to_right"),
    batch_of("a string, a list of token ids, or a list of either"),
]


def listed(given: TextOrTexts) -> list[str]:
    return [given] if isinstance(given, str) else given


def inputs_of(given: Any) -> list[PoolingInput]:
    """The inputs in a value of `TextsOrTokens`."""
    return [given] if isinstance(given, str) or isinstance(given[0], int) else given
