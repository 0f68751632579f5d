"""The base as transformers runs it, in float32 on the CPU, and its log-probs."""

import copy
import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from lorahost.checkpoint.layout import model_class
from lorahost.errors import AdapterRefused


@contextmanager
def peft_errors(subject: str) -> Iterator[None]:
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            yield
    except (ValueError, KeyError, TypeError, RuntimeError, OSError, ImportError) as error:
        raise AdapterRefused(f"PEFT cannot run {subject}, so there is nothing to compare: {error}") from None


def load_reference(folder: Path, *, trust_remote_code: bool) -> Any:
    transformers.logging.disable_progress_bar()
    architectures = json.loads((folder / "config.json").read_bytes())["architectures"]
    kind = model_class(architectures) or transformers.AutoModelForCausalLM
    return kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", trust_remote_code=trust_remote_code
    ).eval()


def sharing_weights(model: Any) -> Any:
    """A copy for PEFT to put its layers into, which takes no memory for the weights."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})


def logprobs(model: Any, sequences: Sequence[list[int]]) -> list[float]:
    """The log-prob of each token but the first of each sequence."""
    found: list[float] = []
    for ids in sequences:
        logits = model(input_ids=torch.tensor([ids])).logits[0, :-1]
        found += logits.float().log_softmax(-1).gather(1, torch.tensor(ids[1:])[:, None])[:, 0].tolist()
    return found


def distance(left: Sequence[float], right: Sequence[float]) -> float:
    """The largest difference between two lists of log-probs. NaN if either holds one."""
    return (torch.tensor(left) - torch.tensor(right)).abs().max().item()
