"""Adapters of ms-marco-MiniLM-L6-v2, and the scores of sentence-transformers' CrossEncoder."""

from functools import cache

import peft
import torch
import transformers
from datasets import Dataset
from sentence_transformers import CrossEncoder, CrossEncoderTrainer, CrossEncoderTrainingArguments
from sentence_transformers.cross_encoder import losses

from tests.tasks.bases import ms_marco
from tests.tasks.making import assert_reloads, kept, stand_in_for_training, train
from tests.tasks.texts import PAIRS, PASSAGES, QUESTIONS

_LORA = {
    "trained": {"r": 8, "task_type": "SEQ_CLS"},
    # It keeps the base's classifier, and is saved with a sigmoid where the base has none.
    "sigmoid": {"r": 4, "target_modules": ["key", "value", "intermediate.dense"]},
    # This and the next are saved by PEFT alone. This one adapts BERT's pooler too.
    "all-linear": {"r": 16, "target_modules": "all-linear", "task_type": "SEQ_CLS"},
    "dora": {"r": 4, "use_dora": True, "task_type": "SEQ_CLS"},
}
_BARE = ("all-linear", "dora")
NAMES = tuple(_LORA)


@kept
def reranker(folder, name):
    torch.manual_seed(NAMES.index(name))
    config = peft.LoraConfig(lora_alpha=16, **_LORA[name])
    if name in _BARE:
        base = transformers.AutoModelForSequenceClassification.from_pretrained(ms_marco())
        adapted = peft.get_peft_model(base, config)
        stand_in_for_training(adapted, 0.05)
        adapted.save_pretrained(folder)
        return
    model = _load(ms_marco(), activation_fn=torch.nn.Sigmoid() if name == "sigmoid" else None)
    model.add_adapter(config)
    if name == "trained":
        columns = {
            "query": QUESTIONS * 2,
            "passage": PASSAGES[::-1] + PASSAGES,
            "label": [1.0] * 10 + [0.0] * 10,
        }
        loss = losses.BinaryCrossEntropyLoss(model)
        train(
            CrossEncoderTrainer,
            CrossEncoderTrainingArguments,
            model,
            Dataset.from_dict(columns),
            3e-3,
            loss=loss,
        )
    else:
        stand_in_for_training(model, 0.05)
    model.save(str(folder), create_model_card=False)
    assert_reloads(logits(model, PAIRS), logits(_load(folder), PAIRS))


@cache
def reference(name):
    """None stands for the base."""
    if name and name not in _BARE:
        return _load(reranker(name))
    model = _load(ms_marco())
    if name:
        # PEFT puts its layers into the model that it is given.
        peft.PeftModel.from_pretrained(model.transformers_model, reranker(name))
    return model


def scores(model, pairs, **options):
    return model.predict(list(pairs), batch_size=1, convert_to_tensor=True, **options)


def logits(model, pairs):
    return scores(model, pairs, activation_fn=torch.nn.Identity())


def _load(folder, **options):
    return CrossEncoder(str(folder), device="cpu", model_kwargs={"dtype": torch.float32}, **options)
