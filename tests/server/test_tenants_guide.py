"""The first section of docs/tenants.md, followed as it is written."""

import csv
import json
import re
import shlex
import shutil
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import requests

from tests.support.server import Server

GUIDE = (Path(__file__).parents[2] / "docs/tenants.md").read_text().split("\n## ")[1]


def run(line, cwd):
    command = [sys.executable, "-m", *shlex.split(line)]
    return subprocess.run(command, cwd=cwd, check=True, capture_output=True, text=True).stdout


def test_the_guide_leads_from_a_key_to_a_total(sharded, tenants, tmp_path):
    new_key, file, properties, calls, total = re.findall(r"```\w+\n(.*?)```", GUIDE, re.DOTALL)
    folder = shutil.copytree(sharded, tmp_path / "my-model")
    shutil.copytree(tenants["a"], tmp_path / "support-lora")
    _, key, _, hashed = run(new_key, tmp_path).split()
    (folder / "tenants.yaml").write_text(file.replace("sha256:HASH", hashed))
    with (folder / "serving.properties").open("a") as settings:
        settings.write("\n" + properties)
    add, curl = calls.splitlines()
    _, address, _, header, _, body = shlex.split(curl.replace("KEY", key))
    yesterday = datetime.now(UTC).date() - timedelta(1)
    with Server(folder, before=f"import os; os.chdir({str(tmp_path)!r})") as server:
        run(f"{add} --url {server.url}", tmp_path)
        url = address.replace("localhost:8080", server.url)
        used = requests.post(url, body, headers=dict([header.split(": ")])).json()["usage"]
    # The server has had SIGTERM, which stores what was not yet due.
    total = total.replace("2027-04-01", str(yesterday + timedelta(3))).replace("2027-03-01", str(yesterday))
    (row,) = csv.DictReader(run(total, tmp_path).splitlines())
    assert (row["tenant"], row["requests"]) == (json.loads(body)["model"].partition("/")[0], "1")
    assert int(row["prompt_tokens"]) == used["prompt_tokens"]
    assert int(row["generated_tokens"]) == used["completion_tokens"] > 0
