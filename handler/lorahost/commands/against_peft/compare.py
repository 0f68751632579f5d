"""Starts the engine, scores prompts with it, and compares them with PEFT's."""

import asyncio
import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lorahost.adapters.sources.fetch import fetch_adapter
from lorahost.checkpoint.model_files import ModelFiles, open_model
from lorahost.commands.against_peft.comparison import Comparison, least_effect
from lorahost.engine.interface import GenerationParams
from lorahost.engine.process_setup import on_cpu
from lorahost.errors import SettingsError
from lorahost.service.resolvers.resolver import AdapterRef
from lorahost.service.service import Service
from lorahost.settings import Settings
from lorahost.settings.schema import NamedSource
from lorahost.startup.launch import LaunchedEngine, launch
from lorahost.startup.open_service import open_service

DEFAULT_PROMPTS = ("The quick brown fox jumps over the lazy dog, and then it runs into the woods.",)
_DECODED_TOKENS = 4
# Nothing that is registered here may reach the replicas.
_ALONE = dict.fromkeys(("adapter_registry", "adapter_store", "adapter_sources", "tenants", "usage_log"))


class _Scores(NamedTuple):
    """Each prompt's ids with those decoded after it, and the engine's log-probs of all but each first."""

    ids: list[list[int]]
    logprobs: list[float]


def compare_adapters(
    settings: Settings, adapters: Sequence[str], prompts: Sequence[str], base: str | None
) -> list[Comparison]:
    """Judges the user's adapters. `base` is the unsharded model for PEFT, if another is served."""
    served, reference = _open_both(settings, base)
    changes: dict[str, Any] = _ALONE | {"enable_lora": True}
    # In 16 bits, rounding alone would hide a fault. A GPU's kernels for adapters take nothing else.
    if on_cpu() and not served.manifest and not served.config.get("quantization_config"):
        changes["dtype"] = "float32"
    sources = [os.path.abspath(src) if os.path.exists(src) else src for src in adapters]
    changes["lora_adapters"] = tuple(NamedSource(f"checked {n}", src) for n, src in enumerate(sources))
    with launch(settings.model_copy(update=changes)) as launched:
        # Only now, as the engine must be forked before anything uses torch.
        from lorahost.commands.against_peft.compare_pooling import compare_pooling_adapters

        compare = compare_pooling_adapters if served.task.pools else _compare_adapters
        return asyncio.run(compare(launched, reference, adapters, prompts))


def compare_random(
    settings: Settings, prompts: Sequence[str], base: str | None
) -> tuple[list[Comparison], str]:
    """Judges the base and a random adapter of each enabled kind. Also returns the type that they ran in."""
    _, reference = _open_both(settings, base)
    # Room for all in one batch: four kinds of plain LoRA, and one that `vocabulary` implies.
    slots = max(settings.max_loras, 5 + len(settings.adapter_features or ()))
    changes = {"enable_lora": settings.enable_lora is not False, "max_loras": slots, "max_cpu_loras": None}
    with launch(settings.model_copy(update=_ALONE | changes)) as launched:
        from lorahost.commands.against_peft.compare_pooling import compare_pooling_random

        compare = compare_pooling_random if reference.task.pools else _compare_random
        return asyncio.run(compare(launched, reference, prompts)), launched.engine.dtype


def _open_both(settings: Settings, base: str | None) -> tuple[ModelFiles, ModelFiles]:
    if not importlib.util.find_spec("peft"):
        raise SettingsError("--against-peft needs PEFT: pip install peft")
    served = open_model(settings)
    reference = open_model(Settings(folder=Path.cwd(), model_id=base, task=served.task)) if base else served
    if not reference.weight_files:
        raise SettingsError("PEFT cannot read chunks. Name the original model with --peft-base.")
    return served, reference


async def _compare_adapters(
    launched: LaunchedEngine, files: ModelFiles, adapters: Sequence[str], prompts: Sequence[str]
) -> list[Comparison]:
    import peft

    from lorahost.commands.against_peft.reference import distance, load_reference, logprobs, peft_errors

    service, comparisons = await open_service(launched), []
    settings, folder = service.settings, launched.config.work / "reference"
    files.stage(folder, stream=False)
    for src, (name, _) in zip(adapters, settings.lora_adapters, strict=True):
        ids, ours = await _score(service, name, await _encode(service, name, prompts))
        adapter = fetch_adapter(src, launched.config.work, max_size=settings.max_adapter_size)
        vocab_size = launched.startup_result.preparations[name].prepared.summary.vocab_size
        with peft_errors(f"{src} on this base"):
            # Each time anew, as some kinds of adapter change the base's weights.
            model = load_reference(folder, trust_remote_code=settings.trust_remote_code)
            if vocab_size != model.get_input_embeddings().num_embeddings:
                model.resize_token_embeddings(vocab_size, mean_resizing=False)
            plain = logprobs(model, ids)
            adapted = logprobs(peft.PeftModel.from_pretrained(model, adapter).float().eval(), ids)
        comparisons.append(Comparison(src, distance(ours, adapted), distance(plain, adapted)))
    return comparisons


async def _compare_random(
    launched: LaunchedEngine, files: ModelFiles, prompts: Sequence[str]
) -> list[Comparison]:
    from lorahost.commands.against_peft.random_adapters import random_configs, randomise
    from lorahost.commands.against_peft.reference import distance, load_reference, logprobs, peft_errors

    service, work = await open_service(launched), launched.config.work
    encoded, models = await _encode(service, None, prompts), {}
    files.stage(work / "reference", stream=False)
    with peft_errors("this base"):
        base = load_reference(work / "reference", trust_remote_code=service.settings.trust_remote_code)
    configs = random_configs(base, service.adapters.limits, encoded[0]) if service.has_adapters else {}
    for kind, config in configs.items():
        label = f"random {kind}"
        with peft_errors(f"a {label} adapter"):
            models[label] = randomise(base, kind, config, encoded, least_effect(launched.engine.dtype))
            models[label].save_pretrained(work / kind, save_embedding_layers=False)
        await service.adapters.admin.register(label, str(work / kind), preload=True, pin=False)
    served = await asyncio.gather(*(_score(service, name, encoded) for name in (None, *models)))
    comparisons = []
    for name, (ids, ours) in zip((None, *models), served, strict=True):
        with peft_errors(name or "this base"):
            plain = logprobs(base, ids)
            expected = logprobs(models[name], ids) if name else plain
        effect = distance(plain, expected) if name else None
        comparisons.append(Comparison(name or "base", distance(ours, expected), effect))
    return comparisons


async def _encode(service: Service, name: str | None, prompts: Sequence[str]) -> list[list[int]]:
    async with service.own_lease(AdapterRef(name) if name else None) as lease:
        encoded = [await lease.session.encode(prompt, None) for prompt in prompts]
    if min(map(len, encoded)) < 2:
        raise SettingsError("Each --prompt needs two tokens at least.")
    return encoded


async def _score(service: Service, name: str | None, prompts: list[list[int]]) -> _Scores:
    scores = _Scores([], [])
    async with service.own_lease(AdapterRef(name) if name else None) as lease:
        lease.gate.expect(len(prompts))
        for ids in prompts:
            params = GenerationParams(
                {"temperature": 0, "ignore_eos": True},
                max_new_tokens=min(_DECODED_TOKENS, service.engine.max_model_len - len(ids)),
                logprobs=True,
                prompt_logprobs=True,
            )
            generation = lease.session.generation(ids, params)
            decoded = [step.token async for step in generation.steps()]
            scores.ids.append([*ids, *(token.id for token in decoded)])
            scores.logprobs.extend(token.logprob or 0.0 for token in (*generation.prefill, *decoded)[1:])
    return scores
