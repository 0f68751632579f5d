"""Turns vLLM's exceptions into lorahost's. Any that is not turned is a bug, which the caller sees as 500."""

from concurrent.futures import ThreadPoolExecutor
from itertools import dropwhile
from traceback import walk_tb

from jinja2 import TemplateError
from pydantic import ValidationError
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.exceptions import GenerationError, GracefulHTTPError, VLLMClientError
from vllm.v1.engine.exceptions import EngineDeadError

from lorahost.engine.frontend import fair_rendering, short_prompts, template_sandbox
from lorahost.errors import (
    EngineError,
    GenerationFailed,
    InvalidRequest,
    Overloaded,
    describe_invalid,
    safe_repr,
)

COULD_NOT_FINISH = "The engine could not finish this request."
OVERFLOWED = (
    "The model's numbers overflowed on this request. If option.dtype is float16, use bfloat16, or use an "
    "adapter with smaller weights."
)
_LONGEST_MESSAGE = 1000


class _Translation:
    """A block that turns exceptions. A request passes many, and a class is quicker than a generator."""

    def __init__(self, refusals: tuple[type[Exception], ...]) -> None:
        self._refusals = refusals

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is None:
            return
        if isinstance(error, EngineDeadError):
            raise EngineError(
                "The engine has stopped, and this server is ending. Send the request again."
            ) from None
        if isinstance(error, GracefulHTTPError):
            raise Overloaded(str(error)) from None
        if isinstance(error, GenerationError):
            raise GenerationFailed(COULD_NOT_FINISH) from None
        if isinstance(error, VLLMClientError):
            # vLLM blames the request for whatever fails under a chat template, and our sandbox runs there.
            if error.__cause__ and _is_bug_of_the_sandbox(error.__cause__):
                raise error.__cause__ from None
            raise _refusal(error) from None
        if isinstance(error, self._refusals) and _raised_by_a_check(error):
            raise _refusal(error) from None


def engine_errors() -> _Translation:
    """For any call into vLLM: turns the exceptions whose class says whose fault they are."""
    return _Translation(())


def validation_errors(*also: type[Exception]) -> _Translation:
    """For a call in which vLLM checks a request: also turns the built-in exceptions that it refuses with.

    `also` names further classes, for a call that runs nothing but checks of the caller's values.
    """
    return _Translation((ValueError, OverflowError, TemplateError, *also))


def _raised_by_a_check(error: Exception) -> bool:
    """Whether we called vLLM or a schema, with no lorahost frame between that call and the raise."""
    # These modules only pass on what vLLM's renderer raises, in the event loop or in its threads.
    between = fair_rendering.__name__, short_prompts.__name__, ThreadPoolExecutor.__module__
    packages = (one.partition(".")[0] for one in _modules(error) if one not in between)
    called = list(dropwhile(lambda package: package in ("lorahost", "contextlib"), packages))
    return bool(called) and called[0] in ("vllm", "pydantic") and "lorahost" not in called


def _is_bug_of_the_sandbox(error: BaseException) -> bool:
    return template_sandbox.__name__ in _modules(error) and not isinstance(error, TemplateError)


def _modules(error: BaseException) -> list[str]:
    """The module of each frame that the exception passed through, the outermost first."""
    return [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]


def _refusal(error: Exception) -> InvalidRequest:
    if isinstance(error, ValidationError):
        return InvalidRequest(describe_invalid(error))
    if isinstance(error, AttributeError | LookupError):
        # Some of vLLM's checks look inside a field before its type has been checked.
        return InvalidRequest(f"A field has the wrong type or lacks a key: {safe_repr(str(error))}.")
    # This is vLLM's own wording, which has file paths taken out.
    return InvalidRequest(create_error_response(error).error.message[:_LONGEST_MESSAGE])
