"""PEFT with transformers' `generate`, mixing adapters in one batch. It pays for no HTTP."""

import time
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

import peft
import torch
import transformers

from benchmarks.servers import BASE
from benchmarks.traffic import Timing, prompt


class Peft:
    def __init__(self, model: Path, adapters: Mapping[str, Path], dtype: str) -> None:
        transformers.logging.disable_progress_bar()
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        (name, path), *others = adapters.items()
        self._model = peft.PeftModel.from_pretrained(base, path, name)
        for name, path in others:
            self._model.load_adapter(path, name)
        self._model.to(self._device).eval()

    def send(self, adapters: Sequence[str], tokens_in: int = 64, tokens_out: int = 32) -> Timing:
        ids = torch.tensor([prompt(tokens_in) for _ in adapters], device=self._device)
        clock, started = _Clock(), time.perf_counter()
        self._model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            adapter_names=["__base__" if name == BASE else name for name in adapters],
            min_new_tokens=tokens_out,
            max_new_tokens=tokens_out,
            do_sample=False,
            streamer=clock,
        )
        # The first is the prompt itself.
        _, *steps = clock.times
        gaps = [later - earlier for earlier, later in pairwise(steps)]
        return Timing(len(adapters) * tokens_out, steps[-1] - started, [steps[0] - started], gaps)


class _Clock:
    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """transformers calls it."""
