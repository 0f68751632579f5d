"""Replaces a member of vLLM, transformers or torch, and fails if that member is gone.

A plain assignment to a name that has moved would succeed and do nothing. `patch_table` has every patch.
"""

import dis
import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Literal, TypeVar

from lorahost.errors import EngineError

# "engine" is vLLM's engine core and its workers. "shard" is the `lorahost shard` command.
Process = Literal["server", "engine", "shard"]
Method = TypeVar("Method", bound=Callable[..., object])


@dataclass(frozen=True)
class Patch:
    """One member of another library that lorahost replaces."""

    # `module:name` or `module:Class.name`
    target: str
    # Where the replacement has its effect.
    process: Process
    reason: str

    @cached_property
    def name(self) -> str:
        return self.target.partition(":")[2].rpartition(".")[2]

    def check(self) -> object:
        """Returns the module or class that has the target, or raises EngineError."""
        module, _, path = self.target.partition(":")
        try:
            owner: object = reduce(getattr, path.split(".")[:-1], importlib.import_module(module))
        except (ImportError, AttributeError) as error:
            raise self._gone() from error
        if not (hasattr(owner, self.name) or (isinstance(owner, type) and _instances_have(owner, self.name))):
            raise self._gone()
        return owner

    def apply(self, replacement: object) -> None:
        """Replaces the member in its module or class, for the whole process."""
        self.apply_to(self.check(), replacement)

    def apply_to(self, instance: object, replacement: object) -> None:
        """Replaces the member on one object."""
        if not hasattr(instance, self.name):
            raise self._gone()
        setattr(instance, self.name, replacement)

    def overrides(self, method: Method) -> Method:
        """Marks the method of a subclass that replaces the member."""
        assert method.__name__ == self.name, f"{method.__name__} does not override {self.target}"
        self.check()
        return method

    def _gone(self) -> EngineError:
        return EngineError(
            f"lorahost has to replace {self.target}, and the installed version has no such member. Use "
            "lorahost's own image, or install lorahost with its `cpu` or `gpu` extra."
        )


def _instances_have(kind: type, name: str) -> bool:
    """Whether the class declares that attribute, or one of its methods assigns to it."""
    for base in kind.__mro__:
        if name in inspect.get_annotations(base):
            return True
        for method in filter(inspect.isfunction, vars(base).values()):
            code = getattr(inspect.unwrap(method), "__code__", method.__code__)
            steps = dis.get_instructions(code) if name in code.co_names else ()
            if any(step.opname == "STORE_ATTR" and step.argval == name for step in steps):
                return True
    return False
