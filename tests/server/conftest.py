import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

from tests.support.commands import shard
from tests.support.models import largest_difference, load_model, token_logprobs
from tests.support.server import PROMPT, Server
from tests.support.stand_ins import FaultyS3
from tests.support.zoo import load_peft, make_lora

TOLERANCE = 1e-3


def assert_close(found, expected, tolerance=TOLERANCE):
    assert len(found) == len(expected)
    assert largest_difference(found, expected) < tolerance


@dataclass(frozen=True)
class Tenants:
    """Different adapters for one base, and what PEFT makes of each. None stands for the base."""

    base: Path
    root: Path

    def __getitem__(self, name):
        if not (self.root / name).exists():
            make_lora(self.base, self.root / name, seed=ord(name))
        return self.root / name

    @cache  # noqa: B019
    def model(self, name):
        return load_peft(self.base, self[name]) if name else load_model(self.base)

    def expected(self, name, ids=PROMPT):
        return token_logprobs(self.model(name), ids)

    def assert_served(self, server, served_as, name):
        assert_close(server.logprobs(served_as), self.expected(name))

    def beside(self, folder, *names):
        for name in names:
            shutil.copytree(self[name], folder / "adapters" / name)
        return folder


@pytest.fixture(scope="session")
def tenants(tiny, tmp_path_factory):
    return Tenants(tiny("llama"), tmp_path_factory.mktemp("tenants"))


@pytest.fixture(scope="session")
def sharded(tenants, tmp_path_factory):
    """The tiny Llama in float32 chunks, shared by all tests: never change it."""
    return shard(tenants.base, tmp_path_factory.mktemp("sharded") / "model")


@pytest.fixture
def folder(sharded, tmp_path):
    return shutil.copytree(sharded, tmp_path / "model")


@pytest.fixture(scope="session")
def server(sharded, tenants, tmp_path_factory):
    """Serves `a`, `b` and `org/c`. Tests leave it as they found it."""
    folder = tenants.beside(shutil.copytree(sharded, tmp_path_factory.mktemp("served") / "model"), "a", "b")
    options = {
        "max_loras": 2,
        "max_model_len": 4096,
        "tool_call_parser": "hermes",
        "enable_auto_tool_choice": True,
    }
    with Server(folder, lora_adapters=f"org/c={tenants['c']}", **options) as running:
        yield running


@pytest.fixture
def s3(bucket):
    with FaultyS3() as proxy:
        yield proxy
