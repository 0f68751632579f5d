"""Every failure that a user can mend. Messages name the cause and the fix, and are safe to show."""

from pydantic import ValidationError


class LorahostError(Exception):
    """Rendered without a traceback, by the command line or as an HTTP reply."""


class SettingsError(LorahostError):
    pass


class CheckpointError(LorahostError):
    pass


class StorageError(LorahostError):
    """A folder, archive, bucket or hub repository could not be read or written."""


class MissingFile(StorageError):
    pass


class StorageUnavailable(StorageError):
    """The storage is failing, rather than the request; trying again may work."""


class AdapterRefused(LorahostError):
    pass


class UnknownAdapter(LorahostError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"No adapter is named {safe_repr(name)}. Register it with POST /adapters, "
            "or name no adapter to call the base model."
        )


class Conflict(LorahostError):
    pass


class NoRoom(LorahostError):
    """No slot or disk space is left."""


class MalformedRequest(LorahostError):
    """The body is not one of the known schemas."""


class InvalidRequest(LorahostError):
    """The request is understood, but a value in it cannot be honoured."""


class BadRequest(LorahostError):
    """The call itself is wrong, rather than what it asks the model."""


class WrongMethod(LorahostError):
    pass


class NotFound(LorahostError):
    pass


class TooLarge(LorahostError):
    pass


class Unauthorized(LorahostError):
    pass


class Forbidden(LorahostError):
    pass


class Overloaded(LorahostError):
    pass


class ShuttingDown(LorahostError):
    def __init__(self) -> None:
        super().__init__("The server is shutting down. Send the request again.")


class HungUp(LorahostError):
    def __init__(self) -> None:
        super().__init__("The caller hung up or stopped reading.")


class TimedOut(LorahostError):
    pass


class GenerationFailed(LorahostError):
    """This request failed while the engine went on."""


class EngineError(LorahostError):
    pass


def safe_repr(value: object, limit: int = 120) -> str:
    """A user's value as it may stand in a message: quoted, escaped and short."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."


def describe_invalid(error: ValidationError) -> str:
    """The first few faults that pydantic found, as `field: reason`."""
    faults = []
    for fault in error.errors(include_url=False, include_input=False)[:3]:
        field = ".".join(str(part)[:60] for part in fault["loc"][:4])
        reason = fault["msg"].removeprefix("Value error, ")[:500]
        faults.append(f"{field}: {reason}" if field else reason)
    return "; ".join(faults)
