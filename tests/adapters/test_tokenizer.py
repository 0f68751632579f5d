import json
import shutil
from dataclasses import replace

import pytest
import transformers

from lorahost.errors import AdapterRefused
from tests.adapters.conftest import base_of
from tests.support.models import CHAT_TEMPLATE, EOS, edit_json
from tests.support.zoo import SOUND
from tests.support.zoo_sound import ADDED_IDS, OWN_TEMPLATE


def load(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def laid_over(base_folder, prepared, folder):
    shutil.copytree(base_folder, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    for name in prepared.files:
        (folder / name).write_bytes(prepared.read_file(name))
    return folder


@pytest.fixture(scope="module")
def chatty(tiny, tmp_path_factory):
    return SOUND["added_tokens_trained"](tiny("llama"), tmp_path_factory.mktemp("chatty")).src


@pytest.mark.parametrize("pad", [None, "<|endoftext|>", "~", "[PAD]"])
def test_a_saved_again_tokenizer_costs_nothing(pad, tiny, adapter, plain, prepare):
    tokenizer = load(tiny("llama"))
    tokenizer.add_special_tokens({"pad_token": pad} if pad else {})
    tokenizer.padding_side = "left"
    tokenizer.save_pretrained(adapter)
    (adapter / "chat_template.jinja").write_text(CHAT_TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    (adapter / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS], "temperature": 0.6}))
    assert prepare(adapter).prepared.digest == prepare(plain).prepared.digest


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_own_tokenizer_loads_over_the_bases_files(encoding, tiny, chatty, prepare, tmp_path):
    src = shutil.copytree(chatty, tmp_path / "adapter")
    for path in src.glob("*.j*"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    prepared = prepare(src).prepared
    folder = laid_over(tiny("llama"), prepared, tmp_path / "laid")
    tokenizer = load(folder)
    text = tokenizer.apply_chat_template([{"role": "user", "content": ""}], tokenize=False)
    assert tokenizer.encode(text) == [ADDED_IDS[0], ADDED_IDS[2]]
    assert tokenizer.eos_token_id == ADDED_IDS[2]
    assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == [EOS, ADDED_IDS[2]]
    assert prepared.digest == prepare(chatty).prepared.digest


def test_template_inside_tokenizer_config_is_not_hidden_by_the_bases_file(tiny, adapter, prepare, tmp_path):
    shutil.copy(tiny("llama") / "tokenizer_config.json", adapter)
    edit_json(adapter / "tokenizer_config.json", chat_template=OWN_TEMPLATE)
    prepared = prepare(adapter).prepared
    assert prepared.files == ("chat_template.jinja",)
    assert load(laid_over(tiny("llama"), prepared, tmp_path / "laid")).chat_template == OWN_TEMPLATE


def test_older_files_of_the_base_do_not_show_through(tiny, chatty, prepare, tmp_path):
    base = shutil.copytree(tiny("llama"), tmp_path / "base")
    (base / "special_tokens_map.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    (base / "chat_template.jinja").unlink()
    edit_json(base / "tokenizer_config.json", chat_template=CHAT_TEMPLATE)
    src = shutil.copytree(chatty, tmp_path / "adapter", ignore=shutil.ignore_patterns("*.jinja"))
    prepared = prepare(src, replace(base_of(tiny("llama")), folder=base)).prepared
    tokenizer = load(laid_over(base, prepared, tmp_path / "laid"))
    assert (tokenizer.eos_token_id, tokenizer.chat_template) == (ADDED_IDS[2], CHAT_TEMPLATE)


def test_a_new_stop_token_alone_is_kept(tiny, adapter, prepare, tmp_path):
    tokenizer = load(tiny("llama"))
    tokenizer.eos_token = "~"
    tokenizer.save_pretrained(adapter)
    assert load(laid_over(tiny("llama"), prepare(adapter).prepared, tmp_path / "laid")).eos_token == "~"


def test_config_cannot_name_code_or_files_elsewhere(chatty, prepare, tmp_path):
    src = shutil.copytree(chatty, tmp_path / "adapter")
    (src / "model.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "elsewhere.json").write_text("{}")
    edit_json(
        src / "tokenizer_config.json",
        auto_map={"AutoTokenizer": ["model.Own", "model.Own"]},
        tokenizer_file=str(tmp_path / "elsewhere.json"),
    )
    stored = prepare(src).prepared.read_file("tokenizer_config.json")
    assert stored == prepare(chatty).prepared.read_file("tokenizer_config.json")
    assert not (tmp_path / "ran").exists()


def test_a_file_that_only_the_rust_library_rejects_is_refused(chatty, prepare, tmp_path):
    src = shutil.copytree(chatty, tmp_path / "adapter")
    edit_json(src / "tokenizer.json", normalizer={"type": "Precompiled", "precompiled_charsmap": "AAAA"})
    with pytest.raises(AdapterRefused, match="tokenizer does not load"):
        prepare(src)


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer.json", "adapter_config.json"])
def test_a_file_with_a_stray_byte_is_refused_and_not_read_as_latin_1(name, chatty, prepare, tmp_path):
    src = shutil.copytree(chatty, tmp_path / "adapter")
    (src / name).write_bytes((src / name).read_bytes() + b" \xe9 ")
    with pytest.raises(AdapterRefused, match=f"{name} is not .* byte 0xe9"):
        prepare(src)
