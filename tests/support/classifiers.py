"""A tiny random BERT, classifiers on a base with no head, and PEFT's logits as the reference."""

import string

import peft
import torch
import transformers

from tests.support.models import largest_difference
from tests.support.server import together

# As TEI's /predict takes a batch.
INPUTS = [
    ["The cat sat."],
    ["Is it warm?", "It snows, and the wind is cold."],
    ["a"],
    ["why", "because " * 9],
]
_LETTERS = string.ascii_lowercase + ".,?"


def make_wordpiece():
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_LETTERS, *(f"##{one}" for one in _LETTERS)]
    return transformers.BertTokenizer(vocab={token: number for number, token in enumerate(tokens)})


@torch.no_grad()
def make_bert(folder, **changes):
    """As bert-base-uncased is stored: with a pooler, and the heads of pre-training."""
    torch.manual_seed(0)
    tokenizer = make_wordpiece()
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(tokenizer), initializer_range=0.08, **shape | changes)
    model = transformers.BertForPreTraining(config)
    # Norms and biases start as constants, which would hide one that is never loaded.
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@torch.no_grad()
def make_classifiers(base, root):
    """Saves one in `root` for each of 1, 2 and 5 labels. Returns their logits on INPUTS, by name."""
    tokenizer, expected = transformers.AutoTokenizer.from_pretrained(base), {}

    def logits(model):
        return torch.cat([model(**tokenizer(*texts, return_tensors="pt")).logits for texts in INPUTS])

    for count, targets in ((1, None), (2, "all-linear"), (5, None)):
        torch.manual_seed(count)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=count).eval()
        untuned = logits(model)
        config = peft.LoraConfig(task_type="SEQ_CLS", r=2 * count, target_modules=targets)
        model = peft.get_peft_model(model, config).eval()
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.normal_(std=0.3)
        model.save_pretrained(root / f"labels-{count}")
        expected[f"labels-{count}"] = logits(model)
        assert (expected[f"labels-{count}"] - untuned).abs().max() > 0.1
    return expected


def classify_together(server, root, expected):
    """Registers the classifiers, asks all at once, and returns how far each is from PEFT."""

    def difference(name):
        reply = server.post(f"/predict?adapter={name}", {"inputs": INPUTS, "raw_scores": True})
        assert reply.ok, reply.text
        logits = [[one["score"] for one in sorted(own, key=lambda one: one["label"])] for own in reply.json()]
        return largest_difference(logits, expected[name].tolist())

    for name in expected:
        server.register(name, root / name)
    return dict(zip(expected, together(difference, expected), strict=True))
