import json
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import javaproperties
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorahost.errors import SettingsError
from lorahost.settings import Settings, environment, load_settings
from lorahost.settings.flags import tgi
from lorahost.settings.flags.command_line import CommandLine, split_words
from lorahost.settings.names import ALIASES, OWN_KEYS, flag_name
from lorahost.settings.properties import MAX_BYTES, format_properties, parse_properties
from lorahost.settings.vllm_options import option_kinds

DOCS = Path(__file__).parents[1] / "docs"
CLEAN = "option.enable_lora=true\noption.max_loras=7\noption.dtype=fp16\noption.model_id=s3://b/m\n"


@pytest.fixture
def load(tmp_path):
    def run(text="", flags=(), **variables):
        (tmp_path / "serving.properties").write_bytes(text if isinstance(text, bytes) else text.encode())
        line = CommandLine(str(tmp_path), split_words(flags, {})[0])
        return load_settings(command_line=line, variables=variables)

    return run


@pytest.mark.parametrize(
    "typed",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("true", "True").replace("fp16", "FP16").replace("option", "Option"),
        CLEAN.replace("=", " = ").replace("\n", "  \n\n  "),
        CLEAN.replace("=", "\u00a0=\u00a0"),
        CLEAN.replace("=", ": "),
        CLEAN.replace("=", " "),
        CLEAN.replace("=", '="').replace("\n", '"\n'),
        CLEAN.replace("\n", "  # why\n"),
        CLEAN.replace("=", "=\\\n    "),
        "! a comment\noption.max_loras=1\n" + CLEAN.rstrip(),
        ("# caf\xe9\n" + CLEAN).encode("latin-1"),
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(typed, load):
    clean = load(CLEAN)
    assert (clean.settings.max_loras, clean.settings.dtype) == (7, "float16")
    assert load(typed) == clean


@given(
    value=st.text("a\u00e9\u00c3\u00a9\u00df\u4e0a\U0001f600", min_size=1, max_size=6),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "latin-1"]),
)
def test_a_value_reads_the_same_in_every_encoding(value, encoding):
    with suppress(UnicodeEncodeError):
        assert parse_properties(f"# caf\u00e9\nkey={value}\n".encode(encoding)) == {"key": value}


@pytest.mark.parametrize(
    ("data", "value"),
    [
        (b"", None),
        (b"\xef\xbb\xbf", None),
        (b"\xfe\xff" + "key=\u4e0a".encode("utf-16-be"), "\u4e0a"),
        (b"\xef\xbb\xbfkey=caf\xe9", "caf\u00e9"),
        (b"key=\x80\x9d", "\x80\x9d"),
        (b'# <?xml encoding="koi8-r"?><meta charset="koi8-r">\nkey=caf\xe9', "caf\u00e9"),
        # A shell has added a line end to a file that PowerShell wrote.
        ("key=caf\u00e9\r\n".encode("utf-16") + b"\n", "caf\u00e9"),
    ],
)
def test_odd_files_read_as_they_did_in_the_first_release(data, value):
    assert parse_properties(data) == ({"key": value} if value else {})


def test_precedence(load):
    def degree(*text, **variables):
        return load(*text, **variables).settings.tensor_parallel_degree

    variables = {"SM_NUM_GPUS": "1"}
    assert degree(**variables) == 1
    assert degree(**(variables := variables | {"TENSOR_PARALLEL_DEGREE": "2"})) == 2
    assert degree(**(variables := variables | {"OPTION_TENSOR_PARALLEL_DEGREE": "4"})) == 4
    assert degree("option.tensor_parallel_degree=max", **variables) == "max"
    assert degree("option.tensor_parallel_degree=max", ["--num-shard", "8"], **variables) == 8
    assert degree(OPTION_TENSOR_PARALLEL_DEGREE="__MAEVE_EMPTY_STRING_PLACEHOLDER__") is None

    text = "option.predict_timeout=5\njob_queue_size=3"
    limits = load(text, SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS="9", SERVING_JOB_QUEUE_SIZE="4").settings
    assert (limits.predict_timeout, limits.job_queue_size) == (9, 3)
    assert load(SAGEMAKER_MAX_PAYLOAD_IN_MB="6").settings.max_request_size == 6 * 2**20


def test_djls_names(load):
    loaded = load(
        "engine=Python\noption.rolling_batch=lmi-dist\noption.s3url=s3://b/m\noption.quantization=AWQ\n"
        "option.max_rolling_batch_prefill_tokens=512\nenv=A=1,B=x=y"
    )
    settings = loaded.settings
    assert (settings.model_id, settings.quantize, settings.tgi_compat) == ("s3://b/m", "awq", False)
    assert settings.engine_options == {"max_num_batched_tokens": "512"}
    assert {name: value.get_secret_value() for name, value in settings.env.items()} == {"A": "1", "B": "x=y"}
    assert loaded.warnings == ["Ignored, as they mean nothing here: 'engine', 'rolling_batch'."]


def test_a_folder_in_hf_model_id_brings_its_own_properties(load, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/serving.properties").write_text("option.max_loras=9")
    assert load(HF_MODEL_ID=str(tmp_path / "other")).settings.max_loras == 9


def test_tgis_variables_and_flags(load):
    variables = {
        "HF_MODEL_ID": "org/m",
        "LORA_ADAPTERS": "org/a, b=/data/b,org/c@v2",
        "MAX_TOTAL_TOKENS": "190",
    }
    settings = load(**variables).settings
    assert settings.lora_adapters == (("org/a", "org/a"), ("b", "/data/b"), ("org/c", "org/c@v2"))
    assert settings.tgi_compat and settings.engine_options == {"max_model_len": "190"}
    assert not load("option.tgi_compat=false", **variables).settings.tgi_compat
    assert not load(HF_MODEL_ID="org/m", DTYPE="float16").settings.tgi_compat

    loaded = load("", ["--model-id=org/m", "--trust-remote-code", "--cuda-graphs", "0", "--max-best-of", "3"])
    assert (loaded.settings.trust_remote_code, loaded.settings.max_best_of) == (True, 3)
    assert loaded.settings.tgi_compat and "--cuda-graphs" in loaded.warnings[0]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"text": "option.max_loras=many"}, "option.max_loras='many' (from serving.properties)"),
        ({"OPTION_GPU_MEMORY_UTILIZATION": "90"}, "(from OPTION_GPU_MEMORY_UTILIZATION): must be above 0"),
        ({"text": "option.dtype=int8"}, "'bfloat16'"),
        ({"text": "option.max_num_seqs=1\noption.max_rolling_batch_size=2"}, "They are one setting"),
        ({"text": "option.max_cpu_loras=1"}, "at least option.max_loras=4"),
        ({"text": "option.entryPoint=djl_python.transformers_neuronx"}, "set-up for AWS Neuron"),
        ({"text": "option.rolling_batch=trtllm"}, "set-up for TensorRT-LLM"),
        ({"text": "engine=DeepSpeed"}, "set-up for DeepSpeed"),
        ({"text": "option.model_id=C:\\users"}, "literal backslash"),
        ({"text": "#" * (MAX_BYTES + 1)}, "larger than 1 MiB"),
        ({"MAX_INPUT_TOKENS": "1", "MAX_INPUT_LENGTH": "1"}, "set only one"),
        ({"LORA_ADAPTERS": "a=b=c"}, "id[=path][@revision]"),
        ({"flags": ["--num-shards", "2"]}, "Did you mean --num-shard?"),
        ({"flags": ["--model-id"]}, "needs a value"),
    ],
)
def test_refusals_name_the_cause(given, message, load):
    with pytest.raises(SettingsError, match=re.escape(message)):
        load(**given)


def test_a_misspelt_key_gets_the_nearest(load):
    assert load("option.max_lora_rnak=8").warnings[0].endswith("Did you mean option.max_lora_rank?")


def test_the_command_masks_secrets_and_imports_nothing_heavy(load, tmp_path):
    load("option.max_loras=7\noption.api_key=hunter2\nenv=TOKEN=hunter2")
    command = [sys.executable, "-X", "importtime", "-m", "lorahost", "settings", tmp_path]
    plain, as_json = (
        subprocess.run(
            [*command, *flag], env={"HF_TOKEN": "hunter2"}, capture_output=True, text=True, check=True
        )
        for flag in ((), ["--json"])
    )
    assert re.search(r"option.max_loras +7 +serving.properties", plain.stdout)
    assert json.loads(as_json.stdout)["settings"]["option.hf_token"]["from"] == "HF_TOKEN"
    assert "hunter2" not in plain.stdout + as_json.stdout
    assert not re.search(r"\| +(torch|vllm|boto3|huggingface_hub)$", plain.stderr, re.MULTILINE)


@given(
    st.dictionaries(
        st.from_regex(r"[a-z.:= ]{0,5}[a-z]", fullmatch=True).map(str.strip), st.text("aé😀\\=:!\n")
    )
)
def test_what_java_would_write_is_read(values):
    values = {key: value.strip() for key, value in values.items()}
    assert parse_properties(javaproperties.dumps(values).encode("latin-1")) == values
    assert parse_properties(format_properties(values)) == values


@given(
    key=st.sampled_from([*OWN_KEYS, *ALIASES, *option_kinds()]),
    value=st.text(max_size=8) | st.sampled_from(["-1", "1e999", "nan", "{", "[]", "9" * 5000, "a=b", "²"]),
)
def test_any_value_is_taken_or_refused_by_name(key, value):
    with suppress(SettingsError):
        loaded = load_settings(Path(__file__).parent, options={key: value}, variables={})
        assert loaded.warnings == [] or key == "task"


def test_the_reference_has_every_setting_with_its_default():
    rows = dict(
        re.findall(r"^\| `([a-z_]+)` \| ([^|]*) \|", (DOCS / "settings.md").read_text(), re.MULTILINE)
    )
    assert rows.keys() == set(OWN_KEYS)
    defaults = Settings(folder=Path())
    for key, shown in rows.items():
        # A default that is worked out at start-up is described in words.
        written = {key: shown.strip("`")} if shown.startswith("`") else {}
        assert bool(written) == (getattr(defaults, key) not in (None, (), {})), key
        assert Settings(folder=Path(), **written) == defaults, key


def test_the_docs_name_every_alias_variable_and_flag():
    reference, from_tgi = ((DOCS / name).read_text() for name in ("settings.md", "migrate-from-tgi.md"))
    for name in (*ALIASES, *environment._FALLBACKS, *environment._OVERRIDES):
        assert f"`{name}`" in reference
    for name in (*environment.TGI_VARIABLES, "--json-output", *map(flag_name, tgi.IGNORED)):
        assert f"`{name}`" in from_tgi
