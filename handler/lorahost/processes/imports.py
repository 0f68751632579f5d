"""What any process does around importing torch, transformers and vLLM."""

import gc
import importlib.metadata
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_MEDIA_PACKAGES = ("torchvision", "torchaudio", "torchcodec")


def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def hide_broken_packages() -> None:
    """Hides the CUDA builds of torch's media packages, which fail to import beside CPU torch."""
    if (installed_version("torch") or "").endswith("+cpu"):
        for name in _MEDIA_PACKAGES:
            if not (installed_version(name) or "").endswith("+cpu"):
                sys.modules.setdefault(name, None)  # type: ignore[arg-type]


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pauses garbage collection, which would spend seconds on the millions of objects that imports make."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
