"""Embedding, reranking and classifying. These need the `trainers` extra, and run by scripts/test-tasks."""

import sys

import pytest

from tests.support.commands import shard

pytest.register_assert_rewrite("tests.tasks.parity")


@pytest.fixture(scope="session")
def stored_as(tmp_path_factory):
    """stored_as(base, "tp2") is a folder of chunks for two ranks, and "plain" the checkpoint itself."""

    def folder_of(base, form, *flags):
        if form == "plain":
            return base
        return shard(base, tmp_path_factory.mktemp(form) / "model", int(form.removeprefix("tp")), *flags)

    return folder_of


def pytest_terminal_summary(terminalreporter):
    if parity := sys.modules.get("tests.tasks.parity"):
        terminalreporter.section("largest differences from the references")
        for test, difference in parity.differences.items():
            terminalreporter.line(f"{difference:.1e} {test}")
