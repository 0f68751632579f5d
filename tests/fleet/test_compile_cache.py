"""option.compile_cache on a real server. tests/test_compile_cache.py has its faults, without an engine."""

import re

from tests.server.conftest import assert_close
from tests.support.server import Server, keys_under, until


def test_a_second_replica_in_another_folder_loads_what_the_first_compiled(sharded, tenants, prefix):
    options = {"compile_cache": prefix, "enforce_eager": False, "max_model_len": 256, "cold": True}
    with Server(sharded, **options) as first:
        until(lambda: "Saved the compile cache" in first.output)
        assert_close(first.logprobs(), tenants.expected(None))
    assert len(keys_under(prefix)) == 1

    # With this, vLLM fails where it would compile. It is in no key.
    with Server(sharded, variables={"VLLM_FORCE_AOT_LOAD": "1"}, **options) as second:
        assert_close(second.logprobs(), tenants.expected(None))
        assert not any(second.on_each_child(lambda child: "save" in child.cmdline()).values())
    assert second.cache != first.cache and "Saved" not in second.output
    assert re.findall(r"Start-up: (\w+)", second.output) == [
        "checking", "importing", "fetching", "restoring", "configuring", "starting", "loading", "compiling",
        "warming", "trying",
    ]  # fmt: skip
