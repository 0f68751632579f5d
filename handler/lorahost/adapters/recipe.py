"""A recipe: which adapters to merge, and how. It has the fields of LoRAX's `merged_adapters`."""

from functools import lru_cache
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictFloat,
    StringConstraints,
    ValidationError,
    model_validator,
)

from lorahost.errors import DamagedIndex, InvalidRequest, describe_invalid
from lorahost.settings.schema import MOST_MERGE_PARTS

LARGEST_WEIGHT = 100
# A named merge's `src` is this and its recipe. A replica that knows no merges keeps `src` when it rewrites a
# record, and would drop a field of its own.
_SOURCE_PREFIX = "merge:"

_Lowered = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_Id = Annotated[str, StringConstraints(strict=True, min_length=1, max_length=512)]
_Weight = Annotated[StrictFloat, Field(ge=-LARGEST_WEIGHT, le=LARGEST_WEIGHT)]
Strategy = Literal["cat", "linear", "ties", "dare_linear", "dare_ties"]
SignMethod = Literal["total", "frequency"]


class Recipe(BaseModel):
    """The names of a merge's parts, their weights, and the strategy. The defaults are LoRAX's."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    ids: Annotated[tuple[_Id, ...], Field(min_length=1)]
    weights: tuple[_Weight, ...]
    merge_strategy: Annotated[Strategy, _Lowered] = "linear"
    density: Annotated[StrictFloat, Field(ge=0)] = 0.0
    majority_sign_method: Annotated[SignMethod, _Lowered] = "total"

    @model_validator(mode="after")
    def _one_weight_each(self) -> Self:
        if len(self.ids) != len(self.weights):
            raise ValueError(f"give one weight for each id, not {len(self.weights)} for {len(self.ids)}")
        return self

    @classmethod
    def read(cls, given: object) -> Self:
        """The recipe in a caller's JSON, where null stands for a default."""
        if not isinstance(given, dict):
            raise InvalidRequest('`merged_adapters` must be an object, as {"ids": [...], "weights": [...]}.')
        # Before validation, which would take long over a huge body.
        if any(
            len(one) > MOST_MERGE_PARTS for one in (given, *given.values()) if isinstance(one, list | dict)
        ):
            raise InvalidRequest(
                f"`merged_adapters` is too long. option.max_merge_parts is never above {MOST_MERGE_PARTS}."
            )
        try:
            return cls.model_validate({name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            raise InvalidRequest(f"`merged_adapters`: {describe_invalid(error)}.") from None

    @property
    def is_one_adapter(self) -> bool:
        """Whether it stands for its only part, unchanged. LoRAX ignores the weight of a single id."""
        return len(self.ids) == 1 and self.merge_strategy != "cat"

    @property
    def src(self) -> str:
        return _SOURCE_PREFIX + self.model_dump_json(exclude_defaults=True)


def recipe_json(src: str) -> str | None:
    """The text of the recipe that a `src` holds, if it is a merge's."""
    return src.removeprefix(_SOURCE_PREFIX) if src.startswith(_SOURCE_PREFIX + "{") else None


@lru_cache(maxsize=4096)
def stored_recipe(text: str) -> Recipe:
    try:
        return Recipe.model_validate_json(text)
    except ValidationError as error:
        raise DamagedIndex(
            f"The adapter registry has a recipe that cannot be read ({describe_invalid(error)}). Upgrade "
            "lorahost, or update that merge."
        ) from None
