"""The path that a GPU takes, as far as a CPU can run it: vLLM's wrappers, in one compiled graph."""

import json
import os
import subprocess
import sys

import pytest

from lorahost.preparer.prepare import prepare_adapter
from tests.adapters.conftest import base_of
from tests.support.models import largest_difference, load_model, token_logprobs
from tests.support.zoo import SOUND, load_peft

IDS = [17, 250, 5, 99, 70, 300, 42, 9]
BATCHES = [
    ["plain", None, "embedding_and_head", "dora"],
    ["ia3", "saved_norms", None, "trained_tokens"],
    ["saved_both", "lora_bias", "patterns", None],
]


@pytest.mark.parametrize("kernels", ["triton", "torch"])
def test_our_layers_trace_whole_and_match_peft(kernels, tiny, tmp_path):
    base = tiny("llama")
    paths, expected = {None: None}, {None: token_logprobs(load_model(base), IDS)}
    for name in filter(None, sum(BATCHES, [])):  # noqa: RUF017
        case = SOUND[name](base, tmp_path / name)
        (tmp_path / f"{name}-scratch").mkdir()
        prepared = prepare_adapter(
            str(case.src), base_of(base), tmp_path / f"{name}-scratch", max_size=2**28
        ).prepared
        paths[name] = str(prepared.path.rename(tmp_path / f"{prepared.digest}.safetensors"))
        expected[name] = token_logprobs(load_peft(base, case.reference), IDS)

    batches = [[paths[name] for name in batch] for batch in BATCHES]
    job = json.dumps({"base": str(base), "kernels": kernels, "ids": IDS, "batches": batches})
    done = subprocess.run(
        [sys.executable, "-m", "tests.engine.stock_wrappers", job],
        env=os.environ | {"TRITON_INTERPRET": "1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-6000:]

    # Triton's interpreter works in float16.
    tolerance = 0.01 if kernels == "triton" else 1e-3
    for batch, answers in zip(BATCHES, json.loads(done.stdout.splitlines()[-1]), strict=True):
        for name, found in zip(batch, answers, strict=True):
            assert largest_difference(found, expected[name]) < tolerance, name
            assert name is None or largest_difference(expected[name], expected[None]) > 5 * tolerance, name
