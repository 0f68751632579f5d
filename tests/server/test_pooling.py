"""Classifiers on a real engine. scripts/test-tasks has all the tasks, against their own trainers."""

from tests.support.classifiers import classify_together, make_bert, make_classifiers
from tests.support.commands import lorahost, shard
from tests.support.models import edit_json
from tests.support.server import Server


def test_classifiers_with_their_own_heads_share_a_sharded_base_that_has_none(tmp_path):
    base = make_bert(tmp_path / "base")
    expected = make_classifiers(base, tmp_path)
    chunks = shard(base, tmp_path / "chunks", 1, "--task", "text-classification")
    with Server(chunks, enable_lora=True, max_loras=2) as server:
        assert max(classify_together(server, tmp_path, expected).values()) < 1e-3
        assert "adapter" in server.post("/predict", {"inputs": "a"}).json()["error"]


def test_check_refuses_an_encoder_that_vllm_lacks(tmp_path):
    edit_json(make_bert(tmp_path) / "config.json", model_type="mpnet", architectures=["MPNetForMaskedLM"])
    assert "model_type mpnet cannot be served" in " ".join(
        lorahost("check", tmp_path, status=1).output.split()
    )
