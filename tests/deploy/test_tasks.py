"""Deployments that embed or classify: what is uploaded, checked, sent and printed."""

import io
import json
import tarfile

import pytest

from lorahost.errors import AdapterRefused
from lorahost.storage.locations import open_parent
from tests.deploy import folders
from tests.deploy.test_adapters import archive
from tests.support.models import edit_json

MODULES = [{"path": "", "type": "Transformer"}, {"path": "1_Pooling", "type": "Pooling"}]


def with_modules(folder):
    (folder / "modules.json").write_text(json.dumps(MODULES))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode": "mean"}')
    return folder


def archived(aws, name):
    store, key = open_parent(archive(aws, name))
    with tarfile.open(fileobj=io.BytesIO(store.read(key, 2**20)), mode="r:gz") as tar:
        return set(tar.getnames())


def test_an_embedder_is_known_by_its_files_and_called_with_a_body_that_it_takes(aws, site, tmp_path):
    site.folder = with_modules(folders.plain(tmp_path / "embedder"))
    printed = site.deploy()
    assert 'json.dumps({"inputs": "Hello"})' in printed and "without a head" not in printed
    assert site.container()["Environment"]["OPTION_TASK"] == "text-embedding"
    assert any(name.endswith("/1_Pooling/config.json") for name in site.files())

    printed = site.run("add-adapter", "legal", with_modules(folders.adapter(tmp_path / "legal")))
    (call,) = aws.requests("InvokeEndpoint")
    assert json.loads(call["Body"]) == {"inputs": "Hello"} and "max_new_tokens" not in printed
    assert archived(aws, "legal") >= {"modules.json", "1_Pooling/config.json"}


def test_a_base_without_a_head_asks_for_an_adapter_and_its_labels_go_along(aws, site, tmp_path):
    site.folder = folders.plain(tmp_path / "base", "option.task=text-classification")
    assert f"lorahost deploy add-adapter NAME SOURCE --name {site.name}" in site.deploy()
    adapter = folders.adapter(tmp_path / "mood", task_type="SEQ_CLS")
    (adapter / "labels.txt").write_text("sad\nglad\n")
    site.run("add-adapter", "mood", adapter)
    assert "labels.txt" in archived(aws, "mood")


@pytest.mark.parametrize(
    ("architecture", "task_type", "needed"),
    [
        ("LlamaForCausalLM", "SEQ_CLS", "text-classification"),
        ("LlamaForSequenceClassification", "CAUSAL_LM", "text-generation"),
    ],
)
def test_an_adapter_of_another_task_is_not_uploaded(architecture, task_type, needed, site, tmp_path):
    site.folder = folders.plain(tmp_path / "base")
    edit_json(site.folder / "config.json", architectures=[architecture])
    assert "without a head" not in site.deploy()
    before = site.files()
    with pytest.raises(AdapterRefused, match=f"needs option.task={needed}"):
        site.run("add-adapter", "other", folders.adapter(tmp_path / "other", task_type=task_type))
    assert site.files() == before
