"""The rules of the tenants file: from its bytes to tenants, by the hashes of their keys."""

import difflib
import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, PositiveInt, ValidationError, field_validator

from lorahost.errors import SettingsError, describe_invalid, safe_repr
from lorahost.tenants.document import parse_document
from lorahost.tenants.keys import key_hash
from lorahost.tenants.tenant import Tenant

LONGEST_NAME = 256
_KEY_HASH = re.compile(r"sha256:\s*([0-9a-f]{64})")
_EMPTY_KEY_HASH = key_hash("")


def parse_tenants(data: bytes, label: str) -> dict[str, Tenant]:
    """Tenants by key hash. Raises SettingsError, in which `label` names the file."""
    try:
        return _by_key_hash(parse_document(data))
    except ValueError as error:
        raise SettingsError(f"The tenants file {label} cannot be used: {error}") from None


def _by_key_hash(document: Any) -> dict[str, Tenant]:
    if document is None:
        raise ValueError("it is empty. Write {} to have no tenants.")
    if not isinstance(document, dict):
        raise ValueError("it must map each tenant's name to its fields, as in `acme: {keys: [...]}`.")
    tenants: dict[str, Tenant] = {}
    for name, given in document.items():
        fields = _checked_fields(name, given)
        tenant = Tenant(name, **fields.model_dump(exclude={"keys"}))
        for hashed in fields.keys:
            if (first := tenants.setdefault(hashed, tenant)) is not tenant:
                raise ValueError(
                    f"tenants {safe_repr(first.name)} and {safe_repr(name)} have the same key. "
                    "Give each its own, from `lorahost keys new`."
                )
    return tenants


def _checked_hash(value: object) -> str:
    if isinstance(value, dict) and list(value) == ["sha256"]:
        # To YAML, a space after the colon makes it a mapping.
        value = f"sha256:{value['sha256']}"
    found = _KEY_HASH.fullmatch(value.strip().lower()) if isinstance(value, str) else None
    if not found:
        raise ValueError("write sha256: and 64 hex digits, the hash that `lorahost keys new` prints")
    if (hashed := f"sha256:{found[1]}") == _EMPTY_KEY_HASH:
        raise ValueError("this is the hash of an empty key. Make a key with `lorahost keys new`")
    return hashed


def _checked_pattern(value: object) -> str:
    if not isinstance(value, str) or not _is_name(value.strip()):
        raise ValueError(f"write a name or pattern of 1 to {LONGEST_NAME} printable characters")
    return value.strip()


def _is_name(text: str) -> bool:
    return 0 < len(text) <= LONGEST_NAME and text.isprintable()


class _Fields(BaseModel):
    """What the file may say of one tenant."""

    keys: tuple[Annotated[str, BeforeValidator(_checked_hash)], ...] = ()
    adapters: tuple[Annotated[str, BeforeValidator(_checked_pattern)], ...] = ()
    base: bool = False
    manage: bool = False
    weight: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1
    max_concurrent_requests: PositiveInt | None = None
    tokens_per_minute: PositiveInt | None = None

    @field_validator("keys", "adapters", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        if isinstance(value, str) and "," in value:
            raise ValueError('write several as a list, as in ["one", "two"]')
        return value if isinstance(value, list) else [value]


_FIELD_NAMES = list(_Fields.model_fields)


def _checked_fields(name: str, given: object) -> _Fields:
    # Quoted briefly, because a plain key may have been put where a name belongs.
    subject = f"tenant {safe_repr(name, 40)}"
    if not _is_name(name) or name.startswith("("):
        raise ValueError(
            f"{subject} needs another name: 1 to {LONGEST_NAME} printable characters, not starting with (."
        )
    if not isinstance(given, dict):
        raise ValueError(f"{subject} has no fields. Indent them under its name, as in `  keys: [...]`.")
    for field in given:
        if field not in _FIELD_NAMES:
            nearest = difflib.get_close_matches(field[:80].lower(), _FIELD_NAMES, n=1, cutoff=0.5)
            fix = f"Did you mean {nearest[0]}?" if nearest else f"The fields are {', '.join(_FIELD_NAMES)}."
            raise ValueError(f"{subject} has the unknown field {safe_repr(field, 30)}. {fix}")
    try:
        return _Fields.model_validate({field: value for field, value in given.items() if value is not None})
    except ValidationError as error:
        raise ValueError(f"{subject}, {describe_invalid(error)}.") from None
