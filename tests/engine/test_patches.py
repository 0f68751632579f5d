"""Fails where vLLM has moved something that we patch or copy. docs/new-vllm.md says what to do then."""

import ast
import inspect
import re
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
import torch
import vllm
from vllm.lora.layers import LoRAMapping

from lorahost.engine import patch_table
from lorahost.engine.frontend.client import VllmEngine
from lorahost.engine.option_values import describe_options
from lorahost.engine.patch import Patch
from lorahost.engine.plugin import FATAL_MESSAGES
from lorahost.engine.releases import SUPPORTED_VLLM, vllm_release
from lorahost.engine.worker.cpu.punica import CpuPunica
from lorahost.engine.worker.hooks import patch_prompt_logprobs_mapping
from lorahost.engine.worker.lora.context import LoRAContext
from lorahost.engine.worker.lora.slot_manager import SlotManager
from lorahost.errors import EngineError
from lorahost.settings.vllm_options import option_kinds

ROOT = Path(__file__).parents[2]
RUNNERS = ("v1/worker/gpu_model_runner.py", "v1/worker/gpu/model_runner.py")


def source(path):
    return (Path(vllm.__file__).parent / path).read_text()


def test_a_worker_that_ends_as_vllm_kills_it_does_not_fail_the_shutdown():
    has_race = re.search(
        r"suppress\(ProcessLookupError\):[^)]*child\.name\(\)", source("utils/system_utils.py")
    )
    assert has_race or vllm_release() == "0.31"
    asked = []

    def shutdown(timeout):
        asked.append(timeout)
        raise psutil.NoSuchProcess(1)

    VllmEngine.close(SimpleNamespace(_llm=SimpleNamespace(shutdown=shutdown), _grammars=Mock()))
    assert len(asked) == 1


def test_the_table_of_options_is_vllms():
    if vllm_release() == SUPPORTED_VLLM[-1]:
        assert option_kinds() == describe_options(), "Run scripts/vllm-options."
        return
    # An older release may lack options, and refuses by itself the choices that it lacks.
    for name, kind in describe_options().items():
        assert kind == option_kinds()[name] or type(kind) is type(option_kinds()[name]) is list, name


@pytest.mark.parametrize(
    ("path", "text", "count"),
    [
        *((runner, "self.load_lora_model(", 1) for runner in RUNNERS),
        ("v1/worker/lora_model_runner_mixin.py", "def load_lora_model(", 1),
        ("v1/kv_cache_interface.py", "def needs_kv_cache_zeroing(", 1),
        ("v1/worker/cpu_model_runner.py", "FullAttentionSpec)", 1),
        ("model_executor/layers/fused_moe/config.py", "is_lora_enabled: bool", 1),
        # Imported at each use, so that they find ours.
        (
            "model_executor/layers/linear.py",
            "    from vllm.model_executor.layers.utils import dispatch_cpu_",
            1,
        ),
        ("model_executor/layers/utils.py", "return layer.cpu_linear(x, weight, bias)", 1),
        ("v1/worker/gpu_model_runner.py", "= self._model_forward(", 1),
        # Start-up's own request is kept out of the metrics through this list.
        ("v1/engine/async_llm.py", "if logger_ref[0]:", 1),
        ("model_executor/models/registry.py", "def _run_in_subprocess(", 1),
        ("v1/engine/core.py", f'logger.exception("{FATAL_MESSAGES[0]}', 1),
        ("v1/engine/core.py", f'logger.exception("{FATAL_MESSAGES[1]}', 2),
        ("v1/executor/multiproc_executor.py", f'logger.exception("{FATAL_MESSAGES[2]}', 3),
    ],
)
def test_what_we_replace_is_still_there(path, text, count):
    assert source(path).count(text) == count


def test_our_manager_has_all_that_the_runners_call():
    files = (*RUNNERS, "v1/worker/lora_model_runner_mixin.py", "v1/worker/gpu/lora_utils.py")
    called = {name for path in files for name in re.findall(r"lora_manager\.(\w+)\(", source(path))}
    # vLLM's own ways to build the manager, and to load and pin adapters, which the server never takes.
    unused = {"create_lora_manager", "add_adapter", "pin_adapter"}
    assert "set_active_adapters" in called
    assert {name for name in called - unused if not hasattr(SlotManager, name)} == set()


@pytest.mark.parametrize("method", ["compute_prompt_logprobs", "compute_prompt_token_id_logprobs"])
def test_the_gpus_runner_scores_each_prompt_token_with_its_own_slot(method, monkeypatch):
    from vllm.v1.worker.gpu.sample.prompt_logprob import PromptLogprobsWorker

    assert list(inspect.signature(getattr(PromptLogprobsWorker, method)).parameters)[2] == "hidden_states"
    # The patch reads it by position.
    assert re.search(rf"\.{method}\(\s*[\w.]+,\s*hidden_states,", source(RUNNERS[1]))

    config, buffers = (
        SimpleNamespace(max_loras=2, lora_dtype=torch.float32),
        SimpleNamespace(features=[], vocab_size=9),
    )
    batch = LoRAContext(CpuPunica(8, 8), config, buffers, torch.device("cpu"))
    batch.slot_ids[:] = [7, 5]
    batch.begin_step(LoRAMapping((5, 5, 0, 7, 7, 7), (5, 0, 7)))
    for name in ("compute_prompt_logprobs", "compute_prompt_token_id_logprobs"):
        monkeypatch.setattr(PromptLogprobsWorker, name, lambda _, head, hidden: head(hidden[1:5]))
    patch_prompt_logprobs_mapping(None, batch, is_v2=True)
    getattr(PromptLogprobsWorker, method)(None, batch.align_head, torch.zeros(6, 4))
    assert batch.head_slots(4).tolist() == [1, -1, 0, 0]


def engine_modules():
    files = sorted((ROOT / "handler/lorahost/engine").rglob("*.py"))
    return {path.name: ast.parse(path.read_text()) for path in files if path.name != "__init__.py"}


@pytest.mark.parametrize(
    "row", [row for row in patch_table.ROWS if row.is_needed], ids=lambda row: row.target
)
def test_the_target_of_each_row_is_there(row):
    assert row.check() is not None


@pytest.mark.parametrize(
    "target",
    [
        "vllm.moved:name",
        "vllm.outputs:Moved.add",
        "vllm.outputs:RequestOutput.moved",
        # A method reads this attribute of another object, which does not make it the class's own.
        "vllm.outputs:RequestOutput.token_ids",
    ],
)
def test_a_patch_whose_target_is_gone_fails_in_every_way_of_applying_it(target):
    patch, instance = Patch(target, "server", "A test"), SimpleNamespace()

    def method():
        pass

    method.__name__ = patch.name
    for attempt in (
        patch.check,
        lambda: patch.apply(1),
        lambda: patch.apply_to(instance, 1),
        lambda: patch.overrides(method),
    ):
        with pytest.raises(EngineError, match=re.escape(target)):
            attempt()
    assert vars(instance) == {}


def test_each_row_is_used():
    used = {
        node.attr
        for tree in engine_modules().values()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "patch_table"
    }
    named = [getattr(patch_table, name) for name in used]
    rows = [
        row for one in named for row in (one if isinstance(one, list) else [one]) if isinstance(row, Patch)
    ]
    assert sorted(rows, key=str) == sorted(patch_table.ROWS, key=str)


def test_nothing_is_written_into_another_object_without_a_row():
    written = set()
    for name, tree in engine_modules().items():
        for node in ast.walk(tree):
            is_store = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_store and ast.unparse(node.value) != "self":
                written.add(ast.unparse(node))
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "setattr" and name != "patch.py":
                written.add(ast.unparse(node))
    ours = {
        "calls.is_for_image",
        "entry.users",
        "env.cores",
        "env.threads",
        "grammar.is_slow",
        "library.run.argtypes",
        "library.run.restype",
        "manager.pins",
        "packed.members",
        "packed.vectors",
        "sequence.report",
        "submission.prefix_hashes",
        "submission.usage.prompt",
        "trace.changed",
        "usage.cached",
        "usage.generated",
    }
    # What a replacement does in place of the function that it replaces, and fields of a request.
    data = {
        "for_engine.structured_outputs",
        "grammar.choice",
        "grammar.grammar",
        "layer.cpu_linear",
        "layer.four_bit_linear",
        "layer.weight",
        "words.data",
        "runner.lora_manager",
        "request.top_logprobs",
        "request.truncation_side",
    }
    assert written == ours | data


def test_the_docs_list_each_row():
    lines = re.findall(
        r"^\| (`.*`) \| ([\w ,.]+) \| (.*) \|$", (ROOT / "docs/new-vllm.md").read_text(), re.MULTILINE
    )
    listed = [
        (name, process, reason) for names, process, reason in lines for name in re.findall("`(.*?)`", names)
    ]
    assert sorted(listed) == sorted(
        (
            row.target.partition(":")[2],
            row.process + (f", {row.only_in} only" if row.only_in else ""),
            row.reason,
        )
        for row in patch_table.ROWS
    )
