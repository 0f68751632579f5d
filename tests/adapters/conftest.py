import shutil
import tempfile
from functools import cache
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save

from lorahost.checkpoint.layout import read_layout
from lorahost.preparer.convert.base_checkpoint import BaseCheckpoint
from lorahost.preparer.prepare import prepare_adapter
from lorahost.tasks import Task
from tests.support import zoo_pooling as zoo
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


def with_modules(folder):
    """Adds the files of sentence-transformers 3 for CLS pooling and a Dense layer."""
    dense = {"linear.weight": torch.eye(4, zoo.HIDDEN) * 2, "linear.bias": torch.ones(4)}
    files = {
        "modules.json": zoo.modules_json("Pooling", "Dense", "Normalize"),
        "1_Pooling/config.json": {"word_embedding_dimension": zoo.HIDDEN, "pooling_mode_cls_token": True},
        "2_Dense/config.json": {"in_features": zoo.HIDDEN, "out_features": 4},
        "2_Dense/model.safetensors": save(dense),
        "sentence_bert_config.json": {"max_seq_length": 12, "do_lower_case": False},
    }
    zoo.write_files(folder, files)
    return folder


class Bases:
    """The bases that embed or classify, each made and opened once. Never change one."""

    def __init__(self, root):
        self.folder = cache(lambda name: zoo.make_base(root / name, name))
        self.classifying = cache(lambda name: zoo.opened(self.folder(name), Task.CLASSIFICATION))
        self.embedding = cache(lambda name: zoo.opened(self.folder(name), Task.EMBEDDING))
        self.classifier, self.embedder = root / "classifier", root / "embedder"
        config = peft.LoraConfig(task_type="SEQ_CLS", r=2)
        zoo.tune(zoo.classifier_on(self.folder("bert"), num_labels=3), config, self.classifier)
        config = peft.LoraConfig(task_type="FEATURE_EXTRACTION", r=2)
        zoo.tune(transformers.AutoModel.from_pretrained(self.folder("bert")), config, self.embedder)
        self.with_modules = with_modules(shutil.copytree(self.embedder, root / "with_modules"))


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    return Bases(tmp_path_factory.mktemp("pooling"))


@pytest.fixture
def classifier(bases, tmp_path):
    """An adapter for `bert` with three labels and nothing beside it."""
    return shutil.copytree(bases.classifier, tmp_path / "classifier")


@pytest.fixture
def embedder(bases, tmp_path):
    return shutil.copytree(bases.with_modules, tmp_path / "embedder")
