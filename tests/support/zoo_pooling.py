"""Very small bases that embed or classify, and PEFT's adapters on them."""

import json
import string
import tempfile
import warnings
from pathlib import Path

import peft
import torch
import transformers

from lorahost.checkpoint.model_files import open_model
from lorahost.checkpoint.pooling.pooler import POOLER_FILE, Pooler
from lorahost.preparer.convert.base_checkpoint import open_base
from lorahost.settings import Settings
from tests.support.models import make_tokenizer

HIDDEN = 16
INPUTS = ["The cat sat.", ("Is it warm?", "It snows."), "a"]
TEXTS = ["The cat sat on the mat, and then it slept.", "Why?"]
# Name -> the class that is saved, and changes to its config
BASES = {
    "bert": ("BertForPreTraining", {}),
    "bare_bert": ("BertModel", {}),
    "masked_bert": ("BertForMaskedLM", {}),
    "sentiment": ("BertForSequenceClassification", {"id2label": {0: "bad", 1: "good"}}),
    "roberta": ("RobertaForMaskedLM", {}),
    "roberta_classifier": ("XLMRobertaForSequenceClassification", {"num_labels": 3}),
    "modernbert": (
        "ModernBertForMaskedLM",
        {"classifier_pooling": "mean", "cls_token_id": 2, "sep_token_id": 3},
    ),
    "modernbert_classifier": ("ModernBertForSequenceClassification", {"cls_token_id": 2, "sep_token_id": 3}),
    "llama": ("LlamaForCausalLM", {}),
    "llama_classifier": ("LlamaForSequenceClassification", {"num_labels": 1, "pad_token_id": 256}),
    "qwen3": ("Qwen3ForCausalLM", {"num_key_value_heads": 2, "head_dim": 8, "tie_word_embeddings": True}),
    "gpt2": ("GPT2LMHeadModel", {}),
}
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *".,?:", *string.ascii_lowercase]
TOKENS += [f"##{letter}" for letter in string.ascii_lowercase]


@torch.no_grad()
def make_base(folder, name):
    class_name, changes = BASES[name]
    if "bert" in class_name.lower():
        tokenizer = transformers.BertTokenizer(vocab={token: number for number, token in enumerate(TOKENS)})
        if class_name.startswith("Modern"):
            tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids"]
    else:
        tokenizer = make_tokenizer()
        tokenizer.chat_template = None
        tokenizer.pad_token = tokenizer.eos_token if name == "qwen3" else None
    shape = {"hidden_size": HIDDEN, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    shape |= {"vocab_size": len(tokenizer), "max_position_embeddings": 96, "initializer_range": 0.3}
    shape |= {"pad_token_id": tokenizer.pad_token_id, "bos_token_id": 2, "eos_token_id": 3}
    torch.manual_seed(0)
    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**shape | changes))
    # Norms and biases start as constants, which would hide one that is never loaded.
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def opened(folder, task=None):
    """The base as a server with this option.task has it."""
    settings = Settings(folder=folder, task=task)
    model, staged = open_model(settings), Path(tempfile.mkdtemp(dir=folder.parent))
    model.stage(staged)
    return open_base(settings, model, staged)


@torch.no_grad()
def tune(model, config, folder, **saving):
    """Saves an adapter in which all that a trainer would move has moved, and returns PEFT's model."""
    torch.manual_seed(1)
    with warnings.catch_warnings(action="ignore"):
        tuned = peft.get_peft_model(model, config).eval()
        for parameter in tuned.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * 0.2)
        tuned.save_pretrained(folder, **saving)
    return tuned


def classifier_on(folder, **changes):
    kind = transformers.AutoModelForSequenceClassification
    return kind.from_pretrained(folder, ignore_mismatched_sizes=True, **changes).eval()


@torch.no_grad()
def logits_of(model, tokenizer_folder, inputs=INPUTS):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    encoded = (tokenizer(*([one] if isinstance(one, str) else one), return_tensors="pt") for one in inputs)
    return torch.cat([model(**one).logits for one in encoded])


def write_files(folder, files):
    """Writes texts and bytes as they are, and anything else as JSON. The value ... removes a file."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(exist_ok=True)
        if content is ...:
            path.unlink()
        elif isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content))


def modules_json(*kinds):
    """As sentence-transformers 2 to 5 write it."""
    return [
        {
            "idx": number,
            "name": str(number),
            "path": f"{number}_{kind}" if number else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for number, kind in enumerate(("Transformer", *kinds))
    ]


def pooler_of(preparation):
    return Pooler.load(preparation.prepared.read_file(POOLER_FILE))
