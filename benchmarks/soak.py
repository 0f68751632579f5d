"""Traffic, hang-ups, rollouts, evictions, broken adapters and S3 faults at once, each answer checked."""

import json
import os
import random
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from statistics import median
from typing import NamedTuple

import requests
from safetensors.torch import load_file

from benchmarks.material import tiny
from benchmarks.report import Report, progress
from benchmarks.servers import BASE, Lorahost
from benchmarks.usage_check import ClientCounts
from lorahost.adapters.registry.maintenance import check, collect_garbage
from lorahost.adapters.registry.reader import Registry
from lorahost.checkpoint.layout import read_layout
from lorahost.preparer.convert.base_checkpoint import BaseCheckpoint
from lorahost.preparer.prepare import prepare_adapter
from tests.support.models import largest_difference, load_model, token_logprobs
from tests.support.moto_server import start_moto
from tests.support.server import VERSION, upload
from tests.support.stand_ins import FaultyS3
from tests.support.zoo import BROKEN, load_peft, make_lora

MINUTES = float(os.environ.get("SOAK_MINUTES", "20"))
TOLERANCE = 1e-3
_NAMES = [f"t{number}" for number in range(12)]
_USAGE_LOG = "s3://soak/usage"
_FAULTS = ("reset", "lose", (500, "InternalError"), (503, "SlowDown"), (400, "ExpiredToken"))


class State(NamedTuple):
    """The digests that may answer to a name. A name that is not registered has neither."""

    current: str | None = None
    candidate: str | None = None


def _state_of(described: dict) -> State:
    return State(described.get("version"), (described.get("candidate") or {}).get("version"))


@dataclass
class Soak:
    server: Lorahost
    s3: FaultyS3
    # Digest -> its source in S3, and the model that PEFT makes of it. None is the base.
    sources: dict[str, str]
    references: dict[str | None, object]
    broken: list[Path]
    # What each name may be now. A change that failed may have landed, so that adds one.
    possible: dict[str, set[State]] = field(default_factory=lambda: {name: {State()} for name in _NAMES})
    # Each name's versions, with the time from which a request could get them.
    history: dict[str, list[tuple[float, set[str | None]]]] = field(default_factory=dict)
    # The versions that each name was last seen to have.
    versions: dict[str, list[str]] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    wrong: list[str] = field(default_factory=list)
    usage: ClientCounts = field(default_factory=ClientCounts)
    largest: float = 0
    _scoring: threading.Lock = field(default_factory=threading.Lock)

    def call(self, dice: random.Random) -> None:
        name, ids = dice.choice([*_NAMES, BASE]), [7] * dice.choice((1, 130))
        # Long prompts share a beginning, so that the prefix cache is in play.
        ids += [dice.randrange(256) for _ in range(dice.randrange(1, 40))]
        body = {"model": name, "prompt": ids, "max_tokens": 8, "temperature": 0, "logprobs": 0}
        # The name may have lost that version since.
        asked = dice.choice(self.versions[name]) if self.versions.get(name) and dice.random() < 0.1 else None
        body |= {"model": f"{name}@{asked[:8]}"} if asked else {"user": str(dice.randrange(50))}
        sent = time.monotonic()
        reply = self._post("/v1/completions", body | {"ignore_eos": True, "return_token_ids": True})
        allowed, version = self._since(name, sent), reply.headers.get(VERSION)
        allowed = {asked, None} if asked else allowed
        self.usage.count_openai(reply, None if name == BASE else name)
        if reply.status_code == 503 or (reply.status_code == 404 and None in allowed):
            self.counts["Requests refused, as S3 failed or the name was removed"] += 1
        elif not reply.ok or version not in allowed or (version is None) != (name == BASE):
            self.wrong.append(f"{name} gave {reply.status_code} as {version}: {reply.text[:200]}")
        else:
            (choice,) = reply.json()["choices"]
            with self._scoring:
                expected = token_logprobs(self.references[version], ids + choice["token_ids"])[-8:]
                difference = largest_difference(choice["logprobs"]["token_logprobs"], expected)
                self.largest = max(self.largest, difference)
                self.counts["Answers checked against PEFT"] += 1
                self.counts["Answers checked that were to NAME@VERSION"] += bool(asked)
                is_candidate = any(version == state.candidate for state in self.possible.get(name, ()))
                self.counts["Answers checked that were a candidate's"] += bool(
                    version and is_candidate and not asked
                )
            if not difference < TOLERANCE:
                self.wrong.append(f"{name} as {version} is off by {difference}")

    def call_lmi(self, dice: random.Random) -> None:
        """One to three inputs, each with an adapter. Only the usage log is checked against the reply."""
        names = dice.choices(_NAMES[:4], k=dice.randrange(1, 4))
        inputs = ["a" * dice.randrange(1, 200) for _ in names]
        parameters = {"max_new_tokens": dice.randrange(1, 9), "details": True}
        reply = self._post("/invocations", {"inputs": inputs, "adapters": names, "parameters": parameters})
        self.usage.count_lmi(reply, names)
        if reply.status_code not in (200, 424, 503):
            self.wrong.append(f"{names} gave {reply.status_code}: {reply.text[:200]}")
        self.counts["LMI requests answered"] += reply.ok
        time.sleep(0.5)

    def hang_up(self, dice: random.Random) -> None:
        body = {"model": dice.choice(_NAMES), "prompt": [5], "max_tokens": 1000, "ignore_eos": True}
        body |= {"stream": True, "return_token_ids": True}
        with self._post("/v1/completions", body, stream=True) as reply:
            # Closing the iterator would close the connection, so it is kept until the hang-up.
            lines = reply.iter_lines()
            events = islice((line for line in lines if line.startswith(b"data: {")), dice.randrange(6))
            read = sum(len(json.loads(event[6:])["choices"][0]["token_ids"]) for event in events)
            time.sleep(dice.uniform(0, 0.3))
            self.counts["Hang-ups"] += reply.ok
        self.usage.count_hang_up(reply, body["model"], len(body["prompt"]), read, body["max_tokens"])
        time.sleep(0.5)

    def change(self, dice: random.Random) -> None:
        name, digest = dice.choice(_NAMES), dice.choice(list(self.sources))
        path, src, traffic = f"/adapters/{name}", self.sources[digest], dice.choice((0, 10, 50, 100))
        described, listed = (requests.get(self.server.url + path + rest) for rest in ("", "/versions"))
        if 503 in (described.status_code, listed.status_code):
            return
        found = described.json()
        if _state_of(found) not in self.possible[name]:
            self.wrong.append(f"{name} is {_state_of(found)}: a change was lost")
        self.versions[name] = [one["version"] for one in listed.json().get("versions", ())]
        older = dice.choice(self.versions[name] or [digest])
        actions = ["update", "update", "stage", "stage", "stage", "rollback", "go back", "break"]
        actions += ["share", "promote"] * 3 if found.get("candidate") else ["remove"] * (dice.random() < 0.5)
        action = dice.choice(actions) if "version" in found else "add"
        if action == "break":
            reply = self._post(f"{path}/update", {"src": str(dice.choice(self.broken))})
            self.counts["Broken adapters refused"] += reply.status_code == 424
            if reply.status_code not in (424, 503):
                self.wrong.append(f"A broken adapter gave {reply.status_code}")
            return
        route, arguments, after = {
            "add": ("/adapters", {"name": name, "src": src}, lambda _: State(digest)),
            "update": (f"{path}/update", {"src": src}, lambda _: State(digest)),
            "stage": (
                f"{path}/update",
                {"src": src, "traffic": traffic},
                lambda state: state if state.current == digest else State(state.current, digest),
            ),
            "share": (f"{path}/update", {"traffic": traffic}, lambda state: state),
            "promote": (f"{path}/promote", {}, lambda state: State(state.candidate or state.current)),
            "go back": (f"{path}/rollback", {"version": older[:8]}, lambda _: State(older)),
            "rollback": (
                f"{path}/rollback",
                {},
                lambda state: State(state.current if state.candidate else found.get("previous_version")),
            ),
            "remove": (path, None, lambda _: State()),
        }[action]
        outcomes = set(map(after, self.possible[name]))
        # The server may not yet have seen a change whose reply was lost, and would roll that one back.
        outcomes |= {State(found.get("version"))} if action == "rollback" else set()
        self._may_be(name, self.possible[name] | outcomes)
        reply = requests.delete(self.server.url + path) if arguments is None else self._post(route, arguments)
        if reply.ok:
            # The reply names the version that the change was about.
            confirmed = {state for state in outcomes if reply.headers.get(VERSION) in state}
            self.wrong += [] if confirmed else [f"{action} of {name} gave {reply.headers.get(VERSION)}"]
            self._may_be(name, confirmed or outcomes)
            self.counts["Changes made that were promotions"] += action == "promote"
        elif reply.status_code not in (404, 409, 503):
            self.wrong.append(f"{action} of {name} gave {reply.status_code}: {reply.text[:200]}")
        self.counts["Changes made" if reply.ok else "Changes refused"] += 1
        time.sleep(0.3)

    def trouble(self, dice: random.Random) -> None:
        share = dice.choice((0.2, 0.5, 1))

        def fault(_method: str, _path: str) -> object:
            struck = dice.random() < share
            self.counts["S3 faults"] += struck
            return dice.choice(_FAULTS) if struck else None

        time.sleep(dice.uniform(5, 15))
        self.s3.fault = fault
        time.sleep(dice.uniform(1, 6))
        self.s3.fault = lambda *_: None
        self.s3.seen.clear()

    def lost(self, server: Lorahost) -> list[str]:
        listed = {
            one["name"]: _state_of(one) for one in requests.get(f"{server.url}/adapters").json()["adapters"]
        }
        return [name for name in _NAMES if listed.get(name, State()) not in self.possible[name]]

    def _may_be(self, name: str, states: set[State]) -> None:
        self.possible[name] = states
        versions = {state.current for state in states} | {
            state.candidate for state in states if state.candidate
        }
        self.history.setdefault(name, []).append((time.monotonic(), versions))

    def _since(self, name: str, sent: float) -> set[str | None]:
        allowed: set[str | None] = set()
        for since, versions in reversed(self.history.get(name, ())):
            allowed |= versions
            if since <= sent:
                return allowed
        return allowed | {None}

    def _post(self, path: str, body: object, *, stream: bool = False) -> requests.Response:
        return requests.post(self.server.url + path, json=body, stream=stream, timeout=300)


def run(report: Report) -> None:
    moto = start_moto("soak")
    with tempfile.TemporaryDirectory() as root, FaultyS3() as s3:
        sources, references = _versions(Path(root))
        broken = [build(tiny(), Path(root, name)) for name, (build, _) in BROKEN.items()]
        # Fewer slots, places in memory and bytes on disk than the adapters need.
        options = {"dtype": "float32", "max_loras": 3, "max_cpu_loras": 5, "adapter_cache_size": "6MiB"}
        options |= {"adapter_registry": "s3://soak/registry", "adapter_features": "dora", "threads": 1}
        options |= {"usage_log": _USAGE_LOG, "enable_prompt_tokens_details": True}
        with Lorahost(tiny(), variables=s3.variables, kv_cache_memory_bytes=2**25, **options) as server:
            soak = Soak(server, s3, sources, references, broken)
            processes, memory = {process.pid for process in server.processes()}, _keep_busy(soak)
            ended = processes - {process.pid for process in server.processes()}
            evictions = [
                line for line in requests.get(f"{server.url}/metrics").text.splitlines() if "miss" in line
            ]
        with Lorahost(tiny(), **options) as replica:
            lost = soak.lost(replica)
            # A second replica's lines, and so late that only SIGTERM stores the last of them.
            soak.server = replica
            for seed in range(20):
                soak.call(random.Random(seed))
    registry = Registry.open(options["adapter_registry"])
    garbage, damage = collect_garbage(registry), check(registry, deep=True).damage
    miscounted = soak.usage.differences(_USAGE_LOG)
    moto.stop()
    quarter = len(memory) // 4
    early, late = (median(part) / 2**20 for part in (memory[quarter : 2 * quarter], memory[-quarter:]))
    misses = {line.split('tier="')[1][:4]: line.split()[-1] for line in evictions if "lookups_total" in line}
    rows = [
        *sorted(soak.counts.items()),
        *((f"Loads after eviction from {tier}", round(float(count))) for tier, count in misses.items()),
        ("Largest log-prob difference", f"{soak.largest:.1e}"),
        ("Wrong answers", len(soak.wrong)),
        ("Processes that ended", len(ended)),
        ("Registrations lost, as a new replica sees them", len(lost)),
        ("Files that faults left for `gc`", len(garbage)),
        ("Damage that `registry check --deep` then found", len(damage)),
        ("Requests matched with the usage log", len(soak.usage.expected)),
        ("Differences from the usage log", len(miscounted)),
        ("Median MiB in the second and last quarter", f"{early:.0f}, {late:.0f}"),
    ]
    report.table([f"In {MINUTES:g} minutes", ""], rows)
    if soak.wrong or ended or lost or damage or miscounted or late > 1.02 * early:
        raise SystemExit("\n".join(["The soak failed.", *soak.wrong[:20], *damage, *miscounted[:20]]))


def _versions(root: Path) -> tuple[dict[str, str], dict[str | None, object]]:
    base = BaseCheckpoint(read_layout(tiny()), tiny(), load_file(tiny() / "model.safetensors").get)
    sources, references = {}, {None: load_model(tiny())}
    for seed in range(30):
        folder = make_lora(
            tiny(), root / f"v{seed}", seed=seed, r=(4, 8, 16)[seed % 3], use_dora=seed % 4 == 0
        )
        scratch = Path(tempfile.mkdtemp(dir=root))
        digest = prepare_adapter(str(folder), base, scratch, max_size=2**30).prepared.digest
        sources[digest], references[digest] = upload(folder, f"s3://soak/v{seed}"), load_peft(tiny(), folder)
    return sources, references


def _keep_busy(soak: Soak) -> list[int]:
    """Returns readings of the server's memory."""
    deadline, memory = time.monotonic() + 60 * MINUTES, []

    def repeat(seed: int, action: Callable[[random.Random], None]) -> None:
        dice = random.Random(seed)
        while time.monotonic() < deadline:
            action(dice)

    def watch(_dice: random.Random) -> None:
        time.sleep(5)
        memory.append(soak.server.memory())
        if len(memory) % 12 == 0:
            progress(f"{memory[-1] / 2**20:.0f} MiB, {len(soak.wrong)} wrong, {dict(soak.counts)}")

    actions = [*[soak.call] * 6, soak.hang_up, soak.change, soak.trouble, watch, soak.call_lmi]
    with ThreadPoolExecutor(len(actions)) as pool:
        list(pool.map(repeat, range(len(actions)), actions))
    return memory
