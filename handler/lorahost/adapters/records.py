"""An adapter's name, and the registration that it stands for."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from lorahost.errors import BadRequest, safe_repr

LONGEST_NAME = 256
# The `src` of an adapter that was sent as a request's body.
UPLOAD = "upload"

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Version(BaseModel):
    """One version of an adapter: the digest of its prepared file, and the source that it was read from."""

    model_config = ConfigDict(frozen=True)

    digest: Digest
    src: str


class Record(BaseModel):
    """An adapter's registration: its current and previous version, and whether to preload and pin it."""

    model_config = ConfigDict(frozen=True)

    current: Version
    previous: Version | None = None
    preload: bool = True
    pin: bool = False

    @property
    def versions(self) -> list[Version]:
        return [self.current, self.previous] if self.previous else [self.current]


def is_name(name: str) -> bool:
    return 0 < len(name) <= LONGEST_NAME and name.isprintable() and name == name.strip()


def checked_name(name: str) -> str:
    if not is_name(name):
        raise BadRequest(
            f"{safe_repr(name)} cannot name an adapter. Use 1 to {LONGEST_NAME} printable characters, with "
            "no space at either end."
        )
    return name
