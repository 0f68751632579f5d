import shutil
import tempfile
from functools import cache
from pathlib import Path

import pytest
from safetensors.torch import load_file

from lorahost.checkpoint.layout import read_layout
from lorahost.preparer.convert.base_checkpoint import BaseCheckpoint
from lorahost.preparer.prepare import prepare_adapter
from tests.support.zoo import make_lora


@cache
def base_of(folder):
    return BaseCheckpoint(read_layout(folder), folder, load_file(folder / "model.safetensors").__getitem__)


@pytest.fixture(scope="session")
def prepare(tiny, tmp_path_factory):
    """prepare(src) fits an adapter to the tiny Llama; `base` is another family, or a Base."""
    root = tmp_path_factory.mktemp("scratch")

    def run(src, base="llama", *, max_size=2**28, label=None):
        base = base_of(tiny(base)) if isinstance(base, str) else base
        return prepare_adapter(
            str(src), base, Path(tempfile.mkdtemp(dir=root)), max_size=max_size, label=label
        )

    return run


@pytest.fixture(scope="session")
def plain(tiny, tmp_path_factory):
    """A plain LoRA for the tiny Llama, shared by all tests: never change it."""
    return make_lora(tiny("llama"), tmp_path_factory.mktemp("plain"))


@pytest.fixture
def adapter(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "adapter")
