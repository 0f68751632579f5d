"""The argument, flags, config files and SM_VLLM_* variables. tests/engine holds them to vLLM's parser."""

import json
import re
import shlex
import sys
from contextlib import suppress
from pathlib import Path

import boto3
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from typer.main import get_command
from typer.testing import CliRunner

from lorahost import cli
from lorahost.adapters.sources.discovery import base_names
from lorahost.commands import batch, serve
from lorahost.errors import SettingsError
from lorahost.settings import load_settings
from lorahost.settings.flags.command_line import CommandLine, split_words
from lorahost.settings.flags.table import OTHER_SPELLINGS, Arity, arities, find_flag
from lorahost.settings.flags.vllm_server import SERVER_FLAGS
from lorahost.settings.names import OWN_KEYS, flag_name
from lorahost.startup import configuration
from tests.support.command_line import load
from tests.support.server import upload

DOCS = Path(__file__).parents[1] / "docs"
CONFIG = "model: org/m\nmax-loras: 7\nenable-lora: true\nlora-modules:\n  - a=/caf\xe9\n"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    """An empty working folder, but for the model folder models/llama. /opt/ml/model is its `default`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lorahost.settings.loading.DEFAULT_FOLDER", tmp_path / "default")
    for folder in ("default", "models/llama"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "models/llama/config.json").write_text("{}")
    return tmp_path


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs `lorahost` in this process, and returns what it printed."""
    monkeypatch.setattr(configuration, "configure_logging", lambda _: None)

    def run(line, status=0):
        ended = []
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["lorahost", *shlex.split(line)])
            patch.setattr(cli.os, "_exit", ended.append)
            cli.main()
        printed = "".join(capsys.readouterr())
        assert ended == [status], printed
        return printed

    return run


def refusal(line, **variables):
    with pytest.raises(SettingsError) as caught:
        load(line, **variables)
    return str(caught.value)


@pytest.mark.parametrize("model", ["org/model", "org/model@v2", "s3://bucket/base/"])
@pytest.mark.parametrize("form", ["{}", "--model {}", "--dtype half {}"])
def test_a_remote_model_is_served_under_its_name_as_by_vllm(model, form):
    loaded = load(form.format(model), HF_MODEL_ID="other/m", MODEL_ID="other/m")
    settings = loaded.settings
    assert (settings.model_id, settings.served_model_name) == (model, model)
    assert (settings.tensor_parallel_degree, settings.tgi_compat, loaded.warnings) == (1, False, [])


def test_vllms_defaults_give_way_to_any_setting():
    settings = load("org/m", OPTION_SERVED_MODEL_NAME="x", SM_NUM_GPUS="4").settings
    assert (settings.served_model_name, settings.tensor_parallel_degree) == ("x", 4)
    assert load("org/m --chunks-uri s3://b/c").settings.tensor_parallel_degree is None
    assert [load(f"org/m --max-cpu-loras {n}").settings.max_loras for n in (2, 9)] == [2, 4]


def test_a_folder_keeps_its_released_defaults(here):
    settings = load("models/llama --max-loras 2").settings
    assert (settings.folder, settings.model_id) == (here / "models/llama", None)
    assert (settings.served_model_name, settings.tensor_parallel_degree) == ("lmi", None)
    assert load("models/llama", HF_MODEL_ID="org/m").settings.model_id == "org/m"
    assert load("--model-id org/m").settings.served_model_name == "lmi"


def test_requests_may_use_every_name_of_the_base():
    assert {"a", "b,c", "org/m"} <= base_names(load("org/m --served-model-name a b,c").settings)
    assert "./models/llama/" in base_names(load("./models/llama/").settings)
    assert "default" in base_names(load("default --enable-lora").settings)
    assert "default" not in base_names(load("default --dtype float16").settings)


def test_a_folder_in_the_model_flag_brings_its_properties(here):
    (here / "models/llama/serving.properties").write_text("option.tensor_parallel_degree=2")
    loaded = load("--model models/llama")
    assert loaded.settings.model_source == str(here / "models/llama")
    assert (loaded.settings.served_model_name, loaded.settings.tensor_parallel_degree) == ("models/llama", 2)
    assert loaded.origins["tensor_parallel_degree"] == "serving.properties in --model"


def test_a_flags_relative_paths_start_at_the_working_folder(here):
    for folder in ("a", "default/a"):
        (here / folder).mkdir()
    (here / "tenants.yaml").touch()
    settings = load("org/m --lora-modules a=a b=org/b --tenants tenants.yaml").settings
    assert settings.lora_adapters == (("a", str(here / "a")), ("b", "org/b"))
    assert settings.tenants_location == str(here / "tenants.yaml")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("models/lama", "'models/lama' is not a folder. Did you mean models/llama?"),
        ("model/llama", "Did you mean models/llama?"),
        ("./models/lama/", "Did you mean ./models/llama?"),
        ("--model /no/such/folder", "'/no/such/folder' is not a folder. Name the folder"),
        ("a/b/c", "is not a folder. Name the folder"),
        ("models/llama/config.json", "name the folder that holds it"),
        ("gs://bucket/m", "is not a folder, an s3:// prefix or a hub id"),
        ("org/a --model org/b", "The argument and --model both name the model"),
        ("--max-lora-rnak 8", "Unknown flag '--max-lora-rnak'. Did you mean --max-lora-rank?"),
        ("--tp 2", "Did you mean -tp?"),
        ("-max-loras 2", "Did you mean --max-loras?"),
        ("--max-lora 2", "--max-lora-rank or --max-loras?"),
        ("--zzz", "docs/settings.md lists the flags"),
        ("--max-loras", "--max-loras needs a value"),
        ("--max-loras -tp 2", "--max-loras needs a value"),
        ("--max-loras many", "option.max_loras='many' (from --max-loras)"),
        ("--max-loras.x 1", "takes no JSON"),
        ("--hf-overrides..a 1", "none of them empty"),
        pytest.param(f"--hf-overrides{'.a' * 2000} 1", "1 to 16 keys", id="deep"),
        ("--max-model-len 0", "must be above 0"),
        ("--no-enable-lora=false", "takes no value"),
        ("--api-key ''", "is given an empty one"),
        ("--api-key a ''", "is given an empty one"),
        ("--admin-key=", "is given an empty one"),
        ("--other-api-keys a", "needs option.api_key"),
        ("--num-shard 2 -tp 4", "-tp and --num-shard are one setting"),
        ("--lora-modules a=p org/model", "The model goes before the flags"),
        ("--lora-modules a=p,b=q", "with spaces between"),
        ("""--lora-modules '{"name": "a"}'""", "NAME=PATH"),
        ("--ssl-certfile cert.pem", "--ssl-certfile is refused: lorahost speaks plain HTTP"),
        ("--middleware auth.Check", "--middleware is refused"),
        ("--uds /run/vllm.sock", "--uds is refused"),
        ("--config absent.yaml", "Cannot read the config file 'absent.yaml'"),
        ("--config a.yaml --config b.yaml", "--config is given twice"),
    ],
)
def test_refusals_name_the_cause_and_the_fix(line, message):
    assert message in refusal(line)


def test_a_name_that_may_be_a_folder_or_a_hub_id():
    assert load("--model models/lama").settings.model_id == "models/lama"
    for typed in ("gpt2", "models/qwen"):
        assert load(typed).warnings == [f"There is no folder '{typed}', so it is taken for a hub id."]


@pytest.mark.parametrize(
    ("line", "is_on"),
    [
        ("default --dtype float16 --trust-remote-code --api-key k", True),
        ("--model-id org/m --max-loras 8", True),
        ("org/m --num-shard 2", True),
        ("default --port 80", False),
        ("default --dtype float16 --max-model-len 4096", False),
        ("org/m --dtype float16 --trust-remote-code --api-key k", False),
        ("--model-id org/m --no-tgi-compat", False),
    ],
)
def test_only_tgis_command_lines_turn_its_replies_on(line, is_on):
    assert load(line).settings.tgi_compat == is_on


def test_the_flags_that_mean_one_thing_to_tgi_and_another_here():
    for_tgi = load("--model-id org/m --master-addr localhost --env --sharded true")
    assert (for_tgi.settings.engine_options, for_tgi.settings.env) == ({}, {})
    assert all(flag in for_tgi.warnings[0] for flag in ("--master-addr", "--env", "--sharded"))
    here = load("--model-id org/m --master-addr node-0 --nnodes 2 --env A=1")
    assert here.settings.engine_options["master_addr"] == "node-0" and list(here.settings.env) == ["A"]
    assert load("--api-key -x9").settings.api_key.get_secret_value() == "-x9"


@pytest.mark.parametrize("name", SERVER_FLAGS)
def test_each_flag_of_vllms_server_does_what_the_docs_say(name):
    flag = flag_name(name)
    (row,) = re.findall(
        rf"^\| (Refused|Warning|Accepted) \|[^|]*`{flag}`", (DOCS / "settings.md").read_text(), re.M
    )
    is_switch = arities()[name] is Arity.SWITCH
    words = [flag] if is_switch else [flag, "1"]
    if row == "Refused":
        assert refusal(words).startswith(f"{flag} is refused")
    else:
        assert [text.split(". ")[0] for text in load(words).warnings] == [f"{flag} is ignored"] * (
            row == "Warning"
        )
    if is_switch:
        assert load(f"--no-{flag[2:]}") == load("")


@pytest.mark.parametrize("key", OWN_KEYS)
def test_each_setting_is_a_flag(key):
    def outcome(**given):
        with suppress(SettingsError):
            return getattr(load_settings(variables={}, **given).settings, key)

    # Any other --env is TGI's.
    values = (
        ["a=b"] if key == "env" else ["true", "false", "7", "a=b", "float16", "json", "sse", "dora", "embed"]
    )
    base = {"api_key": "k"}
    expected = [outcome(options=base | {key: value}) for value in values]
    lines = (CommandLine(None, split_words([f"{flag_name(key)}={value}"], {})[0]) for value in values)
    assert [outcome(options=base, command_line=line) for line in lines] == expected
    assert any(value not in (None, outcome()) for value in expected)


def test_precedence(here):
    (here / "c.yaml").write_text("port: 6")
    variables, ports = {}, []
    for number, name in enumerate(("PORT", "SM_VLLM_PORT", "OPTION_PORT", None, "SAGEMAKER_BIND_TO_PORT"), 1):
        if name:
            variables[name] = str(number)
        else:
            (here / "default/serving.properties").write_text(f"option.port={number}")
        ports.append(load("", **variables).settings.port)
    ports += [load(line, **variables).settings.port for line in ("--config c.yaml", "-p7 --config c.yaml")]
    assert ports == [1, 2, 3, 4, 5, 6, 7]


def test_a_count_is_handed_on_as_every_reader_of_the_settings_takes_it():
    lengths = (load(f"--max-model-len {text}").settings.engine_options for text in ("4K", "4_000", "Auto"))
    assert [options["max_model_len"] for options in lengths] == ["4096", "4000", "auto"]


def test_a_key_that_is_replaced_takes_its_flags_other_keys_with_it():
    variables = {"SM_VLLM_API_KEY": '["old", "older"]'}
    assert len(load_settings(variables=variables).settings.other_api_keys) == 1
    replaced = load_settings(variables=variables | {"OPTION_API_KEY": "new"}).settings
    assert (replaced.api_key.get_secret_value(), replaced.other_api_keys) == ("new", ())


def test_a_key_that_looks_like_a_flag_is_not_quoted():
    with pytest.raises(SettingsError, match="after a key") as raised:
        split_words(["--api-key", "first", "-Xsecret"], {})
    assert "secret" not in str(raised.value)


def test_vllms_own_variables():
    def key(*line, **variables):
        return load(line, VLLM_API_KEY="v", **variables).settings.api_key.get_secret_value()

    assert (key(), key(API_KEY="a"), key("--api-key", "f")) == ("v", "a", "f")
    resolver = {"VLLM_LORA_RESOLVER_CACHE_DIR": "/store"}
    assert load("", **resolver).settings.adapter_store is None
    loaded = load("", VLLM_ALLOW_RUNTIME_LORA_UPDATING="True", **resolver)
    assert (loaded.settings.adapter_store, loaded.warnings) == ("/store", [])
    assert "Set option.admin_key" in load("", VLLM_ALLOW_RUNTIME_LORA_UPDATING="0").warnings[0]
    assert not load("--admin-key k", VLLM_ALLOW_RUNTIME_LORA_UPDATING="0").warnings


@pytest.mark.parametrize(
    ("name", "value", "flags"),
    [
        ("TENSOR_PARALLEL_SIZE", "4", "-tp 4"),
        ("ENABLE_LORA", "True", "--enable-lora"),
        ("ENFORCE_EAGER", "", "--enforce-eager"),
        ("ENABLE_PREFIX_CACHING", "false", ""),
        ("NO_ENABLE_PREFIX_CACHING", "true", "--no-enable-prefix-caching"),
        ("MAX_MODEL_LEN", "__MAEVE_EMPTY_STRING_PLACEHOLDER__", ""),
        ("SERVED_MODEL_NAME", "a b", "--served-model-name 'a b'"),
        ("SERVED_MODEL_NAME", '["a", "b"]', "--served-model-name a b"),
        ("CUDAGRAPH_CAPTURE_SIZES", "[1, 2]", "--cudagraph-capture-sizes 1 2"),
        ("LORA_MODULES", "a=/p", "--lora-modules a=/p"),
        ("LORA_MODULES", "[ ]", ""),
        ("LORA_MODULES", '["a=/p", {"name": "b", "path": "/q"}]', "--lora-modules a=/p b=/q"),
        (
            "LORA_MODULES",
            '{"name": "a", "path": "/p"} {"name": "b", "path": "/q"}',
            "--lora-modules a=/p b=/q",
        ),
        ("LIMIT_MM_PER_PROMPT", '{"image": 6}', "--limit-mm-per-prompt.image 6"),
        ("ALLOWED_ORIGINS", '["a", "b"]', ""),
        ("ADAPTER_STORE", "s3://b/s", "--adapter-store s3://b/s"),
    ],
)
def test_a_variable_of_awss_vllm_image_is_a_flag(name, value, flags):
    found = load("", SM_VLLM_MODEL="org/m", **{f"SM_VLLM_{name}": value})
    assert found.settings == load(f"org/m {flags}").settings


def test_the_model_is_chosen_as_awss_vllm_image_chooses_it(here):
    def model(**variables):
        settings = load("", HF_MODEL_ID="org/hub", **variables).settings
        return settings.model_source, settings.served_model_name

    assert model(SM_VLLM_SEED="1") == ("org/hub", "org/hub")
    (here / "default/config.json").write_text("{}")
    assert model(SM_VLLM_SEED="1") == (str(here / "default"),) * 2
    assert model(SM_VLLM_MODEL="org/m") == ("org/m", "org/m")
    assert model() == ("org/hub", "lmi")
    assert model(SM_VLLM_MODEL="org/m", OPTION_MODEL_ID="org/ours") == ("org/ours", "lmi")


def test_a_bad_variable_is_named():
    assert "(from SM_VLLM_MAX_LORAZ). Did you mean --max-loras?" in refusal("", SM_VLLM_MAX_LORAZ="1")
    assert "SM_VLLM_SSL_KEYFILE is refused" in refusal("", SM_VLLM_SSL_KEYFILE="key.pem")


@pytest.mark.parametrize(
    "typed",
    [
        *(CONFIG.encode(encoding) for encoding in ("utf-8-sig", "utf-16")),
        CONFIG.replace("\n", "\r\n"),
        CONFIG.replace(" ", "\xa0"),
        CONFIG.replace("\n", "  # why\n").replace("max-", "max_").replace("true", "Yes"),
        "---\n" + CONFIG.replace("7", '"7"').replace("true", '"True"') + "revision:\n",
        CONFIG.replace("a=/caf\xe9", "{name: a, path: /caf\xe9}"),
        json.dumps(yaml.safe_load(CONFIG)),
    ],
)
def test_a_config_file_as_people_save_it(typed, here):
    (here / "c.yaml").write_bytes(typed if isinstance(typed, bytes) else typed.encode())
    expected = load("org/m --max-loras 7 --enable-lora --lora-modules a=/caf\xe9").settings
    assert load("--config c.yaml").settings == expected


def test_a_config_files_text_stays_as_typed(here):
    (here / "c.yaml").write_text("model: org/m\nrevision: 1.10\napi-key: 0123\nserved-model-name: 2026-01-01")
    settings = load("--config c.yaml").settings
    assert (settings.revision, settings.served_model_name) == ("1.10", "2026-01-01")
    assert settings.api_key.get_secret_value() == "0123"
    assert load("models/llama --config c.yaml").settings.model_id is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("port: 1\nmax-lorass: 2", "on line 2 of c.yaml. Did you mean --max-loras?"),
        ("max-loras: [1, 2]", "max-loras in c.yaml takes one value"),
        ("max-loras: true", "max-loras in c.yaml needs a value"),
        ("# port: 1", "c.yaml is empty"),
        ("max-loras=2", "is not a mapping"),
        ("port: 1\napi-key: 'hunter2", "Line 2 of c.yaml is not valid YAML"),
        ("api-key:", "has no key"),
        ("admin-key: no", "has no key"),
        ("config: c.yaml", "cannot name another"),
        ("ssl-keyfile: k.pem", "ssl-keyfile in c.yaml is refused"),
        ("hf-overrides: &a {b: *a}", "cannot be written as JSON"),
        ("hf-overrides: {a: !!python/name:os.system ''}", "is not valid YAML"),
        ("- " * 2000, "nested too deeply"),
        ("port: \0", "control character"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_config_file_is_refused_by_line(text, message, here):
    (here / "c.yaml").write_text(text)
    found = refusal("--config c.yaml")
    assert message in found and "hunter2" not in found


TEXT = st.text("a1 ,=.#'\"{[\\\xe9", min_size=1, max_size=6).map(lambda text: f"x{text}x")
VALUES = {
    "max_loras": st.integers(1, 99),
    "seed": st.integers(-9, 9),
    "max_model_len": st.integers(1, 10**6),
    "gpu_memory_utilization": st.sampled_from([0.25, 0.9]),
    "enforce_eager": st.booleans(),
    "trust_remote_code": st.booleans(),
    "revision": TEXT,
    "admin_key": TEXT,
    "served_model_name": st.lists(TEXT, min_size=1, max_size=3),
    "api_key": st.lists(TEXT, min_size=1, max_size=3),
}


@given(values=st.fixed_dictionaries({}, optional=VALUES), choices=st.randoms(use_true_random=False))
def test_any_spelling_and_order_gives_the_values_that_were_meant(values, choices):
    words, variables = ["org/m"], {}
    for name, value in choices.sample(list(values.items()), len(values)):
        name = f"no_{name}" if value is False else name
        flag = choices.choice([flag_name(name), f"--{name}"])
        items = [] if isinstance(value, bool) else value if isinstance(value, list) else [str(value)]
        words += [f"{flag}={items[0]}"] if len(items) == 1 and choices.random() < 0.5 else [flag, *items]
        variables[f"SM_VLLM_{name.upper()}"] = (
            json.dumps(items) if items is value else "".join(items) or "true"
        )
    settings = load(words).settings
    assert load("org/m", **variables).settings == settings
    found = dict(settings) | {name: json.loads(text) for name, text in settings.engine_options.items()}
    found["served_model_name"] = [settings.served_model_name, *settings.other_model_names]
    found["api_key"] = [key.get_secret_value() for key in (settings.api_key, *settings.other_api_keys) if key]
    found["admin_key"] = settings.admin_key and settings.admin_key.get_secret_value()
    assert {name: found[name] for name in values} == values


FLAGS = st.sampled_from([*map(flag_name, arities()), *OTHER_SPELLINGS, "--", "-", "--lora-modules"])
ODD = st.text(max_size=5) | st.sampled_from(
    ["-1", "None", "{", "[1]", "[{}]", "9" * 5000, "9" * 400 + "k", "a=b"]
)
ENDINGS = st.sampled_from(["", "", "", "=", ".a", ".a+=", ".a" * 2000 + "="])


@given(st.lists(st.tuples(FLAGS, ENDINGS, st.lists(ODD, max_size=2)), max_size=3))
def test_any_words_are_taken_or_refused_with_a_reason(groups):
    words = [word for flag, ending, values in groups for word in (flag + ending, *values)]
    with suppress(SettingsError):
        flags, rest = split_words(words, {"--json": False})
        assert set(rest) <= set(words)
        load_settings(command_line=CommandLine(rest[0] if rest else None, flags), variables={})


def test_serve_and_batch_get_the_same_settings(run, monkeypatch):
    got = []
    monkeypatch.setattr(serve, "serve", got.append)
    monkeypatch.setattr(batch, "run_batch", lambda one, *_, **__: got.append(one) or batch.BatchReport("", 0))
    flags = "-tp 2 -pp 2 -p 9000 --lora-modules a=/p b=/q --host ::1"
    run(f"serve org/m {flags}")
    run(f"batch org/m in.jsonl out.jsonl {flags} --overwrite")
    assert got == [load(f"org/m {flags}").settings] * 2
    assert (got[0].port, got[0].host, got[0].pipeline_parallel_degree) == (9000, "::1", 2)
    assert "'b' are the values of no flag" in run("serve org/m --enable-lora b", status=2)
    assert "Did you mean --overwrite?" in run("batch org/m a b --overwirte", status=1)


def test_settings_says_where_each_value_came_from(run, prefix, here, monkeypatch):
    bucket, _, key = prefix.removeprefix("s3://").partition("/")
    boto3.client("s3").put_object(Bucket=bucket, Key=f"{key}/serving.properties", Body=b"max_loras=3")
    (here / "c.yaml").write_text("dtype: half")
    monkeypatch.setenv("SM_VLLM_SEED", "1")
    printed = run(f"settings {prefix} --api-key hunter2 hunter3 --json -tp 2 --config c.yaml")
    found = {name: row["from"] for name, row in json.loads(printed)["settings"].items()}
    assert "hunter" not in printed
    assert {
        name.removeprefix("option."): origin for name, origin in found.items() if origin != "default"
    } == {
        "model_id": "the argument",
        "served_model_name": "implied by the argument",
        "max_loras": "serving.properties in the argument",
        "api_key": "--api-key",
        "other_api_keys": "--api-key",
        "tensor_parallel_degree": "-tp",
        "dtype": "dtype in c.yaml",
        "seed": "SM_VLLM_SEED",
    }


def test_check_takes_a_prefix_and_flags(run, tiny, prefix):
    upload(tiny("llama"), prefix)
    assert re.search(rf"OK: {prefix}.*Type +float16", run(f"check {prefix} --dtype half --deep"), re.S)
    assert "does not fit this model's" in run(f"check {prefix} -tp 3", status=1)


def commands(command=None, words=()):
    command = command or get_command(cli.app)
    below = getattr(command, "commands", {}).items()
    return [(words, command), *(found for name, one in below for found in commands(one, (*words, name)))]


def help_of(*words):
    result = CliRunner().invoke(cli.app, words, env={"COLUMNS": "80"})
    assert result.exit_code == 0, result.output
    return result.output


def test_no_help_is_cut_at_80_columns():
    for words, command in commands():
        text = help_of(*words, "--help")
        assert max(map(len, text.splitlines())) <= 80, words
        flags = [name for one in command.params if one.param_type_name == "option" for name in one.opts]
        summaries = [one.help.split("\n\n")[0] for one in getattr(command, "commands", {}).values()]
        for whole in (*flags, *summaries, *(one.help or "" for one in command.params)):
            assert "".join(whole.split()) in "".join(text.split()), (words, whole)


def test_the_help_of_serve_has_real_flags_and_an_example_that_works():
    text = help_of("serve", "--help")
    assert text == help_of("serve", "org/m", "--typo", "-h") == help_of("serve", "--help=all")
    listed = re.findall(r"^ {4}(?:-\w+, )?(--[\w-]+)", text, re.M)
    assert {"enable_lora", "lora_modules", "max_model_len"} <= {find_flag(flag).name for flag in listed}
    settings = load(text.rpartition("lorahost serve ")[2].replace("\\\n", "")).settings
    assert (settings.model_id, settings.lora_adapters) == ("org/model", (("a", "path"),))
