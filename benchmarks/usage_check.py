"""Compares a usage log, line by line and through `lorahost usage`, with what the server's clients counted."""

import csv
import subprocess
import sys
from collections import Counter, defaultdict

import requests

from lorahost.usage.reader import UsageReader
from lorahost.usage.record import UsageRecord
from tests.support.server import VERSION

_TOKENS = ("prompt_tokens", "cached_tokens", "generated_tokens")
# Some fields of a line: each one's value, or its range where a client cannot know it exactly.
Expected = dict[str, object]


class ClientCounts:
    """The lines that replies call for, on a server without option.tenants."""

    def __init__(self) -> None:
        # Each request's lines in the order of their adapters, by X-Request-Id.
        self.expected: dict[str, list[Expected]] = {}

    def count_openai(self, reply: requests.Response, adapter: str | None) -> None:
        if not reply.ok:
            return self._count_refusal(reply, 1)
        usage = reply.json()["usage"]
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        line = _answered(adapter, usage["prompt_tokens"], cached, usage["completion_tokens"])
        return self._expect(reply, [line | {"version": reply.headers.get(VERSION)}])

    def count_lmi(self, reply: requests.Response, adapters: list[str]) -> None:
        """For a list of inputs, each with its adapter. LMI's details do not give cached tokens."""
        if not reply.ok:
            return self._count_refusal(reply, len(set(adapters)))
        prompt, generated = Counter[str](), Counter[str]()
        for adapter, answer in zip(adapters, reply.json(), strict=True):
            prompt[adapter] += answer["details"]["prompt_tokens"]
            generated[adapter] += answer["details"]["generated_tokens"]
        return self._expect(
            reply, [_answered(name, prompt[name], range(prompt[name]), generated[name]) for name in prompt]
        )

    def count_hang_up(
        self, reply: requests.Response, adapter: str, prompt: int, read: int, most: int
    ) -> None:
        """For a stream of `most` tokens that was left after `read`. Its headers came with the first token."""
        if not reply.ok:
            return self._count_refusal(reply, 1)
        line = _answered(adapter, prompt, range(prompt), range(max(read, 1), most + 1))
        return self._expect(reply, [line | {"version": reply.headers.get(VERSION), "status": 499}])

    def differences(self, location: str) -> list[str]:
        faults: list[str] = []
        reader, logged = UsageReader(location, faults.append), defaultdict[str, list[UsageRecord]](list)
        for record in (one for day in reader.days() for file in reader.files(day) for one in file):
            logged[record.request_id].append(record)
        faults += [f"No client sent {logged[key]}" for key in logged.keys() - self.expected.keys()]
        sums: Counter[tuple[str, str]] = Counter()
        for key, expected in self.expected.items():
            lines = sorted(logged[key], key=lambda line: line.adapter or "")
            if len(lines) != len(expected) or not all(map(_matches, lines, expected)):
                faults.append(f"{key} should have left {expected}, and left {lines}")
            # Without option.tenants, the lines of one request are of different tenants.
            for line, fields in zip(lines, expected, strict=False):
                exact = line._replace(**{name: one for name, one in fields.items() if type(one) is not range})
                sums[exact.tenant, "requests"] += 1
                sums[exact.tenant, "failed_requests"] += exact.status >= 400
                sums.update({(exact.tenant, name): getattr(exact, name) for name in _TOKENS})
        return faults + _differences_of_sums(location, sums)

    def _count_refusal(self, reply: requests.Response, adapters: int) -> None:
        # Of several adapters, one may have begun before another was refused.
        tokens = range(sys.maxsize) if adapters > 1 else 0
        self._expect(reply, [dict.fromkeys(_TOKENS, tokens) | {"status": reply.status_code}] * adapters)

    def _expect(self, reply: requests.Response, lines: list[Expected]) -> None:
        self.expected[reply.headers["x-request-id"]] = sorted(lines, key=lambda one: one.get("adapter") or "")


def _answered(adapter: str | None, prompt: int, cached: int | range, generated: int | range) -> Expected:
    tokens = dict(zip(_TOKENS, (prompt, cached, generated), strict=True))
    return {"tenant": adapter or "(base)", "adapter": adapter, "status": 200} | tokens


def _matches(line: UsageRecord, fields: Expected) -> bool:
    return all(
        getattr(line, name) in (value if isinstance(value, range) else [value])
        for name, value in fields.items()
    )


def _differences_of_sums(location: str, counted: Counter[tuple[str, str]]) -> list[str]:
    command = [sys.executable, "-m", "lorahost", "usage", location, "--csv"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        return [f"`lorahost usage` failed: {done.stderr[-2000:]}"]
    rows = csv.DictReader(done.stdout.splitlines())
    printed = Counter(
        {(row["tenant"], name): int(row[name]) for row in rows for name in row if name != "tenant"}
    )
    return [
        f"`lorahost usage` gives {printed[key]} for {key}, and the clients counted {counted[key]}"
        for key in sorted(printed.keys() | counted.keys())
        if printed[key] != counted[key]
    ]
