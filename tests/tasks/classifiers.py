"""SEQ_CLS adapters with heads of their own, and PEFT's logits."""

from dataclasses import dataclass
from functools import cache

import peft
import torch
import transformers
from datasets import Dataset

from tests.tasks import bases
from tests.tasks.making import assert_reloads, kept, stand_in_for_training, train
from tests.tasks.texts import QUESTIONS, TEXTS, TOPIC_NUMBERS, TOPICS


@dataclass(frozen=True)
class Recipe:
    labels: tuple[str, ...]
    problem_type: str
    rank: int
    # None leaves them to PEFT, which takes the queries and values.
    targets: str | None = None
    trained: bool = False
    dora: bool = False


RECIPES = {
    "stars": Recipe(("stars",), "regression", 4),
    "spam": Recipe(("ham", "spam"), "single_label_classification", 16, "all-linear"),
    "topic": Recipe(tuple(TOPICS), "single_label_classification", 8, trained=True),
    "tags": Recipe(("urgent", "angry", "legal", "a, b", "naïve"), "multi_label_classification", 2, dora=True),
    # Its tokenizer has a new token for padding, and its embedding a new row.
    "padded": Recipe(("no", "yes"), "single_label_classification", 8, trained=True),
}
WITH_HEAD = ("llama_with_head", "xlm_roberta_with_head")
_OTHERS = ("bert", "masked_bert", "minilm", "xlm_roberta", "modernbert", *WITH_HEAD)
NAMES = {"llama": tuple(RECIPES)} | dict.fromkeys(_OTHERS, ("stars", "spam", "topic", "tags"))
PAD = "[PAD]"


@dataclass(frozen=True)
class Classifier:
    model: torch.nn.Module
    tokenizer: transformers.PreTrainedTokenizerBase

    @property
    def labels(self):
        return [label for _, label in sorted(self.model.config.id2label.items())]

    def activated(self, logits):
        """As transformers' pipeline reports them."""
        problem_type = self.model.config.problem_type
        if problem_type == "regression":
            return logits
        return logits.sigmoid() if problem_type == "multi_label_classification" else logits.softmax(-1)

    @torch.no_grad()
    def logits(self, inputs):
        """Each input is a text or a pair."""
        options = {"truncation": True, "max_length": bases.MAX_TOKENS, "return_tensors": "pt"}
        encoded = (self.tokenizer(*([one] if isinstance(one, str) else one), **options) for one in inputs)
        return torch.cat([self.model(**one).logits for one in encoded])


@kept
def classifier(folder, base, name):
    recipe, source = RECIPES[name], getattr(bases, base)()
    torch.manual_seed(list(RECIPES).index(name))
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        source,
        id2label=dict(enumerate(recipe.labels)),
        label2id={label: number for number, label in enumerate(recipe.labels)},
        problem_type=recipe.problem_type,
        ignore_mismatched_sizes=True,
    )
    if name == "padded":
        tokenizer.add_special_tokens({"pad_token": PAD})
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    elif recipe.trained and not tokenizer.pad_token:
        tokenizer.pad_token = tokenizer.eos_token
    if tokenizer.pad_token:
        model.config.pad_token_id = tokenizer.pad_token_id
    config = peft.LoraConfig(
        task_type="SEQ_CLS",
        r=recipe.rank,
        lora_alpha=16,
        target_modules=recipe.targets or (["Wqkv"] if base == "modernbert" else None),
        use_dora=recipe.dora,
        modules_to_save=["pooler"] if base == "masked_bert" else None,
    )
    adapted = peft.get_peft_model(model, config).eval()
    if recipe.trained:
        labels = [number % len(recipe.labels) for number in TOPIC_NUMBERS]
        dataset = Dataset.from_dict({**tokenizer(QUESTIONS), "label": labels})
        kinds = (transformers.Trainer, transformers.TrainingArguments)
        train(*kinds, adapted, dataset, 1e-2, processing_class=tokenizer).save_model(folder)
    else:
        stand_in_for_training(adapted, 0.1, 0.2)
        adapted.save_pretrained(folder)
    # PEFT saves neither the labels nor the kind of problem.
    model.config.save_pretrained(folder)
    assert_reloads(Classifier(adapted, tokenizer).logits(TEXTS), load(source, folder).logits(TEXTS))


def load(base_folder, folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    own = {key: getattr(config, key) for key in ("id2label", "label2id", "problem_type")}
    model = _load_base(base_folder, ignore_mismatched_sizes=True, **own)
    model.resize_token_embeddings(config.vocab_size, mean_resizing=False)
    model.config.pad_token_id = config.pad_token_id
    has_tokenizer = (folder / "tokenizer.json").exists()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder if has_tokenizer else base_folder)
    return Classifier(peft.PeftModel.from_pretrained(model, folder).eval(), tokenizer)


@cache
def reference(base, name):
    """None stands for the base."""
    source = getattr(bases, base)()
    if name:
        return load(source, classifier(base, name))
    return Classifier(_load_base(source), transformers.AutoTokenizer.from_pretrained(source))


def _load_base(folder, **changes):
    return transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", **changes
    )
