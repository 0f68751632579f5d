"""`lorahost check --against-peft`: the same prompts through the real engine and through PEFT."""

import asyncio
import importlib.util
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lorahost.adapters.sources.fetch import fetch_adapter
from lorahost.checkpoint.model_files import open_model
from lorahost.engine.interface import GenerationParams
from lorahost.errors import AdapterRefused, SettingsError
from lorahost.service.adapter_service import AdapterRef
from lorahost.service.service import Service
from lorahost.settings import Settings
from lorahost.settings.schema import NamedSource
from lorahost.startup.launch import LaunchedEngine, launch
from lorahost.startup.open_service import open_service

DEFAULT_PROMPTS = ("The quick brown fox jumps over the lazy dog, and then it runs into the woods.",)

# A prompt's ids, and the log-prob of each after the first.
_Scores = tuple[list[int], list[float]]


class Comparison(NamedTuple):
    """The largest difference in log-prob between lorahost and PEFT, for one adapter."""

    src: str
    difference: float
    # The largest difference between PEFT with the adapter and without, for scale.
    effect: float


def compare(
    settings: Settings, adapters: Sequence[str], prompts: Sequence[str], base: str | None
) -> list[Comparison]:
    """Scores the prompts in both. `base` is the unsharded model for PEFT, if another is served."""
    if not importlib.util.find_spec("peft"):
        raise SettingsError("--against-peft needs PEFT: pip install peft")
    served = open_model(settings)
    reference = open_model(Settings(folder=Path.cwd(), model_id=base)) if base else served
    if not reference.weight_files:
        raise SettingsError("PEFT cannot read chunks. Name the original model with --peft-base.")
    changes: dict[str, Any] = {"enable_lora": True, "adapter_registry": None, "adapter_store": None}
    # In 16 bits, rounding alone would hide a fault.
    if not served.manifest and not served.config.get("quantization_config"):
        changes["dtype"] = "float32"
    sources = [os.path.abspath(src) if os.path.exists(src) else src for src in adapters]
    changes["lora_adapters"] = tuple(NamedSource(f"checked {n}", src) for n, src in enumerate(sources))
    settings = settings.model_copy(update=changes)
    with launch(settings) as launched:
        ours = asyncio.run(_score_all(launched, [name for name, _ in settings.lora_adapters], prompts))
        work = launched.config.work
        reference.stage(work / "reference", stream=False)
        return [
            _compare(src, scores, size, work, settings)
            for src, (scores, size) in zip(adapters, ours, strict=True)
        ]


async def _score_all(
    launched: LaunchedEngine, names: list[str], prompts: Sequence[str]
) -> list[tuple[list[_Scores], int]]:
    service, found = await open_service(launched), launched.startup_result.preparations
    return [
        ([await _score(service, name, prompt) for prompt in prompts], found[name].prepared.summary.vocab_size)
        for name in names
    ]


async def _score(service: Service, name: str, prompt: str) -> _Scores:
    async with service.lease(AdapterRef(name)) as lease:
        ids = await lease.session.encode(prompt, None)
        if len(ids) < 2:
            raise SettingsError("Each --prompt needs two tokens at least.")
        generation = lease.session.generation(
            ids, GenerationParams({"temperature": 0}, max_new_tokens=1, prompt_logprobs=True)
        )
        await lease.take_slot()
        async for _ in generation.steps():
            pass
    return ids, [token.logprob or 0.0 for token in generation.prefill[1:]]


def _compare(src: str, ours: list[_Scores], vocab_size: int, work: Path, settings: Settings) -> Comparison:
    import torch
    from transformers import AutoModelForCausalLM

    def scores(model: Any) -> torch.Tensor:
        rows = []
        for ids, _ in ours:
            logits = model(input_ids=torch.tensor([ids])).logits[0, :-1]
            rows.append(logits.float().log_softmax(-1).gather(1, torch.tensor(ids[1:])[:, None])[:, 0])
        return torch.cat(rows)

    folder = fetch_adapter(src, work, max_size=settings.max_adapter_size)
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            model = AutoModelForCausalLM.from_pretrained(
                work / "reference",
                dtype=torch.float32,
                attn_implementation="eager",
                trust_remote_code=settings.trust_remote_code,
            )
            if vocab_size != model.get_input_embeddings().num_embeddings:
                model.resize_token_embeddings(vocab_size, mean_resizing=False)
            plain = scores(model.eval())
            adapted = scores(
                importlib.import_module("peft").PeftModel.from_pretrained(model, folder).float().eval()
            )
    except (ValueError, KeyError, TypeError, RuntimeError, OSError, ImportError) as error:
        raise AdapterRefused(
            f"PEFT cannot run {src} on this base, so there is nothing to compare: {error}"
        ) from None
    served = torch.tensor([score for _, row in ours for score in row])
    return Comparison(src, (served - adapted).abs().max().item(), (plain - adapted).abs().max().item())
