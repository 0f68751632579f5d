"""`lorahost usage` and `lorahost keys new`."""

import codecs
import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lorahost.storage import open_storage
from lorahost.usage import reader
from lorahost.usage.file_format import encode_line
from tests.usage.conftest import RECORD, records, store

STORED = Path(__file__).parents[1] / "stored/usage-1"
ALL = ["(base) 1 0 7 0 2", "acme 3 1 160 64 35", "globex 1 1 0 0 0"]


def write(location, name, lines):
    open_storage(str(location)).write(f"v1/2026-03-31/{name}", b"".join(map(encode_line, lines)))


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(STORED, tmp_path / "usage")


@pytest.mark.parametrize(
    ("flags", "rows"),
    [
        ("", ALL),
        ("--by adapter", [" 1 0 7 0 2", "acme/a 3 1 140 64 29", "acme/b 1 0 20 0 6", "globex 1 1 0 0 0"]),
        ("--by version", [" 2 1 7 0 2", "a1 2 0 110 64 24", "a2 1 1 30 0 5", "b1 1 0 20 0 6"]),
        ("--by day --by day", ["2026-03-31 3 0 137 64 32", "2026-04-01 2 2 30 0 5"]),
        (
            "--by day --by tenant --since 2026-04-01",
            ["2026-04-01 acme 1 1 30 0 5", "2026-04-01 globex 1 1 0 0 0"],
        ),
        ("--until 2026-04-01", ["(base) 1 0 7 0 2", "acme 2 0 130 64 30"]),
        (
            "--since 2026-03-31T23:59:59.999 --until 2026-04-01T00:00:00.001Z",
            ["(base) 1 0 7 0 2", "acme 1 1 30 0 5"],
        ),
        ("--since 2026-03-31T23:00-02:00", ["globex 1 1 0 0 0"]),
        ("--since 2027-01-01", []),
    ],
)
def test_the_stored_sample(flags, rows, sums):
    assert sums(STORED, *flags.split()) == rows


def test_the_table(run):
    assert run("usage", STORED, "--by=adapter", "--until=2026-04-01").out.splitlines() == [
        "ADAPTER  REQUESTS  FAILED_REQUESTS  PROMPT_TOKENS  CACHED_TOKENS  GENERATED_TOKENS",
        "-               1                0              7              0                 2",
        "acme/a          2                0            110             64                24",
        "acme/b          1                0             20              0                 6",
    ]


def test_a_request_across_two_files_counts_once(tmp_path, sums):
    write(tmp_path, "1.jsonl", [*records(2), RECORD])
    write(tmp_path, "2.jsonl", [RECORD._replace(adapter="acme/b"), RECORD._replace(request_id="last")])
    assert sums(tmp_path) == ["acme 4 0 50 20 15"]


def test_more_files_than_are_read_ahead_and_only_of_the_period(proxy, prefix, sums, monkeypatch):
    monkeypatch.setattr(reader, "READ_AHEAD", 3)
    store(prefix, [RECORD._replace(time="2026-04-01T00:00:00.000Z")])
    for record in records(8):
        write(prefix, f"{record.request_id}.jsonl", [record])
    proxy.seen.clear()
    struck = proxy.once_each("reset", "r5.jsonl")
    assert sums(prefix, "--until=2026-04-01") == ["acme 8 0 80 32 24"]
    assert struck and not any("2026-04-01" in path for _, path in proxy.seen)


def test_files_that_were_saved_again_or_copied(copy, run, sums):
    for file in copy.rglob("*.jsonl"):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    (file.parent / ".being-written.partial").write_text("{")
    assert sums(copy) == ALL
    shutil.copy(STORED / file.relative_to(copy), file.with_name("a copy.jsonl"))
    printed = run("usage", copy)
    assert printed.out == run("usage", STORED).out
    assert "a copy.jsonl" in printed.err and "counted once" in printed.err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("v1/2026-03-31/x.jsonl", b"\n" + encode_line(RECORD)[:-9], "x.jsonl: line 2 is not valid JSON"),
        ("v1/2026-03-31/x.jsonl", b"", "x.jsonl is empty"),
        ("v1/2026-03-31/x.jsonl", b" " * 5000, "x.jsonl is larger than"),
        ("v1/2026-03-31/x.jsonl.gz", b"\x1f\x8b", "x.jsonl.gz is not a .jsonl file"),
        ("v1/2026-04-02/x.jsonl", encode_line(RECORD), "x.jsonl: line 1 belongs in the folder 2026-03-31"),
        ("v1/2026-03-31 copy/x.jsonl", encode_line(RECORD), "2026-03-31 copy is not named for a day"),
        ("v1/x.jsonl", encode_line(RECORD), "x.jsonl is not in a day's folder"),
        ("x.jsonl", encode_line(RECORD), "x.jsonl is not in a day's folder"),
    ],
    ids=["cut", "empty", "large", "compressed", "another day", "no day", "above the days", "at the top"],
)
def test_damage_is_named_and_the_rest_is_summed(name, content, message, copy, run, monkeypatch):
    monkeypatch.setattr(reader, "MAX_READ_BYTES", 4000)
    open_storage(str(copy)).write(name, content)
    printed = run("usage", copy, status=1)
    assert message in printed.err and "These sums leave out" in printed.err
    assert printed.out == run("usage", STORED).out


def test_the_lines_around_a_damaged_one_count(tmp_path, run):
    write(tmp_path, "x.jsonl", [*records(1), RECORD._replace(prompt_tokens=-1), RECORD])
    printed = run("usage", tmp_path, "--csv", status=1)
    assert "line 2 has an invalid prompt_tokens" in printed.err and "acme,2,0,20,8,6" in printed.out


def test_a_missing_location_and_a_newer_format_are_errors(location, run):
    assert f"{location} does not exist" in run("usage", location, status=1).err
    store(location, [RECORD])
    open_storage(location).write("v2/_created", b"")
    printed = run("usage", location, status=1)
    assert f"{location}/v2 is in format 2" in printed.err and not printed.out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--since March", "--since 'March' is not a date"),
        ("--until=", "--until '' is not a date"),
        ("--since 2026-03-31 --until 2026-03-31", "--until must be later"),
    ],
)
def test_bad_periods(flags, message, run):
    assert message in run("usage", STORED, *flags.split(), status=1).err


def test_names_stay_text(tmp_path, run, sums):
    names = [" @a", "=1+1", "[bold]b[/bold]", 'c,"d"', "e\n\x1b[2J", "é日本", "\ud800"]
    store(tmp_path, [RECORD._replace(tenant=name) for name in names])
    shown = ["[bold]b[/bold]", 'c,"d"', r"e\n\x1b[2J", "é日本", r"\ud800"]
    assert sums(tmp_path) == [f"{name} 1 0 10 4 3" for name in ["' @a", "'=1+1", *shown]]
    assert [row.split()[0] for row in run("usage", tmp_path).out.splitlines()[1:]] == ["@a", "=1+1", *shown]


def test_the_commands_load_no_engine():
    for words in (["usage", STORED], ["keys", "new"]):
        command = [sys.executable, "-X", "importtime", "-m", "lorahost", *words]
        imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert not {"torch", "vllm", "transformers", "boto3"} & set(imports.split())


def test_new_keys(run):
    labelled = dict(line.replace(":", "", 1).split() for line in run("keys", "new").out.splitlines())
    as_json = json.loads(run("keys", "new", "--json").out)
    assert labelled["key"] != as_json["key"]
    for made in (labelled, as_json):
        assert made["hash"] == f"sha256:{hashlib.sha256(made['key'].encode()).hexdigest()}"
