"""The `lorahost` command: parsing and printing. Each command imports its work, so that --help is instant."""

import json
import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from lorahost import __version__
from lorahost.commands.adapter_subcommands import app as adapters
from lorahost.commands.printing import print_table, warn
from lorahost.commands.registry_subcommands import app as registry
from lorahost.commands.settings_command import EPILOG, SERVE_EPILOG, SettingsCommand, command_line
from lorahost.commands.whole_help import WholeHelpGroup
from lorahost.deploy.subcommands import app as deploy

if TYPE_CHECKING:
    from rich.progress import Progress

    from lorahost.settings import Settings

# Plain help, as rich's tables cut long flags short at 80 columns.
app = typer.Typer(
    cls=WholeHelpGroup,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
keys = typer.Typer(no_args_is_help=True, help="Make keys for tenants.")

_MODEL = "A hub id, an s3:// prefix, or a folder with the model, serving.properties, or both."
_MODEL_OR_DEFAULT = f"{_MODEL} Default /opt/ml/model."
Model = Annotated[str | None, Argument(metavar="MODEL", help=_MODEL_OR_DEFAULT)]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
# Those that `check` may import, and that an install made only for deploying does not have.
_PACKAGES_OF_THE_ENGINE = ("torch", "transformers", "jinja2", "prometheus_client")


class UsageColumn(StrEnum):
    """What `usage` can group by."""

    TENANT = "tenant"
    ADAPTER = "adapter"
    VERSION = "version"
    DAY = "day"


@app.callback(invoke_without_command=True)
def root(version: Annotated[bool, Option("--version", help="Print the version.")] = False) -> None:
    """Serve one base LLM with many LoRA fine-tunes."""
    if version:
        typer.echo(f"lorahost {__version__}")
        raise typer.Exit


@app.command(cls=SettingsCommand, epilog=SERVE_EPILOG)
def serve(
    context: typer.Context,
    words: Annotated[list[str] | None, Argument(metavar="MODEL", help=_MODEL_OR_DEFAULT)] = None,
    host: Annotated[str | None, Option(help="Default 127.0.0.1.")] = None,
    port: Annotated[int | None, Option("--port", "-p", help="Default 8080.")] = None,
) -> None:
    """Serve a model and its adapters."""
    from lorahost.commands.serve import serve
    from lorahost.startup.configuration import read_settings

    if words and len(words) > 1:
        raise typer.BadParameter(f"Name one model: {words[0]!r} and {words[1]!r} are the values of no flag.")
    model = words[0] if words else None
    serve(read_settings(command_line=command_line(context, model), flags=_given(host=host, port=port)))


@app.command(cls=SettingsCommand, epilog=EPILOG)
def batch(
    context: typer.Context,
    model: Annotated[str, Argument(metavar="MODEL", help=_MODEL)],
    requests: Annotated[Path, Argument(metavar="IN.jsonl", help="LMI's bodies, or OpenAI's batch lines.")],
    output: Annotated[Path, Argument(metavar="OUT.jsonl", help="Gets one answer for each line, in order.")],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an OUT.jsonl that exists.")] = False,
) -> None:
    """Answer a file of requests, without a server. If it is stopped, the same command goes on."""
    from lorahost.commands.batch import run_batch
    from lorahost.startup.configuration import read_settings

    try:
        configured = read_settings(command_line=command_line(context, model))
        report = run_batch(configured, requests, output, overwrite=overwrite)
    except KeyboardInterrupt:
        typer.echo("Stopped. The same command goes on from here.", err=True)
        raise
    typer.echo(report.summary)
    raise typer.Exit(bool(report.failed))


@app.command()
def shard(
    source: Annotated[str, Argument(help="A model: a folder, an s3:// prefix or a hub id.")],
    dest: Annotated[str, Argument(help="A new folder or s3:// prefix.")],
    tensor_parallel_degree: Annotated[int, Option(min=1, help="Devices that share each layer.")],
    pipeline_parallel_degree: Annotated[
        int, Option(min=1, help="Stages that the layers are split into.")
    ] = 1,
    dtype: Annotated[str | None, Option(help="float32, float16 or bfloat16. Default: vLLM's choice.")] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the model's own code.")
    ] = False,
    images: Annotated[bool, Option("--images", help="Include the image encoder, for option.images.")] = False,
    task: Annotated[str | None, Option(help="The option.task to serve. Default: the model's own.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Write into a DEST that is not empty.")] = False,
) -> None:
    """Cut a model into chunks that each rank loads straight into memory."""
    import tempfile

    from lorahost.commands.shard import shard
    from lorahost.startup.configuration import read_settings

    is_folder = os.path.isdir(source)
    flags = _given(
        model_id=None if is_folder else source,
        tensor_parallel_degree=tensor_parallel_degree,
        pipeline_parallel_degree=pipeline_parallel_degree,
        load_format="auto",
        dtype=dtype,
        trust_remote_code=trust_remote_code or None,
        images=images or None,
        task=task,
    )
    with tempfile.TemporaryDirectory() as empty, _progress() as progress:
        settings = read_settings(Path(source if is_folder else empty), flags=flags)
        # The argument outranks variables that name another model.
        if is_folder and os.path.exists(Path(source, "config.json")):
            settings = settings.model_copy(update={"model_id": None})
        manifest = shard(
            settings.model_copy(update={"chunks_uri": None}), dest, overwrite=overwrite, progress=progress
        )
    typer.echo(f"Wrote {len(manifest.all_chunks())} chunks of {manifest.dtype} to {dest}.")
    typer.echo(f"Serve them: lorahost serve {dest}")


@app.command(cls=SettingsCommand, epilog=EPILOG)
def settings(context: typer.Context, model: Model = None, as_json: AsJson = False) -> None:
    """Print each effective setting and where it came from."""
    from lorahost.settings import load_settings
    from lorahost.settings.report import effective_settings
    from lorahost.startup.configuration import read_remote_properties

    line = command_line(context, model)
    # A prefix that only a variable names is not read, so that this works without the endpoint's rights.
    is_typed = (model or "").startswith("s3://") or any(flag.name == "model" for flag in line.flags)
    loaded = load_settings(command_line=line, read_remote=read_remote_properties if is_typed else None)
    rows = effective_settings(loaded)
    if as_json:
        described = {key: {"value": value, "from": origin} for key, value, origin in rows}
        typer.echo(json.dumps({"settings": described, "warnings": loaded.warnings}, indent=2))
        return
    print_table([("SETTING", "VALUE", "FROM"), *((row.key, row.text, row.origin) for row in rows)])
    warn(loaded.warnings)


@app.command(cls=SettingsCommand, epilog=EPILOG)
def check(
    context: typer.Context,
    model: Model = None,
    sources: Annotated[
        list[str] | None, Argument(metavar="[ADAPTER]...", help="Adapters to judge too.")
    ] = None,
    deep: Annotated[bool, Option("--deep", help="Read every chunk and verify its checksum.")] = False,
    all_adapters: Annotated[
        bool, Option("--all-adapters", help="Judge all that is in its registry and its store, for this base.")
    ] = False,
    against_peft: Annotated[
        bool,
        Option(
            "--against-peft",
            help="Run each ADAPTER here and in PEFT; with none, the base and random adapters.",
        ),
    ] = False,
    prompt: Annotated[list[str] | None, Option(help="A text to compare on. Repeatable.")] = None,
    peft_base: Annotated[str | None, Option(help="The unsharded model, for PEFT.")] = None,
    instance_type: Annotated[
        str | None, Option(help="Say what fits in the GPUs of this SageMaker type, such as ml.g6.2xlarge.")
    ] = None,
) -> None:
    """Say whether a model will serve, and whether adapters will be accepted."""
    from lorahost.startup.configuration import read_settings

    configured = read_settings(command_line=command_line(context, model))
    if against_peft and instance_type:
        raise typer.BadParameter("--against-peft runs on this machine. Run it without --instance-type.")
    if against_peft and all_adapters:
        raise typer.BadParameter("--against-peft takes adapters one by one. Run it without --all-adapters.")
    if against_peft:
        _check_against_peft(configured, sources, prompt, peft_base)
        return
    from lorahost.commands.check import check
    from lorahost.commands.check_instance import Instance

    instance = None
    if instance_type:
        from lorahost.deploy.instances import gpus_of

        instance = Instance(instance_type, gpus_of(instance_type))
    refused = judged = 0
    with _progress(transient=True) as progress:
        task = progress.add_task("Checking", total=None)
        for verdict in check(
            configured,
            sources or (),
            deep=deep,
            checked=lambda size, total: progress.update(task, advance=size, total=total),
            instance=instance,
            all_adapters=all_adapters,
        ):
            progress.stop()
            typer.echo(f"{'REFUSED' if verdict.refusal else 'OK'}: {verdict.subject}")
            reason = [("Reason", verdict.refusal)] if verdict.refusal else []
            print_table(verdict.rows + reason, indent="  ")
            refused, judged = refused + bool(verdict.refusal), judged + 1
    if all_adapters:
        # The model has a verdict too, and so has an instance.
        typer.echo(f"{judged - 1 - bool(instance):,} adapters judged. Refusals: {refused:,}.")
    raise typer.Exit(bool(refused))


@app.command()
def usage(
    location: Annotated[str, Argument(help="The folder or s3:// prefix of option.usage_log.")],
    by: Annotated[
        list[UsageColumn] | None, Option(help="A row for each. Repeatable. Default tenant.")
    ] = None,
    since: Annotated[
        str | None,
        Option(help="The start, inclusive: a date or an ISO time, in UTC unless it has an offset."),
    ] = None,
    until: Annotated[
        str | None,
        Option(help="The end, exclusive: for all of March, --since 2026-03-01 --until 2026-04-01."),
    ] = None,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Sum the requests and tokens in a usage log, over all replicas."""
    from lorahost.commands.usage import print_usage

    print_usage(location, list(dict.fromkeys(by or [UsageColumn.TENANT])), since, until, as_csv=as_csv)


@keys.command("new")
def make_key(as_json: AsJson = False) -> None:
    """Print a new key, for the tenant, and its hash, for the file of option.tenants."""
    from lorahost.tenants.keys import key_hash, new_key

    key = new_key()
    if as_json:
        typer.echo(json.dumps({"key": key, "hash": key_hash(key)}))
        return
    print_table([("key:", key), ("hash:", key_hash(key))])


app.add_typer(adapters, name="adapters")
app.add_typer(registry, name="registry")
app.add_typer(keys, name="keys")
app.add_typer(deploy, name="deploy")


def _check_against_peft(
    configured: "Settings", sources: list[str] | None, prompts: list[str] | None, base: str | None
) -> None:
    from lorahost.commands.against_peft import compare
    from lorahost.commands.against_peft.comparison import TOLERANCES

    texts, dtype = prompts or compare.DEFAULT_PROMPTS, None
    if sources:
        comparisons = compare.compare_adapters(configured, sources, texts, base)
    else:
        comparisons, dtype = compare.compare_random(configured, texts, base)
    for subject, difference, effect, measure in comparisons:
        scale = "" if effect is None else f" (its effect: {effect:.2g})"
        typer.echo(f"{subject}: largest {measure} difference from PEFT {difference:.2g}{scale}")
    if dtype:
        tolerance = TOLERANCES[dtype]
        wrong = ", ".join(one.subject for one in comparisons if not one.difference <= tolerance)
        verdict = f"WRONG: {wrong} beyond" if wrong else "OK: all within"
        typer.echo(f"{verdict} {tolerance:g}, the tolerance for {dtype}.")
        raise typer.Exit(bool(wrong))


def _given(**flags: object) -> dict[str, str]:
    return {name: str(value) for name, value in flags.items() if value is not None}


def _progress(*, transient: bool = False) -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeElapsedColumn

    columns = ("{task.description}", BarColumn(), DownloadColumn(binary_units=True), TimeElapsedColumn())
    return Progress(*columns, console=Console(stderr=True), transient=transient)


def main() -> None:
    from lorahost.errors import LorahostError

    status: str | int | None = 0
    try:
        app()
    except LorahostError as error:
        status = f"Error: {error}"
    except ModuleNotFoundError as error:
        if (package := (error.name or "").partition(".")[0]) not in _PACKAGES_OF_THE_ENGINE:
            raise
        status = f"Error: This needs {package}. Install lorahost with its `cpu` or `gpu` extra."
    except SystemExit as ending:
        status = ending.code
    if isinstance(status, str):
        print(status, file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    # All clean-up has run. An ordinary exit would wait for threads stalled on a network, then unload torch.
    os._exit(1 if isinstance(status, str) else int(status or 0))
