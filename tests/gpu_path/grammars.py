"""Structured output against PEFT, while one sequence's token masks do not come."""

import itertools
import json
from contextlib import suppress

import psutil
import torch

from tests.families.trial import IDS, TOLERANCE
from tests.gpu_path.trial import holds
from tests.support.models import largest_difference, make_tokenizer

# Text takes its letters from these in turn, so a matcher that has missed a token gives the wrong mask.
_HALVES = ("abcdefghijklm", "nopqrstuvwxyz")


def grammar_processes(server, depth=2):
    """At depth 2 the processes that hold a grammar, and at depth 3 those that follow a sequence."""
    found = [psutil.Process(server.pid)]
    for _ in range(depth):
        parents, found = found, []
        for parent in parents:
            with suppress(psutil.NoSuchProcess):
                found += parent.children()
    return set(found)


def beside_a_stopped_matcher(server, references, dtype, count):
    """The first of `references` streams, and its matcher is stopped until all the others have answered."""
    (stopped, *others), before = references, grammar_processes(server, 3)
    # xgrammar takes the first spelling, and llguidance the second.
    chunks = {stopped: _stream(server, stopped, "[a-m][n-z]" * count, count)}
    (matcher,) = grammar_processes(server, 3) - before
    matcher.suspend()
    for name in others:
        chunks[name] = list(_stream(server, name, "([a-m][n-z]){9}", 6))
    outcomes = {"late mask": holds(server.metric("vllm:num_requests_running") <= 1, "the others went on")}
    outcomes["overlap"] = holds(server.metric("lorahost_in_flight") >= 1, "it had not ended before them")
    matcher.resume()
    for name, own in chunks.items():
        outcomes[f"{name or 'base'}, with a grammar"] = _judge(references[name], list(own), dtype)
    return outcomes


def _stream(server, name, regex, count):
    body = {"model": name, "prompt": IDS, "max_tokens": count, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "logprobs": 0, "return_token_ids": True, "structured_outputs": {"regex": regex}}
    lines = server.post("/v1/completions", body, stream=True).iter_lines(None)
    chunks = (json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: {"))
    return itertools.chain([next(chunks)], chunks)


@torch.no_grad()
def _judge(reference, chunks, dtype):
    if "error" in chunks[-1]:
        return holds(False, str(chunks[-1]["error"]))
    choices, tokenizer = [chunk["choices"][0] for chunk in chunks], make_tokenizer()
    tokens = [token for choice in choices for token in choice["token_ids"]]
    scores = [score for choice in choices for score in choice["logprobs"]["token_logprobs"]]
    logits = reference(input_ids=torch.tensor([IDS + tokens])).logits[0, len(IDS) - 1 : -1]
    masked = torch.full_like(logits, -torch.inf)
    for turn, letters in enumerate(_HALVES):
        allowed = tokenizer.convert_tokens_to_ids(list(letters))
        masked[turn::2, allowed] = logits[turn::2, allowed]
    expected = masked.log_softmax(-1)[range(len(tokens)), tokens].tolist()
    difference = largest_difference(scores, expected)
    return holds(difference < TOLERANCE[dtype], f"differs by {difference:.2g}")
