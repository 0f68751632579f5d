"""`lorahost deploy`: parsing and printing only. The work is imported on use, so that --help is instant."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperGroup

from lorahost.deploy import names
from lorahost.deploy.deploy_error import DeployError

if TYPE_CHECKING:
    from lorahost.deploy.account import Account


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

Name = Annotated[str, Option(help="The deployment's name, which is also its endpoint's.")]
Adapter = Annotated[str, Argument(help="The adapter's name, which callers give as InferenceComponentName.")]
DryRun = Annotated[bool, Option("--dry-run", help="Print each call that would change something; make none.")]


@app.command()
def endpoint(
    folder: Annotated[Path, Argument(help="A model folder, as `lorahost serve` takes it.")],
    name: Name,
    image: Annotated[str, Option(help="lorahost's image in ECR, as scripts/push-image prints it.")],
    role: Annotated[str, Option(help="The ARN of the role that the endpoint runs as.")],
    bucket: Annotated[str, Option(help="A bucket in the endpoint's region, or s3://bucket/prefix.")],
    instance_type: Annotated[str, Option(help="Such as ml.g6.2xlarge.")],
    copies: Annotated[int, Option(min=1, help="Copies of the model; with autoscaling, the fewest.")] = 1,
    max_copies: Annotated[int | None, Option(help="Turns on autoscaling, up to this many copies.")] = None,
    target_concurrency: Annotated[int, Option(min=1, help="Requests at once per copy to scale for.")] = 16,
    spare_instances: Annotated[int, Option(min=0, help="Instances that an update may borrow.")] = 1,
    env: Annotated[list[str] | None, Option(help="NAME=value for the container. Repeatable.")] = None,
    network_isolation: Annotated[
        bool, Option("--network-isolation", help="Give the container no network; SageMaker copies chunks.")
    ] = False,
    subnet: Annotated[list[str] | None, Option(help="A subnet of your VPC. Repeatable.")] = None,
    security_group: Annotated[list[str] | None, Option(help="A security group. Repeatable.")] = None,
    dry_run: DryRun = False,
) -> None:
    """Create an endpoint that serves FOLDER, or update it."""
    from lorahost.deploy.account import Account
    from lorahost.deploy.endpoint import deploy
    from lorahost.deploy.plan import DeployRequest, make_plan

    request = DeployRequest(
        folder=folder,
        name=name,
        image=image,
        role=role,
        bucket=bucket,
        instance_type=instance_type,
        copies=copies,
        max_copies=max_copies,
        target_concurrency=target_concurrency,
        spare_instances=spare_instances,
        environment=_variables(env or []),
        network_isolation=network_isolation,
        subnets=tuple(subnet or ()),
        security_groups=tuple(security_group or ()),
    )
    plan = make_plan(request)
    for warning in plan.warnings:
        typer.echo(f"Warning: {warning}", err=True)
    account = Account(name, dry_run=dry_run)
    deploy(account, plan)
    _finish(account, _invocation(account, names.base_component(name)))


@app.command()
def add_adapter(
    adapter: Adapter,
    src: Annotated[str, Argument(help="A PEFT folder, an archive, an s3:// location or a hub id.")],
    name: Name,
    dry_run: DryRun = False,
) -> None:
    """Add an adapter to a running endpoint, or replace its weights."""
    from lorahost.deploy import adapter_components
    from lorahost.deploy.account import Account

    account = Account(name, dry_run=dry_run)
    adapter_components.add_adapter(account, adapter, src)
    _finish(account, _invocation(account, adapter))


@app.command()
def remove_adapter(adapter: Adapter, name: Name, dry_run: DryRun = False) -> None:
    """Remove an adapter and its uploaded files."""
    from lorahost.deploy import adapter_components
    from lorahost.deploy.account import Account

    account = Account(name, dry_run=dry_run)
    adapter_components.remove_adapter(account, adapter)
    _finish(account, f"{adapter} is removed.")


@app.command()
def delete(
    name: Name,
    bucket: Annotated[str | None, Option(help="Needed only if deploying stopped during the upload.")] = None,
    dry_run: DryRun = False,
) -> None:
    """Delete the endpoint, its adapters and its uploaded files."""
    from lorahost.deploy.account import Account
    from lorahost.deploy.teardown import delete_deployment

    account = Account(name, dry_run=dry_run)
    delete_deployment(account, bucket)
    _finish(account, f"{name} is deleted. Its logs stay in CloudWatch, and its image in ECR.")


def _variables(items: list[str]) -> dict[str, str]:
    pairs = [item.partition("=") for item in items]
    if not all(name.isascii() and name.isidentifier() and equals for name, equals, _ in pairs):
        raise DeployError("Write each --env as NAME=value.")
    return {name: value for name, _, value in pairs}


def _finish(account: "Account", message: str) -> None:
    account.say("Dry run: nothing was changed." if account.dry_run else message)


def _invocation(account: "Account", component: str) -> str:
    return f"""{component} is in service. Call it:

import json, boto3
reply = boto3.client("sagemaker-runtime", region_name="{account.region}").invoke_endpoint(
    EndpointName="{account.deployment}",
    InferenceComponentName="{component}",
    ContentType="application/json",
    Body=json.dumps({{"inputs": "Hello", "parameters": {{"max_new_tokens": 32}}}}),
)
print(json.load(reply["Body"]))"""
