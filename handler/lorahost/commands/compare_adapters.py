"""`lorahost adapters compare`: the same prompts, answered greedily by two adapters of a running server."""

import json
import statistics
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import takewhile
from operator import eq

import typer
from rich.console import Console
from rich.progress import track

from lorahost.commands.adapters import AdapterClient, Refused
from lorahost.commands.printing import print_table
from lorahost.commands.prompt_file import Example
from lorahost.errors import safe_repr
from lorahost.tasks import Task
from lorahost.text import Json

_SHOWN_CHARACTERS = 2000


@dataclass
class Answer:
    """What one side made of one line."""

    version: str | None = None
    text: str = ""
    tokens: int = 0
    seconds: float = 0
    # Of the line's completion, in nats, and the number of tokens that it has.
    log_likelihood: float | None = None
    scored_tokens: int = 0
    error: str | None = None


@dataclass
class Line:
    """One line of the file, with each side's answer."""

    line: int
    prompt: str | list[Json]
    answers: list[Answer]

    @property
    def has_failed(self) -> bool:
        return any(answer.error for answer in self.answers)

    @property
    def differs(self) -> bool:
        return not self.has_failed and self.answers[0].text != self.answers[1].text


@dataclass
class Comparison:
    """The two names as they were given, and all lines."""

    names: tuple[str, str]
    lines: list[Line]


def compare_adapters(
    client: AdapterClient, names: tuple[str, str], examples: list[Example], max_tokens: int
) -> Comparison:
    models = [_one_version(client, name) for name in names]
    # Loads both, so that no latency includes that. An unknown name ends the command here.
    for model in models:
        _warm_up(client, model)
    lines: list[Line] = []
    console = Console(stderr=True)
    for example in track(
        examples, "Comparing", console=console, transient=True, disable=not console.is_terminal
    ):
        # Each goes first for half of the lines.
        order = (1, 0) if len(lines) % 2 else (0, 1)
        answers = {side: _answer(client, models[side], example, max_tokens) for side in order}
        lines.append(Line(example.line, example.prompt, [answers[0], answers[1]]))
    return Comparison(names, lines)


def print_comparison(comparison: Comparison, *, as_json: bool) -> None:
    lines = comparison.lines
    if as_json:
        described = [asdict(line) | {"differs": line.differs} for line in lines]
        typer.echo(json.dumps({"names": comparison.names, "lines": described}, indent=2))
        return
    for line in lines:
        if line.differs or line.has_failed or line.answers[0].log_likelihood is not None:
            shown = line.prompt if isinstance(line.prompt, str) else line.prompt[-1].get("content")
            typer.echo(f"Line {line.line}: {safe_repr(shown)}")
            print_table([_row(side, own, line) for side, own in zip("AB", line.answers, strict=True)], "  ")
    answered = [line for line in lines if not line.has_failed]
    sides = [_summary([line.answers[side] for line in answered]) for side in (0, 1)]
    typer.echo()
    print_table([("", *comparison.names), *((title, sides[0][title], sides[1][title]) for title in sides[0])])
    failed = f" {len(lines) - len(answered)} more failed." if len(answered) < len(lines) else ""
    typer.echo(f"{sum(line.differs for line in lines)} of {len(answered)} answers differ.{failed}")


def _warm_up(client: AdapterClient, model: str) -> None:
    try:
        client.complete({"model": model, "prompt": "Hello", "max_tokens": 1})
    except Refused as refusal:
        if f"option.task={Task.GENERATION}" not in str(refusal):
            raise
        raise Refused(
            "`adapters compare` compares generated text, and this server embeds or classifies. Send the same "
            "inputs to both names, or run `lorahost batch` once for each."
        ) from None


def _one_version(client: AdapterClient, name: str) -> str:
    """During a rollout a plain name means its current version. Only a key that may describe it can tell."""
    with suppress(Refused):
        if (described := client.describe(name)).get("candidate"):
            return f"{described['name']}@{described['version']}"
    return name


def _answer(client: AdapterClient, model: str, example: Example, max_tokens: int) -> Answer:
    # With one `user`, a name in a rollout keeps to one version.
    shared = {"model": model, "temperature": 0, "return_token_ids": True, "user": "lorahost adapters compare"}
    is_chat = isinstance(example.prompt, list)
    try:
        started = time.perf_counter()
        reply, version = client.complete(
            shared | {"messages" if is_chat else "prompt": example.prompt, "max_tokens": max_tokens}
        )
        seconds, (choice,) = time.perf_counter() - started, reply["choices"]
        text = choice["message"]["content"] if is_chat else choice["text"]
        answer = Answer(version, text or "", reply["usage"]["completion_tokens"], seconds)
        if example.completion:
            prompt = (reply if is_chat else choice)["prompt_token_ids"]
            scores = _completion_logprobs(client, shared, example, prompt)
            answer.log_likelihood, answer.scored_tokens = sum(scores), len(scores)
    except Refused as error:
        return Answer(error=str(error))
    return answer


def _completion_logprobs(
    client: AdapterClient, shared: Json, example: Example, prompt: list[int]
) -> list[float]:
    """Scores prompt and completion as one text, from the first token that the prompt alone does not have."""
    body = shared | {"max_tokens": 1, "prompt_logprobs": 0}
    if isinstance(example.prompt, str):
        scored = client.complete(body | {"prompt": f"{example.prompt}{example.completion}"})[0]["choices"][0]
    else:
        messages = [*example.prompt, {"role": "assistant", "content": example.completion}]
        continuing = {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
        scored = client.complete(body | continuing)[0]
    tokens = scored["prompt_token_ids"]
    # The very first token has no log-prob.
    start = max(1, sum(takewhile(bool, map(eq, prompt, tokens))))
    pairs = zip(tokens[start:], scored["prompt_logprobs"][start:], strict=True)
    return [logprobs[str(token)]["logprob"] for token, logprobs in pairs]


def _row(side: str, answer: Answer, line: Line) -> tuple[str, str, str]:
    score = "" if answer.log_likelihood is None else f"log-likelihood {answer.log_likelihood:.2f}"
    text = (
        safe_repr(answer.text, _SHOWN_CHARACTERS) if line.differs or line.has_failed else "(the same answer)"
    )
    return side, score, f"Failed: {answer.error}" if answer.error else text


def _summary(answers: list[Answer]) -> dict[str, str]:
    if not answers:
        return {}
    milliseconds = sorted(1000 * answer.seconds for answer in answers)
    rows = {
        "Version": ", ".join(sorted({(answer.version or "base")[:12] for answer in answers})),
        "Median latency, ms": f"{statistics.median(milliseconds):.0f}",
        "Slowest, ms": f"{milliseconds[-1]:.0f}",
        "Tokens an answer": f"{statistics.mean(answer.tokens for answer in answers):.1f}",
    }
    if scores := [answer.log_likelihood for answer in answers if answer.log_likelihood is not None]:
        per_token = sum(scores) / max(1, sum(answer.scored_tokens for answer in answers))
        rows |= {"Log-likelihood": f"{sum(scores):.2f}", "Log-likelihood a token": f"{per_token:.4f}"}
    return rows
