"""The subcommands that run a model folder: as an endpoint, or as a transform job."""

from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from lorahost.deploy import names, options, snippets
from lorahost.deploy.request import DeployRequest, Hosting, Routing

if TYPE_CHECKING:
    from lorahost.deploy.account import Account
    from lorahost.deploy.plan import DeploymentPlan


def endpoint(
    folder: options.Folder,
    name: options.Name,
    image: options.Image,
    role: options.Role,
    bucket: options.Bucket,
    instance_type: options.InstanceType,
    fallback_instance_type: Annotated[
        list[str] | None, Option(help="A type to use when AWS has none of those before it. Repeatable.")
    ] = None,
    memory: Annotated[int | None, Option(min=128, help="MiB of host memory that a copy reserves.")] = None,
    copies: Annotated[
        int, Option(min=0, help="Copies of the model; with autoscaling, the fewest. 0 scales to zero.")
    ] = 1,
    max_copies: Annotated[int | None, Option(help="Turns on autoscaling, up to this many copies.")] = None,
    target_concurrency: Annotated[int, Option(min=1, help="Requests at once per copy to scale for.")] = 16,
    spare_instances: Annotated[int, Option(min=0, help="Instances that an update may borrow.")] = 1,
    routing: Annotated[
        Routing, Option(help="How SageMaker chooses a copy.")
    ] = Routing.LEAST_OUTSTANDING_REQUESTS,
    prefix_length: Annotated[
        int | None, Option(min=1024, max=65536, help="Bytes of a body that prefix-aware routing compares.")
    ] = None,
    concurrency_threshold: Annotated[
        int | None, Option(min=1, max=1024, help="Requests on a copy at which prefix-aware routing moves on.")
    ] = None,
    is_async: Annotated[
        bool, Option("--async", help="Queue requests, and write their answers to the bucket.")
    ] = False,
    env: options.Env = None,
    hf_token_secret: options.HfTokenSecret = None,
    registry: options.Registry = False,
    store: options.Store = False,
    compile_cache: options.CompileCache = False,
    tag: options.Tag = None,
    kms_key: options.KmsKey = None,
    network_isolation: options.NetworkIsolation = False,
    subnet: options.Subnet = None,
    security_group: options.SecurityGroup = None,
    dry_run: options.DryRun = False,
) -> None:
    """Create an endpoint that serves FOLDER, or update it."""
    from lorahost.deploy.endpoint import deploy
    from lorahost.deploy.plan import needs_key

    request = DeployRequest(
        folder=folder,
        name=name,
        image=image,
        role=role,
        bucket=bucket,
        instance_type=instance_type,
        hosting=Hosting.ASYNC if is_async else Hosting.REAL_TIME,
        fallback_instance_types=tuple(fallback_instance_type or ()),
        memory=memory,
        copies=copies,
        max_copies=max_copies,
        target_concurrency=target_concurrency,
        spare_instances=spare_instances,
        routing=routing,
        prefix_length=prefix_length,
        concurrency_threshold=concurrency_threshold,
        environment=options.parse_variables(env),
        hf_token_secret=hf_token_secret,
        registry=registry,
        store=store,
        compile_cache=compile_cache,
        tags=options.parse_tags(tag),
        kms_key=kms_key,
        network_isolation=network_isolation,
        subnets=tuple(subnet or ()),
        security_groups=tuple(security_group or ()),
    )
    account, plan = _plan(request, dry_run=dry_run)
    deploy(account, plan)
    if store:
        account.say(f"The adapter store is {plan.settings.adapter_store}/: copy each adapter to NAME/ in it.")
    component = None if is_async else names.base_component(name)
    call = snippets.invocation(account.region, name, component, plan.task, with_key=needs_key(plan.settings))
    if plan.may_lack_head:
        account.say(snippets.without_head(name, has_components=not is_async))
    account.conclude(f"{component or name} is in service. {call}")


def transform(
    folder: options.Folder,
    source: Annotated[
        str, Argument(metavar="INPUT", help="A file of JSON lines, or an s3:// file or prefix of such files.")
    ],
    name: options.Name,
    image: options.Image,
    role: options.Role,
    bucket: options.Bucket,
    instance_type: options.InstanceType,
    output: Annotated[str | None, Option(help="An s3:// prefix. Default: one in the bucket.")] = None,
    instances: Annotated[int, Option(min=1, max=100, help="Instances. Each takes whole files.")] = 1,
    wait: Annotated[bool, Option(help="Wait until the job has ended.")] = True,
    env: options.Env = None,
    hf_token_secret: options.HfTokenSecret = None,
    registry: options.Registry = False,
    store: options.Store = False,
    compile_cache: options.CompileCache = False,
    tag: options.Tag = None,
    kms_key: options.KmsKey = None,
    network_isolation: options.NetworkIsolation = False,
    subnet: options.Subnet = None,
    security_group: options.SecurityGroup = None,
    dry_run: options.DryRun = False,
) -> None:
    """Answer each line of INPUT with FOLDER's model, in a Batch Transform job."""
    from lorahost.deploy.transform import transform

    request = DeployRequest(
        folder=folder,
        name=name,
        image=image,
        role=role,
        bucket=bucket,
        instance_type=instance_type,
        hosting=Hosting.TRANSFORM,
        copies=instances,
        environment=options.parse_variables(env),
        hf_token_secret=hf_token_secret,
        registry=registry,
        store=store,
        compile_cache=compile_cache,
        tags=options.parse_tags(tag),
        kms_key=kms_key,
        network_isolation=network_isolation,
        subnets=tuple(subnet or ()),
        security_groups=tuple(security_group or ()),
    )
    account, plan = _plan(request, dry_run=dry_run)
    job, answers = transform(account, plan, source, output, wait=wait)
    state = "has completed" if wait else f"has begun; `lorahost deploy status --name {name}` follows it"
    account.conclude(f"The job {job} {state}. Each input FILE gets its answers as FILE.out in {answers}/")


def _plan(request: DeployRequest, *, dry_run: bool) -> tuple["Account", "DeploymentPlan"]:
    from lorahost.deploy.account import Account
    from lorahost.deploy.plan import make_plan

    account = Account(request.name, dry_run=dry_run)
    plan = make_plan(request, account.region)
    for warning in plan.warnings:
        typer.echo(f"Warning: {warning}", err=True)
    return account, plan
