"""Starts an image as SageMaker does, and checks that it serves an adapter from S3 and stops cleanly."""

import argparse
import json
import logging
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import boto3
from botocore.exceptions import BotoCoreError, ClientError
from checks import ADAPTER, PROMPT, STOP_SECONDS, TOKENS, Server, expect
from engines import CPU_IMAGE, ROOT, Engine, Launch, SmokeFailure, choose_engine
from moto.server import ThreadedMotoServer

BUCKET = "smoke"
LOG = ROOT / "build/smoke.log"
# Has no name and no home in the image.
NOBODY = 4321
DUMMY_AWS = {
    "AWS_ACCESS_KEY_ID": "smoke",
    "AWS_SECRET_ACCESS_KEY": "smoke",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


@contextmanager
def step(title: str) -> Iterator[None]:
    print(f"{title} ...", end=" ", flush=True)
    started = time.monotonic()
    yield
    print(f"ok ({time.monotonic() - started:.1f} s)", flush=True)


@contextmanager
def local_s3() -> Iterator[dict[str, str]]:
    """Points this process at an S3 on loopback, and yields the variables that do the same for another."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    variables = DUMMY_AWS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}"}
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(variables)
    try:
        boto3.client("s3").create_bucket(Bucket=BUCKET)
        yield variables
    finally:
        server.stop()


def upload(folder: Path, prefix: str) -> str:
    s3 = boto3.client("s3")
    for file in filter(Path.is_file, folder.rglob("*")):
        s3.upload_file(str(file), BUCKET, f"{prefix}/{file.relative_to(folder)}")
    return f"s3://{BUCKET}/{prefix}"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def check_contract(engine: Engine, image: str) -> None:
    """The run itself stays on loopback, so the image's own address is read rather than tried."""
    config = engine.config(image)
    expect(bool(config.get("Entrypoint")), "The image has no ENTRYPOINT to take the argument `serve`.")
    expect("LORAHOST_HOST=0.0.0.0" in config["Env"], "The image does not set LORAHOST_HOST=0.0.0.0.")


def prepare(engine: Engine, launch: Launch, work: Path, model: Path | None) -> Launch:
    """Makes the adapter and, if none is given, the model. Returns the launch with that model in place."""
    volumes = [
        f"{work}:/scratch",
        f"{ROOT}/container/smoke:/smoke:ro",
        f"{ROOT}/tests:/smoke-support/tests:ro",
    ]
    tool = replace(launch, volumes=volumes, variables={"PYTHONPATH": "/smoke-support"})
    # These two stand in for the entry point, which gives a user id without a name or a home both.
    python = replace(tool, entrypoint="python3", variables=tool.variables | {"HOME": "/tmp", "USER": "smoke"})
    if model:
        mounted = f"{model.resolve()}:/opt/ml/model:ro"
        with step("Make an adapter for the model"):
            engine.run(
                replace(python, arguments=["/smoke/fixtures.py", "given"], volumes=[*volumes, mounted])
            )
        return replace(launch, volumes=[mounted])

    with step("Make a tiny Llama and an adapter"):
        engine.run(replace(python, arguments=["/smoke/fixtures.py", "tiny", PROMPT, str(TOKENS)]))
    with step("Shard it, and move the chunks to S3 as `lorahost deploy` does"):
        shard = [
            "shard",
            "/scratch/source",
            "/scratch/model",
            "--tensor-parallel-degree=1",
            "--dtype=float32",
        ]
        engine.run(replace(tool, arguments=shard))
        upload(work / "model/shards", "model/shards")
        shutil.rmtree(work / "model/shards")
    variables = launch.variables | {"SM_FAST_MODEL_LOADER_S3_URI": f"s3://{BUCKET}/model"}
    return replace(launch, volumes=[f"{work}/model:/opt/ml/model:ro"], variables=variables)


def exercise(server: Server, work: Path) -> None:
    with step("Register the adapter from S3"):
        server.register(upload(work / "adapter", "adapter"))
    with step("invoke_endpoint answers as the adapter, and without it as the base"):
        answers = {"base": server.tokens(None), "adapter": server.tokens(ADAPTER)}
        expect(answers["adapter"] != answers["base"], f"The adapter answers as the base: {answers}")
    if (work / "expected.json").exists():
        with step("Both answers are the tokens that transformers generates"):
            expected = json.loads((work / "expected.json").read_text())
            expect(answers == expected, f"Expected {expected}, and got {answers}.")
    with step("invoke_endpoint_with_response_stream streams the adapter's answer"):
        streamed = server.streamed_tokens(ADAPTER)
        expect(streamed == answers["adapter"], f"Expected {answers['adapter']}, and got {streamed}.")


def smoke(engine: Engine, work: Path, image: str | None, model: Path | None) -> None:
    if not image:
        with step(f"Build the CPU image with {engine.name} (minutes, the first time)"):
            engine.build()
    image = image or CPU_IMAGE
    check_contract(engine, image)
    # Root may be the only one who can read a model that root brings.
    user, port = os.getuid() or (0 if model else NOBODY), free_port()
    with local_s3() as aws:
        variables = aws | {
            "SAGEMAKER_BIND_TO_PORT": str(port),
            "LORAHOST_HOST": "127.0.0.1",
            "OPTION_ENABLE_LORA": "true",
        }
        launch = prepare(engine, Launch(image, ["serve"], user, [], variables), work, model)
        server = Server(boto3.Session(), port)
        with engine.start(launch) as process:
            with step(f"Start with `serve` as user {user} on a read-only /opt/ml/model, until /ping passes"):
                server.wait_for_ping(process)
            if image == CPU_IMAGE:
                with step("The model runs on the compiled kernels"):
                    expect(b"The compiled kernels run on" in LOG.read_bytes(), "The log does not say so.")
            exercise(server, work)
            with step("SIGTERM ends it with status 0"):
                engine.terminate()
                expect(process.wait(STOP_SECONDS) == 0, f"It ended with status {process.returncode}.")


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/smoke", description=__doc__)
    parser.add_argument("--image", help="an image on this machine, in place of building the CPU image")
    parser.add_argument("--model", type=Path, help="a model folder, in place of a tiny random Llama")
    parser.add_argument("--gpus", help="passed to `docker run`, such as `all`")
    options = parser.parse_args()
    if options.model and not options.model.is_dir():
        parser.error(f"{options.model} is not a folder")

    LOG.parent.mkdir(exist_ok=True)
    with LOG.open("wb") as log, tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch, "work")
        work.mkdir()
        work.chmod(0o777)
        try:
            smoke(choose_engine(log, Path(scratch), options.gpus), work, options.image, options.model)
        except (SmokeFailure, BotoCoreError, ClientError, subprocess.TimeoutExpired, OSError) as failure:
            tail = "\n".join(LOG.read_text(errors="replace").splitlines()[-40:])
            print(f"FAILED: {failure}\n\nThe end of {LOG}:\n{tail}", file=sys.stderr)
            return 1
    print(f"The smoke test passed. The log is in {LOG.relative_to(ROOT)}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
