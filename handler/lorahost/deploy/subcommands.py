"""`lorahost deploy`: parsing and printing only. The work is imported on use, so that --help is instant."""

from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import chain
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperGroup

from lorahost.deploy import model_subcommands, names, snippets
from lorahost.deploy.options import Adapter, Call, DryRun, Key, Name


class _EndpointByDefault(TyperGroup):
    """Lets `deploy FOLDER` stand for `deploy endpoint FOLDER`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if args and args[0] not in (*self.commands, *ctx.help_option_names):
            args = ["endpoint", *args]
        return super().parse_args(ctx, args)


app = typer.Typer(
    cls=_EndpointByDefault,
    no_args_is_help=True,
    help="Run a model folder on Amazon SageMaker. `deploy FOLDER` is short for `deploy endpoint FOLDER`.",
)
app.command()(model_subcommands.endpoint)
app.command()(model_subcommands.transform)


@app.command()
def add_adapter(
    adapter: Adapter,
    src: Annotated[str, Argument(help="A PEFT folder, an archive, an s3:// location or a hub id.")],
    name: Name,
    key: Key = None,
    call: Call = True,
    dry_run: DryRun = False,
) -> None:
    """Add an adapter to a running endpoint, or replace its weights."""
    from lorahost.deploy.account import Account
    from lorahost.deploy.adapter_components import AdapterComponent
    from lorahost.deploy.plan import needs_key

    account = Account(name, dry_run=dry_run)
    component = AdapterComponent(account, adapter, key=key, call=call)
    version = component.add(src)
    with_key = needs_key(component.settings)
    snippet = snippets.invocation(account.region, name, adapter, component.task, with_key=with_key)
    account.conclude(f"{_serving(adapter, version, called=call)} {snippet}")


@app.command()
def rollback_adapter(
    adapter: Adapter,
    name: Name,
    to: Annotated[
        str | None, Option(help="A version, as `status` lists it. Default: the one before.")
    ] = None,
    key: Key = None,
    call: Call = True,
    dry_run: DryRun = False,
) -> None:
    """Give an adapter its earlier weights back."""
    from lorahost.deploy.account import Account
    from lorahost.deploy.adapter_components import AdapterComponent

    account = Account(name, dry_run=dry_run)
    version = AdapterComponent(account, adapter, key=key, call=call).roll_back(to)
    account.conclude(_serving(adapter, version, called=call))


@app.command()
def remove_adapter(adapter: Adapter, name: Name, dry_run: DryRun = False) -> None:
    """Remove an adapter and its uploaded files."""
    from lorahost.deploy import adapter_components
    from lorahost.deploy.account import Account

    account = Account(name, dry_run=dry_run)
    adapter_components.remove_adapter(account, adapter)
    account.conclude(f"{adapter} is removed.")


@app.command()
def status(name: Name) -> None:
    """Show a deployment's copies, adapters, jobs and failures, and which instances are billed."""
    from lorahost.deploy.account import Account
    from lorahost.deploy.status import describe_deployment

    _print_rows(describe_deployment(Account(name)))


@app.command("list")
def list_all() -> None:
    """Show each deployment in the region, and which instances are billed."""
    from lorahost.deploy.status import list_deployments

    _print_rows([("NAME", "ENDPOINT", "ADAPTERS", "BILLED NOW"), *list_deployments()])


@app.command()
def logs(
    name: Name,
    lines: Annotated[int, Option(min=1, max=10000, help="How many of the last lines to print.")] = 100,
    follow: Annotated[bool, Option("--follow", help="Go on printing new lines, until Ctrl-C.")] = False,
    job: Annotated[str | None, Option(help="A transform job, whose log to print instead.")] = None,
) -> None:
    """Print the log of all copies, in order of time."""
    from lorahost.deploy.account import Account
    from lorahost.deploy.log_events import LogReader
    from lorahost.deploy.status import find_log

    account = Account(name)
    log = find_log(account, job)
    reader = LogReader(account, log)
    if not (last := reader.tail(lines)):
        typer.echo(f"The log {log.group} has nothing of {job or name} in {account.region} yet.", err=True)
    for event in chain(last, reader.follow() if follow else ()):
        time = datetime.fromtimestamp(event.timestamp // 1000, UTC)
        # The end of a stream's name is what tells copies apart.
        typer.echo(f"{time:%Y-%m-%dT%H:%M:%SZ} {event.stream[-8:]} {event.message}")


@app.command()
def delete(
    name: Name,
    bucket: Annotated[str | None, Option(help="Needed only if nothing of it is in SageMaker.")] = None,
    delete_data: Annotated[
        bool, Option("--delete-data", help="Also delete its registry, its store, and requests and answers.")
    ] = False,
    dry_run: DryRun = False,
) -> None:
    """Delete the endpoint, its adapters and its uploaded files, and stop its jobs."""
    from lorahost.deploy.account import Account
    from lorahost.deploy.teardown import delete_deployment

    account = Account(name, dry_run=dry_run)
    kept = delete_deployment(account, bucket, delete_data=delete_data)
    for root, folders in kept.items():
        account.say(
            f"Kept in {root}: {', '.join(f'{folder}/' for folder in folders)}. To delete that too: "
            f"lorahost deploy delete --name {name} --bucket {names.bucket_of(name, root)} --delete-data"
        )
    account.conclude(f"{name} is deleted. Its logs stay in CloudWatch, and its image in ECR.")


def _serving(adapter: str, version: str, *, called: bool) -> str:
    if called:
        return f"{adapter} is in service with version {version}, and has answered."
    return f"{adapter} has version {version}. Whether that loads will show at its first call."


def _print_rows(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        typer.echo("  ".join(map(str.ljust, row, widths)).rstrip())
