"""What any process does around importing torch, transformers and vLLM."""

import gc
import importlib.metadata
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

_TORCHVISION_OPERATORS = "torchvision._meta_registrations"


def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def hide_broken_packages() -> None:
    """Hides what fails to import in the CUDA builds of torch's media packages, beside CPU torch.

    Of torchvision that is one module, which describes compiled operators that no image processor uses.
    """
    if not (installed_version("torch") or "").endswith("+cpu"):
        return
    for name in ("torchaudio", "torchcodec"):
        if not (installed_version(name) or "").endswith("+cpu"):
            sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    if not (installed_version("torchvision") or "").endswith("+cpu"):
        sys.modules.setdefault(_TORCHVISION_OPERATORS, ModuleType(_TORCHVISION_OPERATORS))


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pauses garbage collection, which would spend seconds on the millions of objects that imports make."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
