"""DJL's `@input_formatter` and `@output_formatter`, from a model.py."""

import asyncio
import importlib.util
import sys
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from lorahost.engine.encoded_json import EncodedArray
from lorahost.errors import LorahostError, MalformedRequest

Formatter = Callable[..., Any]
_DECORATORS = {"input_parser": "input_formatter", "output_formatter": "output_formatter"}


@dataclass(frozen=True)
class Formatters:
    """The input and the output formatter of one model.py. Either may be absent."""

    input: Formatter | None = None
    output: Formatter | None = None

    def over(self, base: "Formatters") -> "Formatters":
        """These formatters, with the base's in place of any that is missing."""
        return Formatters(self.input or base.input, self.output or base.output)

    async def format_input(self, payload: Any, tokenizer: Any) -> Any:
        if not (function := self.input):
            return payload
        return await _run(
            lambda: function(payload, tokenizer=tokenizer), "The input formatter", MalformedRequest
        )

    async def format_output(self, reply: Any) -> Any:
        if not (function := self.output):
            return reply
        return await _run(lambda: function(_with_attributes(reply)), "The output formatter", MalformedRequest)


async def load_formatters(source: bytes, failure: type[LorahostError]) -> Formatters:
    _provide_decorators()
    module = ModuleType(f"model_{uuid.uuid4().hex}")

    def execute() -> None:
        # dataclasses and pydantic look the module up while they define a class.
        sys.modules[module.__name__] = module
        try:
            exec(compile(source, "model.py", "exec", dont_inherit=True), vars(module))
        finally:
            del sys.modules[module.__name__]

    await _run(execute, "Loading model.py", failure)
    marked = {
        mark: value
        for value in vars(module).values()
        for mark in _DECORATORS.values()
        if getattr(value, f"is_{mark}", None) is True
    }
    return Formatters(marked.get("input_formatter"), marked.get("output_formatter"))


async def _run(code: Callable[[], Any], subject: str, failure: type[LorahostError]) -> Any:
    """Runs a user's code in a thread, so that it stalls no stream. Whatever it raises becomes `failure`."""
    outcome = asyncio.get_running_loop().run_in_executor(None, code)
    await asyncio.wait([outcome])
    if error := outcome.exception():
        # Its own words may hold a path of this server.
        reason = error.strerror if isinstance(error, OSError) else str(error)[:300]
        raise failure(f"{subject} failed: {type(error).__name__}: {reason}")
    return outcome.result()


class _Reply(dict[str, Any]):
    """A reply that can also be read like the pydantic object that DJL's async handler passes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def model_dump(self) -> dict[str, Any]:
        return dict(self)


def _with_attributes(value: Any) -> Any:
    if isinstance(value, dict):
        return _Reply({key: _with_attributes(item) for key, item in value.items()})
    return [_with_attributes(item) for item in value] if isinstance(value, list | EncodedArray) else value


def _provide_decorators() -> None:
    """Lets a model.py import DJL's two decorators where DJL is not installed."""
    if "djl_python" in sys.modules or importlib.util.find_spec("djl_python"):
        return
    package = sys.modules["djl_python"] = ModuleType("djl_python")
    for name, decorator in _DECORATORS.items():
        module = sys.modules[f"djl_python.{name}"] = ModuleType(f"djl_python.{name}")
        setattr(package, name, module)
        setattr(module, decorator, _marking(f"is_{decorator}"))


def _marking(mark: str) -> Callable[[Formatter], Formatter]:
    def decorate(function: Formatter) -> Formatter:
        setattr(function, mark, True)
        return function

    return decorate
