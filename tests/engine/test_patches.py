"""Fails where vLLM has moved something that we patch or copy. docs/new-vllm.md says what to do then."""

import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import vllm
from vllm.lora.layers import LoRAMapping

from lorahost.engine.frontend.client import Engine
from lorahost.engine.option_values import describe_options
from lorahost.engine.plugin import give_prompt_tokens_their_slots
from lorahost.engine.worker.cpu.punica import CpuPunica
from lorahost.engine.worker.lora.context import LoRAContext
from lorahost.engine.worker.lora.slot_manager import SlotManager
from lorahost.settings.vllm_options import option_kinds

RUNNERS = ("v1/worker/gpu_model_runner.py", "v1/worker/gpu/model_runner.py")


def source(path):
    return (Path(vllm.__file__).parent / path).read_text()


def test_a_worker_that_ends_as_vllm_kills_it_does_not_fail_the_shutdown():
    assert re.search(r"suppress\(ProcessLookupError\):[^)]*child\.name\(\)", source("utils/system_utils.py"))
    asked = []

    def shutdown(timeout):
        asked.append(timeout)
        raise psutil.NoSuchProcess(1)

    Engine.close(SimpleNamespace(_llm=SimpleNamespace(shutdown=shutdown)))
    assert len(asked) == 1


def test_the_table_of_options_is_vllms():
    assert option_kinds() == describe_options(), "Run scripts/vllm-options."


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
        ("model_executor/models/registry.py", "def _run_in_subprocess(", 1),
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
    batch.begin(LoRAMapping((5, 5, 0, 7, 7, 7), (5, 0, 7)))
    for name in ("compute_prompt_logprobs", "compute_prompt_token_id_logprobs"):
        monkeypatch.setattr(PromptLogprobsWorker, name, lambda _, head, hidden: head(hidden[1:5]))
    give_prompt_tokens_their_slots(SimpleNamespace(lora_manager=SimpleNamespace(context=batch)))
    getattr(PromptLogprobsWorker, method)(None, batch.align_head, torch.zeros(6, 4))
    assert batch.head_slots(4).tolist() == [1, -1, 0, 0]
