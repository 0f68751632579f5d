"""Every failure that a user can mend. Messages name the cause and the fix, and are safe to show.

The classes' names are public: they are the `type` in an error's body. `api.error_responses` has the statuses.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from pydantic import ValidationError

_MOST_FAULTS = 10_000


class LorahostError(Exception):
    """A failure that the command line or an HTTP reply shows without a traceback."""

    # Whether the same call may succeed later, although the files that it reads stay as they are.
    is_transient = False

    def transient(self) -> Self:
        self.is_transient = True
        return self


class SettingsError(LorahostError):
    """A setting, a flag or a variable has a value that cannot be used."""


class CheckpointError(LorahostError):
    """The base model's files are missing, damaged, or not what the settings ask for."""


class StorageError(LorahostError):
    """A folder, archive, bucket or hub repository could not be read or written."""


class MissingFile(StorageError):
    """A file or a hub repository does not exist."""


class StorageUnavailable(StorageError):
    """The storage is failing, rather than the request; trying again may work."""

    is_transient = True


class DamagedIndex(StorageUnavailable):
    """The registry's index or one of its pages cannot be used. The message may quote any tenant's entry."""


class AdapterRefused(LorahostError):
    """The adapter cannot be served exactly, here or at all."""


class UnknownAdapter(LorahostError):
    """An inference request names an adapter that this server cannot find."""

    def __init__(self, name: str) -> None:
        versions = (
            " For NAME@VERSION, give 8 or more characters of a digest from GET /adapters/NAME/versions."
        )
        super().__init__(
            f"No adapter is named {safe_repr(name)}. Register it with POST /adapters, "
            f"or name no adapter to call the base model.{versions if '@' in name else ''}"
        )


class Conflict(LorahostError):
    """The call does not fit an adapter's present state, as when its name is taken."""


class NoRoom(LorahostError):
    """No slot or disk space is left."""


class MalformedRequest(LorahostError):
    """The body is not one of the known schemas."""


class InvalidRequest(LorahostError):
    """The request is understood, but a value in it cannot be honoured."""


class EmptyInput(InvalidRequest):
    """The request has nothing to embed or classify."""


class WrongTask(InvalidRequest):
    """The request asks for something that this kind of model does not do."""


class BadRequest(LorahostError):
    """The call itself is wrong, rather than what it asks the model."""


class WrongMethod(LorahostError):
    """The route exists, but not with that HTTP method."""


class NotFound(LorahostError):
    """There is no such route, model or registration."""


class TooLarge(LorahostError):
    """The request is past a limit on its size."""


class Unauthorized(LorahostError):
    """The call lacks the key that its route needs."""


class Forbidden(LorahostError):
    """The call's key may not do this, or an adapter's source is outside option.adapter_sources."""


class Overloaded(LorahostError):
    """Too much is running or waiting. Trying again shortly may work."""


class QuotaExceeded(Overloaded):
    """The call's tenant is past one of its own limits."""

    def __init__(self, message: str, retry_after: int = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class ShuttingDown(LorahostError):
    """The server takes no more work."""

    def __init__(self) -> None:
        super().__init__("The server is shutting down. Send the request again.")


class HungUp(LorahostError):
    """The caller has gone, so no reply is sent."""

    def __init__(self) -> None:
        super().__init__("The caller hung up or stopped reading.")


class TimedOut(LorahostError):
    """The request has passed option.predict_timeout."""


class GenerationFailed(LorahostError):
    """This request failed while the engine went on."""


class EngineError(LorahostError):
    """The engine did not start or has died, or lorahost has a bug."""


class ChildFailed(Exception):
    """A bug in one of the server's child processes. The message is that process's traceback."""


@contextmanager
def about_adapter(label: str) -> Iterator[None]:
    """Starts the message of any refusal in the block with the adapter's label."""
    try:
        yield
    except AdapterRefused as refusal:
        raise AdapterRefused(f"{label}: {refusal}") from None


@contextmanager
def own_storage() -> Iterator[None]:
    """For a block that uses the server's store, registry or cache, whose faults are not the caller's."""
    try:
        yield
    except StorageUnavailable:
        raise
    except StorageError as error:
        raise StorageUnavailable(str(error)) from None


def safe_repr(value: object, limit: int = 120) -> str:
    """A user's value as it may stand in a message: quoted, escaped and short."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."


def describe_invalid(error: ValidationError) -> str:
    """The first few faults that pydantic found, as `field: reason`."""
    # pydantic lists all the faults or none, and a large body can have millions.
    if error.error_count() > _MOST_FAULTS:
        return f"{error.error_count():,} values have the wrong type or form. Try a small part, to see which"
    faults = []
    for fault in error.errors(include_url=False, include_input=False)[:3]:
        field = ".".join(str(part)[:60] for part in fault["loc"][:4])
        reason = fault["msg"].removeprefix("Value error, ")[:500]
        faults.append(f"{field}: {reason}" if field else reason)
    return "; ".join(faults)
