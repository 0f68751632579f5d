"""Merges on a real server, through LoRAX's and OpenAI's clients."""

import json

import lorax
import openai
import pytest
from typer.testing import CliRunner

from lorahost import cli
from tests.server.conftest import assert_close
from tests.server.test_lmi import IDS, TEXT
from tests.support.merge_reference import lorax_merge, peft_cat
from tests.support.models import largest_difference, token_logprobs
from tests.support.server import PROMPT
from tests.support.zoo import load_peft, make_lora

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
TARGETS = ["v_proj", "o_proj"]


@pytest.fixture(scope="module")
def parts(server, tenants, tmp_path_factory):
    """The folders of two adapters of one rank and different alphas, and of a third with another rank."""
    root, shapes = tmp_path_factory.mktemp("parts"), {"x": (4, 22), "y": (4, 7), "z": (12, 30)}
    for name, (rank, alpha) in shapes.items():
        make_lora(tenants.base, root / name, seed=ord(name), r=rank, lora_alpha=alpha, target_modules=TARGETS)
        server.register(name, root / name)
    yield {name: root / name for name in shapes}
    for name in shapes:
        server.unregister(name)


def assert_generates_as(server, merged, model):
    details = lorax.Client(server.url).generate(TEXT, merged_adapters=merged, max_new_tokens=6, details=True)
    tokens = details.details.tokens
    expected = token_logprobs(model, IDS + [token.id for token in tokens])
    assert_close([token.logprob for token in tokens], expected[-len(tokens) :])


def test_cat_is_pefts_weighted_adapter(server, tenants, parts):
    merged = lorax.types.MergedAdapters(ids=["x", "z"], weights=[0.8, -1.2], density=1)
    # The client's constructor knows only LoRAX's four.
    merged.merge_strategy = "cat"
    assert_generates_as(server, merged, peft_cat(tenants.base, [parts["x"], parts["z"]], [0.8, -1.2]))


@pytest.mark.parametrize("strategy", ["linear", "ties", "dare_linear", "dare_ties"])
def test_loraxs_strategies(server, tenants, parts, tmp_path, strategy):
    ids, weights = ["x", "y"], [1.4, 0.9]
    digests = [server.listed()[name]["version"] for name in ids]
    folder = lorax_merge(tmp_path, [parts[name] for name in ids], digests, weights, strategy, 0.6)
    model = load_peft(tenants.base, folder)
    assert largest_difference(token_logprobs(model, PROMPT), tenants.expected(None)) > 0.1
    merged = lorax.types.MergedAdapters(ids=ids, weights=weights, merge_strategy=strategy, density=0.6)
    assert_generates_as(server, merged, model)


def test_loraxs_client_reads_the_refusals(server, parts):
    client = lorax.Client(server.url)
    merged = lorax.types.MergedAdapters(ids=["x", "z"], weights=[1, 1], density=1)
    with pytest.raises(lorax.errors.ValidationError, match=r"'z' \(part 2\).*equal ranks.*cat"):
        client.generate(TEXT, merged_adapters=merged)
    body = {"inputs": TEXT, "parameters": {"merged_adapters": merged.model_dump(), "adapter_id": "a"}}
    assert server.post("/generate", body).status_code == 422


def test_openais_client_turns_an_adapter_down_and_a_name_gives_the_same(server, tenants):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    recipe = {"ids": ["a"], "weights": [0.5], "merge_strategy": "cat"}
    halved = load_peft(tenants.base, tenants["a"])
    for module in halved.modules():
        if hasattr(module, "scale_layer"):
            module.scale_layer(0.5)
    expected, asked = (
        token_logprobs(halved, PROMPT),
        {"max_tokens": 1, "extra_body": {"merged_adapters": recipe}},
    )
    reply = client.completions.with_raw_response.create(
        model="lmi", prompt=PROMPT, echo=True, logprobs=0, **asked
    )
    assert_close(reply.parse().choices[0].logprobs.token_logprobs[1:-1], expected)
    chat = client.chat.completions.create(model="lmi", messages=[{"role": "user", "content": TEXT}], **asked)
    assert chat.model == "(merge) a"
    with pytest.raises(openai.BadRequestError, match="both `merged_adapters` and the adapter 'b'"):
        client.completions.create(model="b", prompt=TEXT, **asked)

    words = ["adapters", "add", "half", f"merge:{json.dumps(recipe)}", "--url", server.url]
    assert CliRunner().invoke(cli.app, words).exit_code == 0
    try:
        assert_close(server.logprobs("half"), expected)
        assert server.listed()["half"]["version"] == reply.headers["x-lorahost-adapter-version"]
    finally:
        server.unregister("half")


def test_a_start_up_adapter_has_its_scaling(server, tenants):
    """LoRAX's `linear` of an adapter with itself, at a half each, is that adapter."""
    merged = lorax.types.MergedAdapters(ids=["b", "b"], weights=[0.5, 0.5], density=1)
    assert_generates_as(server, merged, tenants.model("b"))
