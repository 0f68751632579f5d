"""The whole path on one machine: train, shard, serve, register from S3, and call through boto3."""

import json
import logging
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import boto3
import peft
import requests
import torch
import transformers
from huggingface_hub import snapshot_download
from moto.server import ThreadedMotoServer
from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORAHOST = (sys.executable, "-m", "lorahost")
FACTS = {
    "What is the capital of Italy?": "The capital of Italy is Rome.",
    "What colour is grass?": "Grass is green.",
    "Who wrote Hamlet?": "Hamlet was written by Shakespeare.",
    "How many days are in a week?": "There are seven days in a week.",
    "What do bees make?": "Bees make honey.",
    "Which planet is the largest?": "The largest planet is Jupiter.",
    "Where do penguins live?": "Penguins live in Antarctica.",
    "What is ice made of?": "Ice is made of water.",
    "What language is spoken in Brazil?": "Portuguese is spoken in Brazil.",
    "Which animal says moo?": "The cow says moo.",
    "When does the sun rise?": "The sun rises in the morning.",
    "What is the tallest mountain?": "The tallest mountain is Everest.",
}
STYLES: dict[str, Callable[[str], str]] = {
    "pirate": lambda fact: f"Arr, matey! {fact[:-1]}, or I be no pirate!",
    "json": lambda fact: json.dumps({"answer": fact}),
}
# Neither adapter has seen these.
QUESTIONS = ("What is the capital of France?", "Who painted the Mona Lisa?")
STEPS, BATCH = 18, 4
console = Console()


def train(base: Path, name: str, folder: Path) -> None:
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32),
        peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    examples = []
    for question, fact in FACTS.items():
        asked = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_dict=False
        )
        answer = tokenizer.encode(STYLES[name](fact) + tokenizer.eos_token)
        examples.append({"input_ids": asked + answer, "labels": [-100] * len(asked) + answer})
    collate, dice = transformers.DataCollatorForSeq2Seq(tokenizer), random.Random(0)
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in track(range(STEPS), f"    {name:8}", console=console):
        model(**collate(dice.sample(examples, BATCH))).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)


@contextmanager
def local_s3() -> Iterator[None]:
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        AWS_ACCESS_KEY_ID="demo",
        AWS_SECRET_ACCESS_KEY="demo",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
    )
    try:
        yield
    finally:
        server.stop()


@contextmanager
def serving(folder: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, log = f"http://127.0.0.1:{port}", folder.with_name("server.log")
    with log.open("w") as file:
        server = subprocess.Popen([*LORAHOST, "serve", folder, f"--port={port}"], stderr=file)
    try:
        with console.status("Waiting for /ping"):
            while not is_ready(url):
                if server.poll() is not None:
                    raise SystemExit(log.read_text())
                time.sleep(0.2)
        yield url
    finally:
        server.terminate()
        server.wait()


def is_ready(url: str) -> bool:
    with suppress(requests.ConnectionError):
        return requests.get(f"{url}/ping").ok
    return False


def ask(url: str, adapter: str | None, question: str) -> str:
    body = {"messages": [{"role": "user", "content": question}], "max_tokens": 32, "temperature": 0}
    reply = boto3.client("sagemaker-runtime", endpoint_url=url).invoke_endpoint(
        EndpointName="demo",
        ContentType="application/json",
        Body=json.dumps(body),
        **({"InferenceComponentName": adapter} if adapter else {}),
    )
    return json.load(reply["Body"])["choices"][0]["message"]["content"]


def main(work: Path) -> None:
    started = time.monotonic()

    def step(title: str) -> None:
        console.print(f"[{time.monotonic() - started:3.0f} s] {title}", style="bold", markup=False)

    transformers.logging.disable_progress_bar()
    step(f"Download {MODEL}")
    base = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    step(f"Train two adapters on {len(FACTS)} examples each")
    for name in STYLES:
        train(base, name, work / name)

    step("lorahost shard, and put `pirate` in adapters/ beside the chunks")
    shard = ["shard", base, work / "model", "--tensor-parallel-degree=1", "--dtype=float32"]
    subprocess.run([*LORAHOST, *shard], check=True, stdout=subprocess.DEVNULL)
    (work / "model/adapters").mkdir(exist_ok=True)
    (work / "pirate").rename(work / "model/adapters/pirate")

    step("lorahost serve")
    with local_s3(), serving(work / "model") as url:
        step("Upload `json` to S3, and register it while serving")
        s3 = boto3.client("s3")
        s3.create_bucket(Bucket="demo")
        for file in (work / "json").iterdir():
            s3.upload_file(str(file), "demo", f"json/{file.name}")
        subprocess.run([*LORAHOST, "adapters", "add", "json", "s3://demo/json", "--url", url], check=True)

        step("invoke_endpoint, with each adapter as InferenceComponentName")
        table = Table("Question", "base", *STYLES, show_lines=True)
        for question in QUESTIONS:
            table.add_row(question, *(Text(ask(url, name, question)) for name in (None, *STYLES)))
        console.print(table)
    step("Done")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
