"""Whatever the files hold, preparing succeeds or raises an error that is meant for the user."""

import json
import shutil
from contextlib import contextmanager

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lorahost.errors import AdapterRefused, StorageError
from lorahost.preparer.formats.peft_config import PeftConfig
from tests.support.zoo import SOUND
from tests.support.zoo_broken import converted, pickled, small
from tests.support.zoo_foreign import to_mistral, to_mlx, to_tensorrt
from tests.support.zoo_peft import CONFIG, WEIGHTS, edit_tensors

_WORDS = st.sampled_from(
    ["o_proj", "lm_head", "embed_tokens", "layers", ".*", "IA3", "ADALORA", "olora", "("]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6) | _WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_WORDS, inner, max_size=2),
    max_leaves=4,
)
_MODULES = ["model.embed_tokens", "lm_head", "model.norm"] + [
    f"model.layers.1.{path}"
    for path in ("self_attn.qkv_proj", "attention.wq", "mlp.gate", "mlp.experts", "mlp.experts.1.w2")
]
_ROLES = [
    "lora_A.weight", "lora_B.weight", "lora_B.bias", "lora_E", "lora_embedding_A", "lora_embedding_B",
    "ia3_l", "lora_magnitude_vector", "weight", "bias", "base_layer.weight",
    "token_adapter.trainable_tokens_delta",
]  # fmt: skip
_SHAPES = st.lists(st.sampled_from([0, 1, 8, 256, 320, 512]), max_size=2)


@pytest.fixture(scope="module")
def attempt(prepare, tmp_path_factory):
    """Yields a copy of an adapter to damage, and then prepares it."""
    root = tmp_path_factory.mktemp("damaged")

    @contextmanager
    def run(original, family="llama"):
        shutil.rmtree(root)
        yield shutil.copytree(original, root)
        try:
            prepare(root, family, label="tenant-7").prepared.path.unlink()
        except (AdapterRefused, StorageError) as error:
            assert str(root.parent) not in str(error)
            assert len(str(error)) < 2000

    return run


@pytest.fixture(scope="module")
def originals(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    return {
        "peft": small(root / "peft"),
        "pickle": pickled(dict)(None, root / "pickle"),
        "mlx": converted(to_mlx)(root / "mlx"),
        "mistral": converted(to_mistral)(root / "mistral"),
        "tensorrt": converted(to_tensorrt)(root / "tensorrt"),
        "tokens": SOUND["added_rows_only"](tiny("llama"), root / "tokens").src,
    }


def set_fields(path, fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@given(fields=st.dictionaries(st.sampled_from([*PeftConfig.model_fields, "task_type"]), JSON, max_size=2))
def test_any_config_field(fields, attempt, originals):
    with attempt(originals["peft"]) as folder:
        set_fields(folder / CONFIG, fields)


@given(
    module=st.sampled_from(_MODULES),
    shapes=st.dictionaries(st.sampled_from(_ROLES), _SHAPES, min_size=1, max_size=3),
    kind=st.sampled_from(["LORA", "ADALORA", "IA3"]),
    family=st.sampled_from(["qwen2", "phi3", "mixtral"]),
)
def test_any_tensor_in_any_role(module, shapes, kind, family, attempt, originals):
    with attempt(originals["peft"], family) as folder:
        set_fields(folder / CONFIG, {"peft_type": kind, "target_modules": None})
        edit_tensors(
            folder, lambda _: {f"{module}.{role}": torch.ones(shape) for role, shape in shapes.items()}
        )


@pytest.mark.parametrize(
    ("original", "name"),
    [
        ("peft", WEIGHTS),
        ("pickle", "adapter_model.bin"),
        ("mlx", "adapters.safetensors"),
        ("mistral", "lora.safetensors"),
        ("tensorrt", "model.lora_config.npy"),
        ("tensorrt", "model.lora_weights.npy"),
    ],
)
@given(changes=st.dictionaries(st.integers(0, 500), st.integers(0, 255), min_size=1, max_size=2))
def test_any_damage_to_a_header(original, name, changes, attempt, originals):
    with attempt(originals[original]) as folder:
        content = bytearray((folder / name).read_bytes())
        for position, byte in changes.items():
            content[position % len(content)] = byte
        (folder / name).write_bytes(content)


@given(
    name=st.sampled_from(["tokenizer_config.json", "tokenizer.json", "generation_config.json"]),
    field=st.sampled_from(
        [
            "eos_token",
            "pad_token",
            "eos_token_id",
            "chat_template",
            "tokenizer_class",
            "added_tokens",
            "model",
        ]
    ),
    value=JSON,
)
def test_any_tokenizer_field(name, field, value, attempt, originals):
    with attempt(originals["tokens"]) as folder:
        set_fields(folder / name, {field: value})
