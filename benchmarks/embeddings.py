"""Embeddings a second on all-MiniLM-L6-v2, of the base and over 8 adapters, with the answers checked."""

import asyncio
import base64
import os
import random
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import numpy as np
import peft
import torch
import transformers
from huggingface_hub import snapshot_download
from sentence_transformers import SentenceTransformer

from benchmarks.material import made
from benchmarks.report import Report, percentile, progress, ratio, spread
from benchmarks.servers import BASE, Lorahost, Server, Stock
from benchmarks.traffic import AT_ONCE, patient_session
from lorahost.engine.process_setup import on_cpu

_TARGETS = ["query", "key", "value", "intermediate.dense", "output.dense"]
_MAX_TOKENS = 256
# The requests that each adapter gets in a round: searches of one query, and passages to index.
_SEARCHES, _PASSAGE_COUNTS = 20, (4, 8, 16)
_BATCH_SIZES = (2, 4, 8, 16, 32, 64)
_WARM_UP = 64
# One request in so many has its answer checked.
_CHECKED = 4
# Stock vLLM with adapters takes longer than all the others together, so it runs only the first rounds.
_SLOW_ROUNDS = 2


@dataclass(frozen=True)
class Request:
    adapter: str
    texts: list[str]


@dataclass(frozen=True)
class Result:
    # One array for each request.
    embeddings: list[np.ndarray]
    seconds: float
    # Of the requests with one text.
    latencies: Sequence[float] = ()

    @property
    def rate(self) -> float:
        return sum(map(len, self.embeddings)) / self.seconds


Peer = Callable[[Sequence[Request]], Result]


def run(report: Report) -> None:
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    model = _minilm()
    adapters = {f"a{seed}": _lora(model, 16 if seed % 2 else 8, seed) for seed in range(8)}
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    warm_up, *rounds = (_requests(adapters, tokenizer, seed) for seed in range(report.rounds(9) + 1))
    texts = [text for request in rounds[0] for text in request.texts]
    tokens = sum(map(len, tokenizer(texts)["input_ids"]))
    report.say(f"The first round has {len(rounds[0])} requests, {len(texts)} texts and {tokens} tokens.")

    usual = {"dtype": report.dtype, "max_model_len": _MAX_TOKENS, "max_num_seqs": 128}
    with_slots = usual | {"max_loras": 8, "max_lora_rank": 16}
    library = Library(model, adapters, report.dtype)
    library.choose_batch_sizes(warm_up)
    with ExitStack() as running:

        def started(server: Server) -> Peer:
            return partial(_send, running.enter_context(server))

        ours = started(Lorahost(model, adapters, **with_slots))
        mixed = {"lorahost": ours, "sentence-transformers": library.embed}
        base = dict(mixed)
        for mode, eager in (("eager", True), ("compiled", False)):
            mixed[f"stock vLLM, {mode}"] = started(Stock(model, adapters, enforce_eager=eager, **with_slots))
            base[f"stock vLLM, LoRA off, {mode}"] = started(Stock(model, enforce_eager=eager, **usual))
        peers = {
            f"{name}, 8 adapters": (peer, rounds[:_SLOW_ROUNDS] if name.startswith("stock") else rounds)
            for name, peer in mixed.items()
        }
        peers |= {f"{name}, base": (peer, [*map(_to_base, rounds)]) for name, peer in base.items()}
        for peer in mixed.values():
            peer(warm_up[:_WARM_UP])
        for peer in base.values():
            peer(_to_base(warm_up[:_WARM_UP]))
        # Each trial takes the next round's requests. Sorted, so that a server's two trials are neighbours.
        trials = {name: partial(next, map(*peers[name]), None) for name in sorted(peers)}
        results = {name: [*filter(None, own)] for name, own in report.in_turns(trials, len(rounds)).items()}

    progress("checking the answers")
    reference = Reference(model, adapters, rounds)
    errors = {name: reference.largest_error(name, peers[name][1], own) for name, own in results.items()}
    _tabulate(report, results, errors)
    sizes = library.batch_sizes
    report.say(
        f"An adapter moves an embedding by at least {reference.least_effect:.2f}. sentence-transformers ran "
        f"batches of {sizes[False]} for adapters, and of {sizes[True]} for the base."
    )


def _tabulate(report: Report, results: Mapping[str, list[Result]], errors: Mapping[str, float]) -> None:
    rate = {name: [result.rate for result in own] for name, own in results.items()}
    report.keep(rate)

    def latency(name: str) -> str:
        seconds = [one for result in results[name] for one in result.latencies]
        return " / ".join(f"{1000 * percentile(seconds, p):.0f}" for p in (0.5, 0.99)) if seconds else ""

    report.table(
        [report.dtype, "Embeddings/s", "One query, ms, p50 / p99", "Largest error"],
        [(name, spread(rate[name], 0), latency(name), f"{errors[name]:.1e}") for name in rate],
    )

    def best(first: str, last: str) -> str:
        named = (name for name in rate if name.startswith(first) and name.endswith(last))
        return max(named, key=lambda name: median(rate[name]))

    pairs = [("lorahost, 8 adapters", "lorahost, base")]
    pairs += [
        (f"lorahost, {traffic}", best(peer, traffic))
        for traffic in ("8 adapters", "base")
        for peer in ("stock", "sentence-transformers")
    ]
    report.table(
        ["This", "over this", "Ratio"], [(a, b, ratio(rate[a][: len(rate[b])], rate[b])) for a, b in pairs]
    )


def _minilm() -> Path:
    files = ["*.json", "vocab.txt", "model.safetensors"]
    download = partial(snapshot_download, "sentence-transformers/all-MiniLM-L6-v2", allow_patterns=files)
    return made("minilm", lambda to: shutil.copytree(download(), to))


def _lora(model: Path, rank: int, seed: int) -> Path:
    def make(to: Path) -> None:
        torch.manual_seed(seed)
        config = peft.LoraConfig(
            task_type="FEATURE_EXTRACTION", r=rank, lora_alpha=rank, target_modules=_TARGETS
        )
        adapted = peft.get_peft_model(transformers.AutoModel.from_pretrained(model), config)
        for name, parameter in adapted.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.4 / rank**0.5)
        adapted.save_pretrained(to)

    return made(f"minilm-adapters/r{rank}-{seed}", make)


def _requests(adapters: Mapping[str, Path], tokenizer: Callable[[str], Mapping], seed: int) -> list[Request]:
    """Runs of words from Python's language reference: 3 to 15 for a query, and 20 to 150 for a passage."""
    generator, words = random.Random(seed), re.findall(r"[A-Za-z]+[,.]?", " ".join(topics.values()))

    def text(least: int, most: int) -> str:
        while True:
            start = generator.randrange(len(words) - most)
            drawn = " ".join(words[start : start + generator.randint(least, most)])
            if len(tokenizer(drawn)["input_ids"]) <= _MAX_TOKENS:
                return drawn

    requests = [Request(name, [text(3, 15)]) for name in adapters for _ in range(_SEARCHES)]
    requests += [
        Request(name, [text(20, 150) for _ in range(n)]) for name in adapters for n in _PASSAGE_COUNTS
    ]
    generator.shuffle(requests)
    return requests


def _to_base(requests: Sequence[Request]) -> list[Request]:
    return [Request(BASE, request.texts) for request in requests]


def _send(server: Server, requests: Sequence[Request]) -> Result:
    """Each caller sends its next request as soon as its last has ended, in base64 as OpenAI's SDK does."""
    waiting, replies, latencies = enumerate(requests), {}, []

    async def caller(session) -> None:
        for number, request in waiting:
            sent = time.perf_counter()
            body = {"model": request.adapter, "input": request.texts, "encoding_format": "base64"}
            async with session.post(f"{server.url}/v1/embeddings", json=body) as reply:
                if not reply.ok:
                    raise RuntimeError(f"{type(server).__name__}, {request.adapter}: {await reply.text()}")
                rows = [base64.b64decode(row["embedding"]) for row in (await reply.json())["data"]]
            replies[number] = np.stack([np.frombuffer(row, np.float32) for row in rows])
            if len(rows) == 1:
                latencies.append(time.perf_counter() - sent)

    async def callers() -> float:
        async with patient_session() as session:
            started = time.perf_counter()
            await asyncio.gather(*(caller(session) for _ in range(AT_ONCE)))
            return time.perf_counter() - started

    seconds = asyncio.run(callers())
    return Result([replies[number] for number in range(len(requests))], seconds, latencies)


class Library:
    """sentence-transformers in this process. It pays for no HTTP, and has all of a round's texts at once.

    It groups them by adapter, and `encode` sorts each group by length. The base runs without PEFT's layers.
    """

    def __init__(self, model: Path, adapters: Mapping[str, Path], dtype: str) -> None:
        device = "cpu" if on_cpu() else "cuda"
        self._base, self._adapted = (SentenceTransformer(str(model), device=device) for _ in range(2))
        (name, path), *others = adapters.items()
        # PEFT puts its layers into the model that it is given.
        self._peft = peft.PeftModel.from_pretrained(self._adapted.transformers_model, path, name)
        for name, path in others:
            self._peft.load_adapter(path, name)
        for own in (self._base, self._adapted):
            own.to(getattr(torch, dtype))
        # By whether the requests are the base's.
        self.batch_sizes = {True: 8, False: 8}

    def choose_batch_sizes(self, requests: Sequence[Request]) -> None:
        """The fastest, as small batches pad less and large ones multiply faster."""
        progress("choosing sentence-transformers' batch sizes")
        for is_base, own in ((False, requests), (True, _to_base(requests))):
            self.embed(own)
            rates = {}
            for size in _BATCH_SIZES:
                self.batch_sizes[is_base] = size
                rates[size] = self.embed(own).rate
            self.batch_sizes[is_base] = max(rates, key=rates.__getitem__)

    def embed(self, requests: Sequence[Request]) -> Result:
        started, groups, rows = time.perf_counter(), defaultdict(list), {}
        for request in requests:
            groups[request.adapter] += request.texts
        for name, texts in groups.items():
            if name != BASE:
                self._peft.set_adapter(name)
            model = self._base if name == BASE else self._adapted
            rows[name] = iter(model.encode(texts, batch_size=self.batch_sizes[name == BASE]))
        embeddings = [np.stack([next(rows[one.adapter]) for _ in one.texts]) for one in requests]
        return Result(embeddings, time.perf_counter() - started)


class Reference:
    """sentence-transformers' embeddings in float32, for a sample of every round. Errors are distances."""

    def __init__(
        self, model: Path, adapters: Mapping[str, Path], rounds: Sequence[Sequence[Request]]
    ) -> None:
        library = Library(model, adapters, "float32")
        sample = [request for requests in rounds for request in requests[::_CHECKED]]
        self._adapted = np.concatenate(library.embed(sample).embeddings)
        self._base = np.concatenate(library.embed(_to_base(sample)).embeddings)
        self.least_effect = float(np.linalg.norm(self._adapted - self._base, axis=1).min())

    def largest_error(
        self, name: str, rounds: Sequence[Sequence[Request]], results: Sequence[Result]
    ) -> float:
        expected = self._base if rounds[0][0].adapter == BASE else self._adapted
        found = np.concatenate([rows for result in results for rows in result.embeddings[::_CHECKED]])
        error = float(np.linalg.norm(found - expected[: len(found)], axis=1).max())
        if not error < self.least_effect / 4:
            raise RuntimeError(
                f"{name} is off by {error:.3f}; an adapter's effect is {self.least_effect:.3f}."
            )
        return error
