"""Serves adapters with too few slots, calls them all at once, and compares each answer with its reference."""

import json
import os
import random
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.support.server import Server, together, until
from tests.tasks.bases import MAX_TOKENS

TOLERANCE = 1e-3
SLOTS = 2
# The largest difference in each test, for the summary that conftest.py prints.
differences = {}

# Run in the server before it forks its engine. Each line has one step's sequences, as vLLM scheduled them.
_RECORD_STEPS = """
import json
from vllm.v1.core.sched.scheduler import Scheduler

def record(scheduler, step, original=Scheduler._update_after_schedule):
    rows = []
    for key, count in step.num_scheduled_tokens.items():
        request = scheduler.requests[key]
        lora_id = request.lora_request and request.lora_request.lora_int_id
        rows.append((lora_id, request.num_computed_tokens, count, request.num_prompt_tokens))
    with open({path!r}, "a") as file:
        print(json.dumps(rows), file=file)
    return original(scheduler, step)

Scheduler._update_after_schedule = record
"""


@dataclass(frozen=True)
class Scheduled:
    """One sequence in one step. Its tokens `start` to `start + count` are computed."""

    lora_id: int | None
    start: int
    count: int
    length: int


class PoolingServer(Server):
    """In float32, with the routes' answers as tensors in the order of their inputs."""

    def __init__(self, base, adapters=None, **options):
        self._steps = tempfile.NamedTemporaryFile()  # noqa: SIM115
        if adapters:
            options["lora_adapters"] = ",".join(f"{name}={folder}" for name, folder in adapters.items())
        usual = {"dtype": "float32", "max_loras": SLOTS, "max_model_len": MAX_TOKENS}
        super().__init__(base, before=_RECORD_STEPS.format(path=self._steps.name), **usual | options)

    def steps(self):
        lines = Path(self._steps.name).read_text().splitlines()
        return [[Scheduled(*row) for row in json.loads(line)] for line in lines]

    def answer(self, path, name, **body):
        reply = self.post(path, body | ({"model": name} if name else {}))
        assert reply.ok, f"{path} for {name}: {reply.text}"
        return reply.json()

    def embeddings(self, name, texts, **extra):
        rows = self.answer("/v1/embeddings", name, input=texts, **extra)["data"]
        return _in_order(rows, "embedding")

    def embed(self, name, texts, **extra):
        return torch.tensor(self.answer("/embed", name, inputs=texts, **extra))

    def classify(self, name, texts, **extra):
        return _in_order(self.answer("/classify", name, input=texts, **extra)["data"], "probs")

    def predict(self, name, inputs, labels, **extra):
        """Each input is a text or a pair. The columns are in the order of `labels`."""
        inputs = [[one] if isinstance(one, str) else one for one in inputs]
        rows = self.answer("/predict", name, inputs=inputs, **extra)
        by_label = [{one["label"]: one["score"] for one in row} for row in rows]
        assert all(sorted(row) == sorted(labels) for row in by_label), by_label
        return torch.tensor([[row[label] for label in labels] for row in by_label])

    def pair_scores(self, name, pairs, **extra):
        queries, documents = zip(*pairs, strict=True)
        return _in_order(
            self.answer("/score", name, text_1=queries, text_2=documents, **extra)["data"], "score"
        )

    def tei_rerank(self, name, query, texts, **extra):
        return _in_order(self.answer("/rerank", name, query=query, texts=texts, **extra), "score")

    def rerank(self, name, query, documents, **extra):
        rows = self.answer("/v1/rerank", name, query=query, documents=documents, **extra)["results"]
        return _in_order(rows, "relevance_score")

    def in_slots(self):
        return {name for name, level in self.scrape().levels().items() if level == "gpu"}


def _in_order(rows, field):
    return torch.tensor([row[field] for row in sorted(rows, key=lambda row: row["index"])])


@dataclass(frozen=True)
class Question:
    """One request, for an adapter or for the base, and what it must give."""

    name: str | None
    about: str
    send: Callable[[PoolingServer], torch.Tensor]
    expected: torch.Tensor


def question(name, expected, method, *arguments, **extra):
    about = f"{name or 'The base'} on {method.__name__} with {extra}"
    return Question(name, about, lambda server: method(server, name, *arguments, **extra), expected)


def difference(found, expected):
    """The largest, and infinity where the shapes differ or a number is NaN."""
    if found.shape != expected.shape:
        return torch.inf
    return (found - expected).abs().nan_to_num(torch.inf).max().item()


def assert_answers(server, questions):
    """Sends them all at once."""
    found = together(lambda one: difference(one.send(server), one.expected), questions)
    test = os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0]
    differences[test] = max(differences.get(test, 0), *found)
    wrong = [f"{one.about}: {off:.1e}" for one, off in zip(questions, found, strict=True) if off >= TOLERANCE]
    assert not wrong, "\n".join(sorted(set(wrong)))


def assert_parity(server, questions):
    """Every answer is right in steps that mix adapters, and again after each adapter has lost its slot."""
    names = {one.name for one in questions}
    adapters, earlier = names - {None}, len(server.steps())
    assert len(adapters) >= 2 * SLOTS

    def was_mixed():
        assert_answers(server, random.Random(0).sample(questions * 2, 2 * len(questions)))
        batches = [{sequence.lora_id for sequence in step} for step in server.steps()[earlier:]]
        most = max(len(batch - {None}) for batch in batches)
        assert most <= SLOTS
        return most == SLOTS and (None not in names or any(None in one and len(one) > 1 for one in batches))

    # Which requests meet in a step depends on when they arrive.
    assert any(was_mixed() for _ in range(5))

    # In this order, each finds that the others have taken the slots.
    one_each = list({one.name: one for one in questions if one.name}.values())
    for one in one_each[-SLOTS:]:
        assert_answers(server, [one])
    for one in one_each:
        until(lambda name=one.name: name not in server.in_slots(), 10)
        assert_answers(server, [one])
        until(lambda name=one.name: name in server.in_slots(), 10)
        assert server.metric("lorahost_adapters", tier="device") == SLOTS
