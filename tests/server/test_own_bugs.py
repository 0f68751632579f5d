"""Faults put into lorahost or vLLM on purpose. Each stops start-up or is a 500, never a 4xx."""

import shutil

import pytest

from tests.support.server import Server, until


@pytest.mark.parametrize(
    ("module", "member"),
    [
        ("vllm.v1.kv_cache_interface", "KVCacheConfig.needs_kv_cache_zeroing"),
        # Only an adapter with a chat template would meet this one.
        ("transformers.tokenization_utils_base", "render_jinja_template"),
    ],
)
def test_a_patch_whose_target_is_gone_stops_start_up(module, member, sharded):
    refusal = Server(sharded, before=f"import {module}; del {module}.{member}").refusal()
    assert f"has to replace {module}:{member}" in refusal


# Each function raises while a file of its name is in the folder FAULTS, in whichever process it runs.
SWITCHED_FAULTS = """
import functools, logging, os, pathlib, pkgutil

def break_(target):
    owner, _, name = target.rpartition(".")
    owner = pkgutil.resolve_name(owner)
    sound, switch = getattr(owner, name), pathlib.Path(os.environ["FAULTS"], name)

    def broken(*arguments, **named):
        if switch.exists():
            exec(switch.read_text(), {"__name__": "lorahost.injected", "logging": logging})
        return sound(*arguments, **named)

    setattr(owner, name, broken)

break_("lorahost.engine.frontend.request_submitter._check_output")
break_("lorahost.engine.frontend.request_submitter.RequestSubmitter._check")
break_("lorahost.engine.frontend.template_sandbox.TemplateSandbox._idle_child")
break_("lorahost.engine.worker.lora.adapted_linear.AdaptedLinear.pack")
break_("lorahost.preparer.prepare._describe")
"""
BODIES = {
    "/invocations": {"inputs": "x"},
    "/generate": {"inputs": "x", "parameters": {"max_new_tokens": 2}},
    "/v1/completions": {"prompt": "x"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "x"}], "max_tokens": 2},
}


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def faulty(sharded, faults):
    with Server(
        sharded, enable_lora=True, before=SWITCHED_FAULTS, variables={"FAULTS": str(faults)}
    ) as server:
        yield server


@pytest.fixture
def inject(faults):
    yield lambda name, code: (faults / name).write_text(code)
    for switch in faults.iterdir():
        switch.unlink()


def assert_logged_bug(server, reply, words):
    assert reply.status_code == 500 and words not in reply.text, reply.text
    assert any(
        reply.headers["X-Request-Id"] in line and "traceback" in line for line in server.output.splitlines()
    )
    assert any(words in line and "Traceback" in line for line in server.output.splitlines())


@pytest.mark.parametrize("kind", ["TypeError", "ValueError"])
@pytest.mark.parametrize("function", ["_check", "_check_output"])
def test_a_bug_on_the_way_of_a_request(function, kind, faulty, inject):
    for number, (path, body) in enumerate(BODIES.items()):
        for stream in (False, True):
            words = f"bug-{function}-{kind}-{number}-{stream}"
            inject(function, f"raise {kind}({words!r})")
            assert_logged_bug(faulty, faulty.post(path, body | {"stream": stream}), words)


@pytest.mark.parametrize("function", ["pack", "_describe"])
def test_a_bug_in_a_worker_or_in_the_preparer(function, faulty, inject, tenants):
    inject(function, f"raise ValueError('bug-{function}')")
    assert_logged_bug(faulty, faulty.register("a", tenants["a"], status=500), f"bug-{function}")


def test_a_worker_that_really_lacks_memory_says_so(faulty, inject, tenants):
    inject("pack", "import torch; torch.empty(2**60, dtype=torch.uint8)")
    assert "option.max_cpu_loras" in faulty.register("a", tenants["a"], status=507).text


def test_a_bug_around_a_chat_template(faulty, inject, tenants, tmp_path):
    (shutil.copytree(tenants["a"], tmp_path / "a") / "chat_template.jinja").write_text("Hi")
    faulty.register("talker", tmp_path / "a")
    inject("_idle_child", "raise KeyError('bug-render')")
    path = "/v1/chat/completions"
    assert_logged_bug(faulty, faulty.post(path, BODIES[path] | {"model": "talker"}), "bug-render")
    # The base's template now passes through our hook too, and its refusals are still the caller's.
    refused = faulty.post(path, BODIES[path] | {"chat_template_kwargs": {"messages": 1}})
    assert refused.status_code == 400, refused.text


def test_an_exception_that_the_engine_survived_is_not_blamed_for_its_death(sharded, tenants, tmp_path):
    (tmp_path / "pack").write_text(
        "logging.getLogger('vllm.x').error('Going on', exc_info=OSError('harmless'))"
    )
    with Server(
        sharded, enable_lora=True, before=SWITCHED_FAULTS, variables={"FAULTS": str(tmp_path)}
    ) as server:
        server.register("a", tenants["a"])
        until(lambda: "harmless" in server.output)
        server.engine_core().kill()
        assert server.wait() == 1 and server.last_line.endswith("The engine stopped: its process ended")
