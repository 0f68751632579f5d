"""Adapters that embed, saved by sentence-transformers or PEFT, and sentence-transformers' embeddings."""

from functools import cache

import peft
import torch
import transformers
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer import losses, modules

from tests.tasks import bases
from tests.tasks.making import assert_reloads, kept, stand_in_for_training, train
from tests.tasks.texts import PASSAGES, QUESTIONS, TEXTS

# These are saved by PEFT alone, so the base's pooling holds for them.
_BARE = ("all-linear", "dora", "narrow", "last")
_LORA = {
    "minilm": {
        "trained": {"r": 8, "lora_alpha": 32},
        "all-linear": {"r": 16, "target_modules": "all-linear"},
        "narrow": {
            "r": 3,
            "lora_alpha": 12,
            "target_modules": ["key", "intermediate.dense"],
            "use_rslora": True,
        },
        "dora": {"r": 4, "target_modules": ["query", "value", "output.dense"], "use_dora": True},
        "prompted": {"r": 8},
        "dense": {"r": 4},
    },
    "qwen3": {
        "trained": {"r": 8, "target_modules": "all-linear"},
        "last": {"r": 4, "target_modules": ["k_proj", "v_proj", "up_proj", "down_proj"]},
        "mean": {"r": 16, "target_modules": "all-linear"},
        "prompted": {"r": 8, "target_modules": ["q_proj", "o_proj"]},
    },
}
NAMES = {base: tuple(adapters) for base, adapters in _LORA.items()}


@kept
def embedder(folder, base, name):
    model = _load(getattr(bases, base)())
    torch.manual_seed(NAMES[base].index(name))
    config = peft.LoraConfig(task_type="FEATURE_EXTRACTION", **{"lora_alpha": 16} | _LORA[base][name])
    if name in _BARE:
        adapted = peft.get_peft_model(transformers.AutoModel.from_pretrained(getattr(bases, base)()), config)
        stand_in_for_training(adapted, 0.1)
        adapted.save_pretrained(folder)
        return
    model.add_adapter(config)
    if name == "trained":
        dataset = Dataset.from_dict({"anchor": QUESTIONS, "positive": PASSAGES[::-1]})
        loss = losses.MultipleNegativesRankingLoss(model)
        train(
            SentenceTransformerTrainer, SentenceTransformerTrainingArguments, model, dataset, 1e-2, loss=loss
        )
    else:
        stand_in_for_training(model, 0.1)
        model = _with_own_modules(model, name)
    model.save(str(folder), create_model_card=False)
    assert_reloads(embed(model, TEXTS), embed(_load(folder), TEXTS))


def _with_own_modules(model, name):
    backbone, size = model[0], model.get_embedding_dimension()
    if name == "mean":
        return SentenceTransformer(modules=[backbone, modules.Pooling(size, "mean"), modules.Normalize()])
    if name == "dense":
        backbone.max_seq_length = 100
        return SentenceTransformer(modules=[backbone, modules.Pooling(size, "cls"), modules.Dense(size, 48)])
    pooling = modules.Pooling(size, ("max", "weightedmean"), include_prompt=False)
    prompts = {"query": "Frage für die Suche: ", "document": "passage: "}
    return SentenceTransformer(modules=[backbone, pooling], prompts=prompts, default_prompt_name="document")


@cache
def reference(base, name):
    """None stands for the base."""
    if name and name not in _BARE:
        return _load(embedder(base, name))
    model = _load(getattr(bases, base)())
    if name:
        # PEFT puts its layers into the model that it is given.
        peft.PeftModel.from_pretrained(model.transformers_model, embedder(base, name))
    return model


def concatenated(base, weights):
    """The base with PEFT's `cat` of bare adapters, whose weights are given by name."""
    model = _load(getattr(bases, base)())
    first, *others = weights
    adapted = peft.PeftModel.from_pretrained(model.transformers_model, embedder(base, first), first)
    for name in others:
        adapted.load_adapter(embedder(base, name), name)
    adapted.add_weighted_adapter(list(weights), list(weights.values()), "merged", "cat")
    adapted.set_adapter("merged")
    return model


def embed(model, texts, **options):
    # One at a time, so that the long ones do not pad the short.
    return model.encode(list(texts), batch_size=1, convert_to_tensor=True, **options)


def _load(folder):
    return SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})
