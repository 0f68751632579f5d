"""The comparisons for a model that embeds or classifies. The references tokenise and pool by themselves."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor

from lorahost.adapters.sources.fetch import fetch_adapter
from lorahost.checkpoint.model_files import ModelFiles
from lorahost.checkpoint.pooling.backbone import read_backbone
from lorahost.checkpoint.pooling.base_pooler import cross_encoder
from lorahost.checkpoint.pooling.heads import head_of
from lorahost.commands.against_peft.comparison import Comparison, least_effect
from lorahost.commands.against_peft.pooling_reference import (
    Reference,
    TextInput,
    distance,
    has_sentence_files,
    load_base,
    load_saved,
)
from lorahost.commands.against_peft.random_adapters import move_until, random_configs
from lorahost.commands.against_peft.reference import peft_errors, sharing_weights
from lorahost.engine.interface import PoolingOptions
from lorahost.errors import SettingsError
from lorahost.service.resolvers.resolver import AdapterRef
from lorahost.service.service import Service
from lorahost.startup.launch import LaunchedEngine
from lorahost.startup.open_service import open_service
from lorahost.tasks import Task

_MEASURES = {Task.EMBEDDING: "relative embedding", Task.CLASSIFICATION: "logit"}
# Of a random classifier. One output would show only one direction of the hidden state.
_RANDOM_LABELS = 16


async def compare_pooling_adapters(
    launched: LaunchedEngine, files: ModelFiles, adapters: Sequence[str], prompts: Sequence[str]
) -> list[Comparison]:
    service, comparisons = await open_service(launched), []
    settings, folder, task = service.settings, launched.config.work / "reference", files.task
    files.stage(folder, stream=False)
    for src, (name, _) in zip(adapters, settings.lora_adapters, strict=True):
        adapter = fetch_adapter(src, launched.config.work, max_size=settings.max_adapter_size)
        inputs = _inputs(prompts, task, folder, adapter)
        ours = await _pool(service, name, inputs)
        vocab_size = launched.startup_result.preparations[name].prepared.summary.vocab_size
        with peft_errors(f"{src} on this base"):
            if has_sentence_files(adapter, task):
                reference = load_saved(adapter, folder, task)
            else:
                labels = ours.shape[1] if task is Task.CLASSIFICATION else None
                trusted = settings.trust_remote_code
                reference = load_base(folder, task, trust_remote_code=trusted, labels=labels, adapter=adapter)
                if vocab_size != reference.backbone.get_input_embeddings().num_embeddings:
                    reference.backbone.resize_token_embeddings(vocab_size, mean_resizing=False)
                peft.PeftModel.from_pretrained(reference.backbone, adapter)
            adapted = reference.float().eval().results(inputs)
            # Its head stays, as the base may have none to compare with.
            for module in reference.modules():
                if isinstance(module, BaseTunerLayer):
                    module.enable_adapters(False)
            effect = distance(reference.results(inputs), adapted, task)
        comparisons.append(Comparison(src, distance(ours, adapted, task), effect, _MEASURES[task]))
    return comparisons


async def compare_pooling_random(
    launched: LaunchedEngine, files: ModelFiles, prompts: Sequence[str]
) -> list[Comparison]:
    service, work, task = await open_service(launched), launched.config.work, files.task
    folder, trusted = work / "reference", service.settings.trust_remote_code
    files.stage(folder, stream=False)
    inputs = _inputs(prompts, task, folder)
    # By the adapter's name: PEFT's results, and the adapter's effect on them.
    expected: dict[str | None, tuple[Tensor, float | None]] = {}
    async with service.own_lease(None) as lease:
        has_pooler, token_ids = lease.session.pooler is not None, await lease.session.encode(prompts[0], None)
    if not (has_pooler or service.has_adapters):
        raise SettingsError(
            "The base has no head, so only adapters can classify. Set option.enable_lora=true."
        )
    with peft_errors("this base"):
        if has_pooler:
            expected[None] = load_base(folder, task, trust_remote_code=trusted).results(inputs), None
        base, head = _with_random_head(folder, task, trust_remote_code=trusted)
        plain = base.results(inputs)
    configs = (
        random_configs(base.backbone, service.adapters.limits, token_ids) if service.has_adapters else {}
    )
    for kind, config in configs.items():
        label, reference = f"random {kind}", sharing_weights(base)
        config.modules_to_save = [*(config.modules_to_save or ()), *head] or None

        def effect(reference: Reference = reference) -> float:
            return distance(reference.results(inputs), plain, task)

        with peft_errors(f"a {label} adapter"):
            torch.manual_seed(0)
            adapted = peft.get_peft_model(reference.backbone, config).eval()
            # The head keeps its values, so that all the effect is the engine's.
            for name in head:
                reference.backbone.get_submodule(name).requires_grad_(False)
            move_until(adapted, kind, effect, least_effect(launched.engine.dtype))
            adapted.save_pretrained(str(work / kind), save_embedding_layers=False)
            expected[label] = reference.results(inputs), effect()
        await service.adapters.admin.register(label, str(work / kind), preload=True, pin=False)
    served = await asyncio.gather(*(_pool(service, name, inputs) for name in expected))
    return [
        Comparison(name or "base", distance(ours, results, task), moved, _MEASURES[task])
        for (name, (results, moved)), ours in zip(expected.items(), served, strict=True)
    ]


def _with_random_head(folder: Path, task: Task, *, trust_remote_code: bool) -> tuple[Reference, list[str]]:
    """The base for random adapters, and the modules of the head that they all save, if they have one."""
    sentence = cross_encoder(folder) if task is Task.CLASSIFICATION else None
    if task is Task.EMBEDDING or (sentence and not sentence.uses_transformers_head):
        return load_base(folder, task, trust_remote_code=trust_remote_code), []
    torch.manual_seed(0)
    base = load_base(folder, task, trust_remote_code=trust_remote_code, labels=_RANDOM_LABELS)
    modules = [one.module for one in head_of(read_backbone(folder)).layers if one.module]
    names = [
        name
        for name, _ in base.backbone.named_modules()
        if name.split(".", 1)[-1] in modules or name in modules
    ]
    # As transformers draws it, it would shrink the backbone's faults along with its signal.
    last = base.backbone.get_submodule(names[-1]).weight
    last.normal_(std=2 / last.shape[1] ** 0.5)
    return base, names


def _inputs(prompts: Sequence[str], task: Task, *folders: Path) -> list[TextInput]:
    """Pairs too to classify, as a second text has its own token type. A CrossEncoder takes no other."""
    if task is Task.EMBEDDING:
        return list(prompts)
    pairs: list[TextInput] = [(prompt[: len(prompt) // 2 + 1], prompt) for prompt in prompts]
    return pairs if any(has_sentence_files(folder, task) for folder in folders) else [*prompts, *pairs]


async def _pool(service: Service, name: str | None, inputs: Sequence[TextInput]) -> Tensor:
    async with service.own_lease(AdapterRef(name) if name else None) as lease:
        lease.gate.expect(len(inputs))
        return (await lease.session.pool(inputs, PoolingOptions(truncate=False))).values
