"""`lorahost adapters`: parsing and printing. Each command imports its work, so that --help is instant."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from lorahost.commands.printing import print_table, warn
from lorahost.text import Json

if TYPE_CHECKING:
    from lorahost.commands.adapters import AdapterClient

app = typer.Typer(no_args_is_help=True, help="List, change and compare the adapters of a running server.")

Name = Annotated[str, Argument(help="The adapter's name.")]
Url = Annotated[str, Option(help="The server.", envvar="LORAHOST_URL")]
Key = Annotated[str | None, Option(help="Its option.admin_key.", envvar="LORAHOST_ADMIN_KEY")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
_LOCAL = "http://127.0.0.1:8080"
_SRC = "A folder or archive here, which is sent; or an s3:// location, a hub id or a path on the server."
_MERGE = (
    'Or a merge of other adapters: merge:{"ids": ["a", "b"], "weights": [1, 1], "merge_strategy": "cat"}.'
)


@app.command("list")
def list_adapters(
    url: Url = _LOCAL,
    key: Key = None,
    as_json: AsJson = False,
    store: Annotated[bool, Option("--store", help="List option.adapter_store instead.")] = False,
) -> None:
    """List the registered adapters. One that is being rolled out has a second row, for its candidate."""
    listed = list(_remote(url, key).adapters(store=store))
    if as_json:
        typer.echo(json.dumps(listed, indent=2))
        return
    rows = [("NAME", "VERSION", "PINNED", "SOURCE", "TIME", "TRAFFIC", "LOADED")]
    for one in listed:
        rows.append(
            (one["name"], _short(one), "yes" if one["pin"] else "no", one["src"] or "-", *_state(one))
        )
        if candidate := one.get("candidate"):
            rows.append(("  candidate", _short(candidate), "no", candidate["src"] or "-", *_state(candidate)))
    print_table(rows)
    warn(f"{one['name']}: {text}" for one in listed for text in _problems(one))


@app.command()
def versions(name: Name, url: Url = _LOCAL, key: Key = None, as_json: AsJson = False) -> None:
    """List an adapter's versions, the newest first. Call one as NAME@VERSION."""
    listed = _remote(url, key).versions(name)
    if as_json:
        typer.echo(json.dumps(listed, indent=2))
        return
    rows = ((_short(one), one["role"], *_state(one), one["src"] or "-") for one in listed)
    print_table([("VERSION", "ROLE", "TIME", "TRAFFIC", "LOADED", "SOURCE"), *rows])
    warn(f"{_short(one)}: {text}" for one in listed for text in _problems(one))


@app.command()
def add(
    name: Name,
    src: Annotated[str, Argument(help=f"{_SRC} {_MERGE}")],
    pin: Annotated[bool, Option(help="Keep it in a device slot.")] = False,
    preload: Annotated[bool, Option(help="Read it into memory now.")] = True,
    url: Url = _LOCAL,
    key: Key = None,
) -> None:
    """Register an adapter."""
    _report(_remote(url, key).add(name, src, preload=preload, pin=pin))


@app.command()
def update(
    name: Name,
    src: Annotated[str | None, Argument(help=f"{_SRC} {_MERGE} Default: its source, read again.")] = None,
    pin: Annotated[bool | None, Option("--pin/--unpin", help="Keep it in a device slot, or not.")] = None,
    traffic: Annotated[
        float | None,
        Option(
            min=0, max=100, help="Make SRC a candidate with this percentage of requests. Alone: change that."
        ),
    ] = None,
    url: Url = _LOCAL,
    key: Key = None,
) -> None:
    """Switch an adapter to new weights, at once or for a share of its requests; or pin or unpin it."""
    _report(_remote(url, key).update(name, src, pin=pin, traffic=traffic))


@app.command()
def promote(name: Name, url: Url = _LOCAL, key: Key = None) -> None:
    """Give an adapter's candidate all of its requests."""
    _report(_remote(url, key).promote(name))


@app.command()
def rollback(
    name: Name,
    version: Annotated[str | None, Option(help="Go to this one: 8 or more characters of its digest.")] = None,
    url: Url = _LOCAL,
    key: Key = None,
) -> None:
    """Drop an adapter's candidate, or if it has none go back to its previous version."""
    _report(_remote(url, key).rollback(name, version))


@app.command()
def remove(name: Name, url: Url = _LOCAL, key: Key = None) -> None:
    """Unregister an adapter."""
    _report(_remote(url, key).remove(name))


@app.command()
def compare(
    first: Annotated[str, Argument(metavar="A", help="A name, NAME@VERSION, or the base's name.")],
    second: Annotated[str, Argument(metavar="B", help="Another.")],
    prompts: Annotated[
        Path,
        Option(help="JSON lines, each with `prompt` or `messages`, and perhaps a `completion` to score."),
    ],
    max_tokens: Annotated[int, Option(min=1, help="The longest answer.")] = 128,
    url: Url = _LOCAL,
    key: Key = None,
    api_key: Annotated[
        str | None, Option(help="Its option.api_key, if that is another.", envvar="LORAHOST_API_KEY")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Send the same prompts to two adapters or versions, and show answers that differ, latency and scores."""
    from lorahost.commands.compare_adapters import compare_adapters, print_comparison
    from lorahost.commands.prompt_file import read_prompts

    examples = read_prompts(prompts)
    comparison = compare_adapters(_remote(url, key, api_key), (first, second), examples, max_tokens)
    print_comparison(comparison, as_json=as_json)
    raise typer.Exit(any(answer.error for line in comparison.lines for answer in line.answers))


def _remote(url: str, key: str | None, api_key: str | None = None) -> "AdapterClient":
    from lorahost.commands.adapters import AdapterClient

    return AdapterClient(url, key, api_key)


def _report(answer: Json) -> None:
    typer.echo(answer["status"])
    warn(answer.get("warnings", ()))


def _short(version: Json) -> str:
    return str(version["version"] or "-")[:12]


def _state(version: Json) -> tuple[str, str, str]:
    """A version's time, share and tier. A server of release 0.1.0 gives none of them."""
    share = f"{version['traffic']:g}%" if "traffic" in version else "-"
    return (version.get("time") or "-").replace("+00:00", "Z"), share, version.get("loaded") or "-"


def _problems(version: Json) -> list[str]:
    return [version[field] for field in ("source_error", "base_warning") if field in version]
