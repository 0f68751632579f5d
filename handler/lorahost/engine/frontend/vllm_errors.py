"""vLLM's exceptions, as ours."""

from collections.abc import Iterator
from contextlib import contextmanager

from jinja2 import TemplateError
from pydantic import ValidationError
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.exceptions import GenerationError, GracefulHTTPError, VLLMClientError
from vllm.v1.engine.exceptions import EngineDeadError

from lorahost.errors import EngineError, GenerationFailed, InvalidRequest, Overloaded, describe_invalid

_LONGEST_MESSAGE = 1000


@contextmanager
def vllm_errors() -> Iterator[None]:
    try:
        yield
    except EngineDeadError:
        raise EngineError(
            "The engine has stopped, and this server is ending. Send the request again."
        ) from None
    except GracefulHTTPError as error:
        raise Overloaded(str(error)) from None
    except GenerationError:
        raise GenerationFailed("The engine could not finish this request.") from None
    except ValidationError as error:
        raise InvalidRequest(describe_invalid(error)) from None
    except (VLLMClientError, ValueError, TypeError, OverflowError, TemplateError) as error:
        # vLLM's own server takes these for bad input too. Its wording has file paths taken out.
        raise InvalidRequest(create_error_response(error).error.message[:_LONGEST_MESSAGE]) from None
