"""The base models of the parity tests: two published ones, and tiny random ones of real architectures."""

import shutil
import string
import tempfile

import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import processors

from tests.support.models import EOS, edit_json, make_model, make_tokenizer
from tests.tasks.making import download, kept

MAX_TOKENS = 512
_ENCODER = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": MAX_TOKENS,
    "initializer_range": 0.08,
}


@kept
def minilm(folder):
    shutil.copytree(download("sentence-transformers/all-MiniLM-L6-v2"), folder)


@kept
def ms_marco(folder):
    shutil.copytree(download("cross-encoder/ms-marco-MiniLM-L6-v2"), folder)


@kept
def llama(folder):
    make_model(folder, max_position_embeddings=MAX_TOKENS)


@kept
def bert(folder):
    """As bert-base-uncased is stored: with a pooler, and the heads of pre-training."""
    _save(folder, transformers.BertForPreTraining, _tokenizer_of(minilm()))


@kept
def masked_bert(folder):
    """It has no pooler, so transformers draws one at random for each classifier."""
    _save(folder, transformers.BertForMaskedLM, _tokenizer_of(minilm()))


@kept
def xlm_roberta(folder):
    # The published vocabulary takes seconds to load, so this one has single characters.
    special, characters = ["<s>", "<pad>", "</s>", "<unk>"], ["▁", *sorted(string.printable[:94] + "äöüß")]
    vocab = [(token, 0.0) for token in special] + [(token, -1.0) for token in characters] + [("<mask>", 0.0)]
    tokenizer = transformers.XLMRobertaTokenizer(vocab=vocab, model_max_length=MAX_TOKENS)
    # Its positions begin after the id of its padding.
    changes = {"max_position_embeddings": MAX_TOKENS + 2, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
    _save(folder, transformers.XLMRobertaForMaskedLM, tokenizer, **changes)


@kept
def llama_with_head(folder):
    _with_head(llama(), folder, pad_token_id=EOS)


@kept
def xlm_roberta_with_head(folder):
    _with_head(xlm_roberta(), folder)


@kept
def modernbert(folder):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(minilm() / "tokenizer.json"),
        model_input_names=["input_ids", "attention_mask"],
        model_max_length=MAX_TOKENS,
        **{f"{role}_token": f"[{role.upper()}]" for role in ("cls", "sep", "pad", "unk", "mask")},
    )
    first, last = tokenizer.cls_token_id, tokenizer.sep_token_id
    changes = {"cls_token_id": first, "bos_token_id": first, "sep_token_id": last, "eos_token_id": last}
    changes |= {"num_hidden_layers": 3, "local_attention": 16, "classifier_pooling": "mean"}
    _save(folder, transformers.ModernBertForMaskedLM, tokenizer, **changes)


@kept
def qwen3(folder):
    """As Qwen3-Embedding: it pools an end token that its tokenizer appends, and has a prompt for queries."""
    tokenizer = make_tokenizer()
    tokenizer.chat_template, tokenizer.pad_token = None, tokenizer.eos_token
    end = tokenizer.eos_token
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"$A {end}", pair=f"$A $B {end}", special_tokens=[(end, EOS)]
    )
    changes = {"num_key_value_heads": 2, "head_dim": 32, "eos_token_id": EOS, "tie_word_embeddings": True}
    with tempfile.TemporaryDirectory() as backbone:
        _save(backbone, transformers.Qwen3Model, tokenizer, **changes)
        parts = [modules.Transformer(backbone), modules.Pooling(128, "lasttoken"), modules.Normalize()]
        prompts = {"query": "Instruct: Find the passage that answers this\nQuery:", "document": ""}
        SentenceTransformer(modules=parts, prompts=prompts).save(str(folder), create_model_card=False)
    edit_json(folder / "config.json", architectures=["Qwen3ForCausalLM"])


def _with_head(source, folder, **changes):
    torch.manual_seed(0)
    labels = dict(enumerate(["entailment", "neutral", "contradiction"]))
    kind = transformers.AutoModelForSequenceClassification
    kind.from_pretrained(source, id2label=labels, **changes).save_pretrained(folder)
    _tokenizer_of(source).save_pretrained(folder)


def _tokenizer_of(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def _save(folder, model_class, tokenizer, **changes):
    torch.manual_seed(0)
    shape = _ENCODER | {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id} | changes
    model = model_class(model_class.config_class(**shape))
    # Norms and biases start as constants, which would hide one that is never loaded.
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
