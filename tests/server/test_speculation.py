"""Speculative decoding on the CPU's runner. tests/gpu_path has it on a GPU's."""

import json
from collections import Counter

import pytest
import torch

from tests.gpu_path.checks import beside_an_overflow
from tests.gpu_path.grammars import beside_a_stopped_matcher
from tests.gpu_path.trial import ZooTrial
from tests.server.conftest import assert_close
from tests.support.models import make_model, token_logprobs
from tests.support.server import Server, together, upload
from tests.support.zoo import SOUND, load_peft

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
# Whatever token comes next has come before, so there is always a draft.
EVERY_TOKEN = list(range(320))
DRAFTS = "vllm:spec_decode_num_draft_tokens_total"
ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"


@pytest.fixture(scope="module")
def speculating(tenants):
    options = {"adapter_features": "all", "max_loras": 5, "max_model_len": 512, "dtype": "float32"}
    with Server(tenants.base, speculative_config=json.dumps(NGRAM), **options) as server:
        server.register("a", tenants["a"])
        yield server


def sample(server, model, **body):
    body = {"model": model, "prompt": EVERY_TOKEN, "ignore_eos": True, "return_token_ids": True} | body
    reply = server.post("/v1/completions", body)
    assert reply.ok, reply.text
    return [choice["token_ids"] for choice in reply.json()["choices"]]


def test_greedy_tokens_are_pefts_beside_a_neighbour_that_samples(speculating, tenants, tmp_path):
    models = {None: tenants.model(None)}
    for kind in ("head", "saved_both", "everything"):
        case = SOUND[kind](tenants.base, tmp_path / kind)
        speculating.register(kind, case.src)
        models[kind] = load_peft(tenants.base, case.reference)

    def ask(name):
        if name == "a":
            return sample(speculating, name, temperature=0.7, top_p=0.9, max_tokens=60)
        return speculating.continuation(name, EVERY_TOKEN, 16)

    before = speculating.metric(DRAFTS)
    for name, (tokens, scores) in zip(models, together(ask, ["a", *models])[1:], strict=True):
        logits = models[name](torch.tensor([EVERY_TOKEN + tokens])).logits[0, -17:-1]
        assert tokens == logits.argmax(-1).tolist(), name
        assert_close(scores, token_logprobs(models[name], EVERY_TOKEN + tokens)[-16:])
    assert speculating.metric(DRAFTS) > before + 100


@torch.no_grad()
def test_sampled_tokens_have_pefts_distribution(speculating, tenants):
    temperature, kept = 0.5, 3
    pairs = sample(speculating, "a", temperature=temperature, top_k=kept, max_tokens=3, n=128, seed=0)
    pairs += sample(speculating, "a", temperature=temperature, top_k=kept, max_tokens=3, n=128, seed=1000)
    # The first token has no draft. The second verifies one.
    first, count = Counter(tokens[0] for tokens in pairs).most_common(1)[0]
    seconds = Counter(tokens[1] for tokens in pairs if tokens[0] == first)
    best = tenants.model("a")(torch.tensor([[*EVERY_TOKEN, first]])).logits[0, -1].topk(kept)
    assert set(seconds) <= set(best.indices.tolist())
    for token, chance in zip(
        best.indices.tolist(), (best.values / temperature).softmax(0).tolist(), strict=True
    ):
        assert abs(seconds[token] - count * chance) < 4 * (count * chance * (1 - chance)) ** 0.5 + 1


def test_drafts_do_not_get_past_a_grammar(speculating, tenants):
    references = {name: tenants.model(name) for name in ("a", None)}
    outcomes = beside_a_stopped_matcher(speculating, references, "float32", 400)
    assert {outcome.verdict for outcome in outcomes.values()} == {"exact"}, outcomes


def test_an_overflow_is_reported_for_its_own_request(tenants, tmp_path):
    trial = ZooTrial(tmp_path, tenants.base, ["plain", "head"])
    # The other way to turn it on.
    with trial.server(
        tenants.base,
        enable_lora=True,
        dtype="float16",
        spec_method="ngram",
        spec_model="ngram",
        spec_tokens=3,
        speculative_config='{"prompt_lookup_min": 1, "prompt_lookup_max": 3}',
    ) as server:
        outcomes = beside_an_overflow(trial, server, EVERY_TOKEN, 250)
        assert server.metric(DRAFTS) > 0
    assert {outcome.verdict for outcome in outcomes.values()} == {"exact"}, outcomes


@pytest.mark.parametrize("base", ["in chunks", "streamed from S3"])
def test_a_draft_model_gets_its_own_weights(base, sharded, tenants, prefix, tmp_path):
    draft = make_model(tmp_path / "draft", seed=1)
    config = {"method": "draft_model", "model": str(draft), "num_speculative_tokens": 2}
    source = sharded if base == "in chunks" else upload(tenants.base, prefix)
    options = {"enable_lora": False, "dtype": "float32", "max_model_len": 512}
    with Server(model_id=source, speculative_config=json.dumps(config), **options) as server:
        tokens, _ = server.continuation(None, EVERY_TOKEN, 32)
        # With the base's weights, every draft would be accepted.
        assert server.metric(ACCEPTED) < server.metric(DRAFTS) / 2
    logits = tenants.model(None)(torch.tensor([EVERY_TOKEN + tokens])).logits[0, -33:-1]
    assert tokens == logits.argmax(-1).tolist()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"method": "draft_model"}, "by draft_model is not known to be exact"),
        ({"method": "ngram_gpu"}, "by ngram_gpu is not known to be exact"),
        (
            {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2},
            "keeps drafts at random",
        ),
    ],
)
def test_other_ways_are_refused_with_adapters(changes, words, tenants):
    config = (
        NGRAM | {"model": str(tenants.base) if changes.get("method") == "draft_model" else "ngram"} | changes
    )
    assert words in Server(tenants.base, enable_lora=True, speculative_config=json.dumps(config)).refusal()
