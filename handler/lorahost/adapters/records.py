"""An adapter's name, its versions, and the registration that says which of them answer."""

import hashlib
import re
from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from lorahost.adapters.recipe import Recipe, recipe_json, stored_recipe
from lorahost.adapters.scaling import Scaling
from lorahost.checkpoint.base_identity import BaseIdentity, BasePart
from lorahost.errors import BadRequest, safe_repr

LONGEST_NAME = 256
# The `src` of an adapter that was sent as a request's body.
UPLOAD = "upload"
_DIGEST_PREFIX = re.compile(r"[0-9a-fA-F]{8,64}")

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Percent = Annotated[float, Field(ge=0, le=100)]
Role = Literal["current", "candidate", "previous", "older"]


class Version(BaseModel):
    """One version of an adapter: the digest of its prepared file, and where and when it was read.

    A version from a registry of format 1 has only `digest` and `src`.
    """

    model_config = ConfigDict(frozen=True)

    digest: Digest
    src: str
    time: datetime | None = None
    # The base that it was prepared for, and the parts of that base which preparing looked at.
    base: BaseIdentity | None = None
    depends_on: tuple[BasePart, ...] | None = None
    # A hash of the source's files, kept if it depends on the base and so may have to be prepared again.
    source_hash: str | None = None
    scaling: Scaling = None

    @property
    def recipe(self) -> Recipe | None:
        """A named merge's. Its `digest` is then what the recipe gave when it was registered."""
        return stored_recipe(text) if (text := recipe_json(self.src)) else None


class Record(BaseModel):
    """An adapter's registration: its versions, which of them answer, and whether to preload and pin it."""

    model_config = ConfigDict(frozen=True)

    # The newest is first.
    versions: tuple[Version, ...]
    current: Digest
    # What was current before, and where a rollback goes.
    previous: Digest | None = None
    # The version that is being rolled out, and its share of the requests.
    candidate: Digest | None = None
    traffic: Percent = 0
    preload: bool = True
    pin: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(self.digests) != len(self.versions) or not self.digests.issuperset(self.in_use):
            raise ValueError("`versions` must list the current, previous and candidate version, each once")
        return self

    @classmethod
    def of(cls, version: Version, *, preload: bool = True, pin: bool = False) -> Self:
        return cls(versions=(version,), current=version.digest, preload=preload, pin=pin)

    @property
    def digests(self) -> set[str]:
        return {version.digest for version in self.versions}

    @property
    def in_use(self) -> list[str]:
        """The digests that answer, or would after one rollback, the most needed first."""
        return [digest for digest in (self.current, self.candidate, self.previous) if digest]

    def version(self, digest: str) -> Version:
        return next(version for version in self.versions if version.digest == digest)

    def role(self, digest: str) -> Role:
        roles: dict[str | None, Role] = {self.previous: "previous", self.candidate: "candidate"}
        return "current" if digest == self.current else roles.get(digest, "older")

    def find(self, prefix: str) -> Version | None:
        """The version whose digest starts with `prefix`, which needs 8 characters or more."""
        if not _DIGEST_PREFIX.fullmatch(prefix):
            return None
        found = [version for version in self.versions if version.digest.startswith(prefix.lower())]
        if len(found) > 1:
            raise BadRequest(f"{len(found)} versions start with {prefix}. Give more of the digest.")
        return found[0] if found else None

    def choose(self, name: str, sticky_key: str) -> Version:
        """The version for one request. A key that gets the candidate keeps it while the share grows."""
        if not self.candidate:
            return self.version(self.current)
        # The candidate is in the hash, so that each rollout is tried on other callers.
        text = f"{name}\0{self.candidate}\0{sticky_key}".encode(errors="replace")
        draw = int.from_bytes(hashlib.sha256(text).digest()[:4]) / 2**32
        return self.version(self.candidate if 100 * draw < self.traffic else self.current)

    def adding(self, version: Version) -> Self:
        others = (other for other in self.versions if other.digest != version.digest)
        return self.model_copy(update={"versions": (version, *others)})

    def switched_to(self, digest: str) -> Self:
        """Gives one of its versions all requests, which ends any rollout."""
        previous = self.previous if digest == self.current else self.current
        return self.with_candidate(None).model_copy(update={"current": digest, "previous": previous})

    def with_candidate(self, digest: str | None, traffic: float = 0) -> Self:
        return self.model_copy(update={"candidate": digest, "traffic": traffic})

    def trimmed(self, limit: int) -> Self:
        """Drops the oldest versions beyond `limit`: the previous one last, and never one that answers."""
        by_need = list(dict.fromkeys([*self.in_use, *(version.digest for version in self.versions)]))
        kept = by_need[: max(limit, 2 if self.candidate else 1)]
        versions = tuple(version for version in self.versions if version.digest in kept)
        previous = self.previous if self.previous in kept else None
        return self.model_copy(update={"versions": versions, "previous": previous})


# What is kept for a name that has no record. "removed": its start-up adapter was unregistered. "pinned": the
# store's adapter of that name is pinned, and no start-up adapter counts.
Marker = Literal["removed", "pinned"]
Registration = Record | Marker | None


def split_version(name: str) -> tuple[str, str] | None:
    """The two halves of `NAME@<digest prefix>`, if the name has that form."""
    adapter, _, prefix = name.rpartition("@")
    return (adapter, prefix) if is_name(adapter) and _DIGEST_PREFIX.fullmatch(prefix) else None


def readings(name: str) -> list[str]:
    """The names of the adapters that this one may stand for: itself, and the NAME of NAME@VERSION."""
    return [name, *(split_version(name) or ())[:1]]


def is_name(name: str) -> bool:
    return 0 < len(name) <= LONGEST_NAME and name.isprintable() and name == name.strip()


def checked_name(name: str) -> str:
    if not is_name(name):
        raise BadRequest(
            f"{safe_repr(name)} cannot name an adapter. Use 1 to {LONGEST_NAME} printable characters, with "
            "no space at either end."
        )
    return name
