"""The engine's side of embedding and classifying: tokens as transformers makes them, and pooling."""

import random
from itertools import pairwise

import pytest
import torch
from tokenizers import normalizers, processors

from lorahost.checkpoint.model_task import task_of
from lorahost.checkpoint.pooling.pooler import PoolerConfig
from lorahost.engine.frontend.pooling_inputs import MAX_CHARACTERS, InputEncoder, check_lengths
from lorahost.engine.interface import PoolingOptions
from lorahost.engine.worker.pooling import pool
from lorahost.errors import InvalidRequest
from lorahost.settings import load_settings
from tests.support.classifiers import make_wordpiece
from tests.support.models import EOS, make_tokenizer

END = "<|endoftext|>"


def with_template(single, pair):
    tokenizer = make_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(single, pair, [(END, EOS)])
    return tokenizer


TOKENIZERS = {
    "bert": make_wordpiece,
    "roberta": lambda: with_template(f"{END} $A {END}", f"{END} $A {END} {END} $B {END}"),
    "llama": lambda: with_template(f"{END} $A", f"{END} $A {END} $B"),
    "qwen": make_tokenizer,
}


def encoder(tokenizer=None, **changes):
    pooler = PoolerConfig(task="text-embedding", modes=["mean"], size=8, **changes)
    return InputEncoder(tokenizer or make_wordpiece(), pooler, 64, has_token_types=True)


def ids_of(own, given, **options):
    return own.encode([given], PoolingOptions(**options), 0, {})[0].ids


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_texts_and_pairs_are_cut_as_transformers_cuts_them(kind, side):
    own, reference, draw = encoder(TOKENIZERS[kind]()), TOKENIZERS[kind](), random.Random(0)
    reference.truncation_side = side
    for _ in range(300):
        texts = [
            "x" + "".join(draw.choices("abcd é?", k=draw.randrange(24))) for _ in range(draw.randint(1, 2))
        ]
        limit, special = draw.randint(6, 30), draw.random() < 0.8
        options = PoolingOptions(truncation_side=side, max_tokens=limit, add_special_tokens=special)
        (found,) = own.encode([tuple(texts) if texts[1:] else texts[0]], options, 0, {})
        expected = reference(*texts, truncation=True, max_length=limit, add_special_tokens=special)
        assert found.ids == expected["input_ids"], (texts, limit)
        types = expected.get("token_type_ids", [])
        assert found.second_type_from == (types.index(1) if 1 in types else None)


def test_case_is_lowered_as_by_the_tokenizers_own_normalizer():
    reference, text = make_tokenizer(), "ΟΔΟΣ İz [SEP] Straße"
    reference.add_special_tokens({"sep_token": "[SEP]"})
    found = ids_of(encoder(reference, lower_case=True), text)
    reference.backend_tokenizer.normalizer = normalizers.Lowercase()
    assert found == reference(text)["input_ids"]


def test_prompts():
    own = encoder(prompts={"q": "ab ", "none": ""}, default_prompt="q", include_prompt=False)
    (found,) = own.encode(["cd"], PoolingOptions(), 0, {})
    assert (found.ids, found.skipped) == (own.tokenizer("ab cd")["input_ids"], len(["[CLS]", "a", "##b"]))
    assert ids_of(own, "cd", prompt_name="none") == own.tokenizer("cd")["input_ids"]
    assert own.encode([[2, 9]], PoolingOptions(), 0, {}) == [([2, 9], 0, None)]
    with pytest.raises(InvalidRequest, match=r"no prompt named 'd'.*q, none"):
        ids_of(own, "cd", prompt_name="d")


def test_a_decoder_is_read_at_its_last_token_that_is_no_padding():
    own = encoder(make_tokenizer(), pad_token_id=EOS)
    assert ids_of(own, [EOS, 5, EOS, EOS]) == [EOS, 5]
    assert ids_of(own, [EOS, EOS]) == [EOS]


def test_a_query_is_tokenised_once_for_all_parts_of_a_call():
    own, ids = encoder(), {"query": [7], "earlier": [8]}
    assert (
        own.encode([("query", "b")], PoolingOptions(), 1, ids)[0].ids == own.tokenizer("c", "b")["input_ids"]
    )
    assert ids.keys() == {"query", "b"}


def test_refusals():
    with pytest.raises(InvalidRequest, match="Input 0 has 12 tokens, and the limit is 11"):
        ids_of(encoder(max_tokens=11), "a " * 10, truncate=False)
    with pytest.raises(InvalidRequest, match="limit is 2"):
        ids_of(encoder(), "a", max_tokens=2)
    with pytest.raises(InvalidRequest, match="no tokens"):
        ids_of(encoder(make_tokenizer()), "")
    with pytest.raises(InvalidRequest, match="Input 1 is 1,000,001 long"):
        check_lengths(["a" * MAX_CHARACTERS, ("a" * MAX_CHARACTERS, "a")])


@pytest.mark.parametrize("seed", range(20))
def test_pooling_in_pieces_is_pooling_the_whole(seed):
    draw = random.Random(seed)
    length = draw.randint(1, 30)
    states, skipped = torch.randn(length, 4, generator=torch.manual_seed(seed)), draw.randrange(length)
    kept, places = states[skipped:], torch.arange(1.0, length + 1)[skipped:]
    expected = {
        "cls": kept[0],
        "max": kept.amax(0),
        "mean": kept.mean(0),
        "mean_sqrt_len_tokens": kept.sum(0) / len(kept) ** 0.5,
        "weightedmean": places @ kept / places.sum(),
        "lasttoken": kept[-1],
    }
    cuts = sorted({0, length, *draw.choices(range(length), k=3)})
    # vLLM may set a sequence aside after any step, and begin it again.
    steps = [*pairwise(cuts[:-1]), *pairwise(cuts)]
    asked, so_far, results = {"modes": list(expected), "skipped": skipped}, [], []
    for start, end in steps:
        results.append(pool(rows := states[start:end].clone(), end, length, asked, so_far))
        rows.fill_(torch.nan)
    assert results[:-1] == [None] * (len(steps) - 1)
    torch.testing.assert_close(results[-1], torch.cat(list(expected.values())))


@pytest.mark.parametrize(
    ("architecture", "files", "variables", "task"),
    [
        ("LlamaForCausalLM", [], {}, "text-generation"),
        ("GPT2LMHeadModel", [], {"OPTION_TASK": "conversational"}, "text-generation"),
        ("Qwen3ForCausalLM", ["modules.json"], {}, "text-embedding"),
        ("Qwen3ForCausalLM", ["modules.json"], {"OPTION_RUNNER": "generate"}, "text-generation"),
        ("BertModel", [], {"OPTION_TASK": "auto"}, "text-embedding"),
        ("BertForMaskedLM", [], {}, "text-embedding"),
        ("BertForSequenceClassification", ["modules.json"], {}, "text-classification"),
        ("LlamaForCausalLM", [], {"OPTION_TASK": "Text_Classification"}, "text-classification"),
        ("LlamaForCausalLM", [], {"HF_TASK": "feature-extraction"}, "text-embedding"),
        ("LlamaForCausalLM", [], {"OPTION_CONVERT": "classify"}, "text-classification"),
        ("LlamaForCausalLM", [], {"OPTION_RUNNER": "pooling"}, "text-embedding"),
    ],
)
def test_the_task_is_the_options_or_else_the_models(architecture, files, variables, task, tmp_path):
    loaded = load_settings(tmp_path, variables=variables)
    assert task_of(loaded.settings, {"architectures": [architecture]}, files) == task
    assert bool(loaded.warnings) == ("conversational" in variables.values())
