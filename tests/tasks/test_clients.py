"""The openai SDK, InferenceClient and boto3 on real servers, beside sentence-transformers and stock vLLM."""

import json
import shutil
from functools import partial

import openai
import pytest
import requests
import torch
from huggingface_hub import InferenceClient
from torch.nn.functional import cosine_similarity, normalize

from benchmarks.servers import BASE, Stock
from lorahost.adapters.sources.fetch import fetch_adapter
from lorahost.deploy.adapter_check import check_adapter
from lorahost.deploy.deployed_server import DeployedServer
from lorahost.settings import load_settings
from tests.deploy.conftest import Deployment, aws  # noqa: F401
from tests.deploy.stand_in.containers import RealCopy
from tests.fleet.test_beside_vllm import shape
from tests.server.test_tenants import usage_lines, write_tenants
from tests.support.commands import lorahost
from tests.support.server import Server
from tests.tasks import bases, embedders, rerankers
from tests.tasks.texts import PASSAGES, QUESTIONS

ADMIN, KEY = "key-for-operators", "key-of-acme"
QUERY, DOCUMENTS = QUESTIONS[0], PASSAGES[:4]
PAIRS = [(QUERY, document) for document in DOCUMENTS]
LONG = " ".join(PASSAGES * 20)


def assert_close(found, expected):
    torch.testing.assert_close(torch.tensor(found), expected, atol=1e-3, rtol=0)


def embeddings_of(name, texts, **options):
    return embedders.embed(embedders.reference("minilm", name), texts, **options)


def logits_of(name, pairs=PAIRS):
    return rerankers.logits(rerankers.reference(name), pairs)


def beside_stock_vllm(base, server, calls):
    """Both replies to each call, once their shapes are found equal."""
    with Stock(base, {}, threads=1, dtype="float32", max_model_len=256) as stock:
        theirs = [
            requests.post(stock.url + path, json=body | {"model": BASE}, timeout=120) for path, body in calls
        ]
    ours = [server.post(path, body, headers={"X-Api-Key": KEY}) for path, body in calls]
    assert all(reply.ok for reply in theirs + ours), [reply.text[:300] for reply in theirs + ours]
    pairs = [(one.json(), other.json()) for one, other in zip(ours, theirs, strict=True)]
    for one, other in pairs:
        assert shape(one) == shape(other)
    return pairs


class TestEmbedder:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        root = tmp_path_factory.mktemp("embedder")
        write_tenants(root / "tenants.yaml", {"acme": {"adapters": ["trained", "prompted"], "base": True}})
        names = ("trained", "prompted", "dense")
        options = {
            "lora_adapters": ",".join(f"{name}={embedders.embedder('minilm', name)}" for name in names),
            "tenants": root / "tenants.yaml",
            "usage_log": root / "usage",
        }
        with Server(bases.minilm(), dtype="float32", admin_key=ADMIN, **options) as server:
            server.root = root
            yield server

    def test_openais_sdk(self, server):
        create = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY).embeddings.create
        expected = embeddings_of("trained", DOCUMENTS)
        ids = embedders.reference("minilm", "trained").tokenizer(DOCUMENTS)["input_ids"]
        for given, more in ((DOCUMENTS, {}), (DOCUMENTS, {"encoding_format": "float"}), (ids, {})):
            reply = create(model="trained", input=given, **more)
            assert_close([one.embedding for one in reply.data], expected)
            assert reply.usage.prompt_tokens == sum(map(len, ids))
        (cut,) = create(model="trained", input=DOCUMENTS[0], dimensions=32).data
        assert_close(cut.embedding, normalize(expected[:, :32])[0])

        with pytest.raises(openai.BadRequestError, match="the limit is 256"):
            create(model="trained", input=LONG)
        (whole,) = create(model="trained", input=LONG, extra_body={"truncate_prompt_tokens": -1}).data
        assert_close([whole.embedding], embeddings_of("trained", [LONG]))

    def test_normalize_false_leaves_out_the_models_last_module(self, server):
        model = embedders.reference("minilm", "trained")
        expected = model[1](model[0](model.preprocess(DOCUMENTS)))["sentence_embedding"].detach()
        client = InferenceClient(f"{server.url}/?adapter=trained", token=KEY)
        assert_close(client.feature_extraction(DOCUMENTS, normalize=False), expected)
        assert expected.norm(dim=1).min() > 1.1

    def test_inference_client(self, server):
        client = InferenceClient(f"{server.url}/?adapter=prompted", token=KEY)
        found = client.feature_extraction([QUERY, LONG], prompt_name="query")
        assert_close(found, normalize(embeddings_of("prompted", [QUERY, LONG], prompt_name="query")))
        expected = cosine_similarity(embeddings_of("prompted", [QUERY]), embeddings_of("prompted", DOCUMENTS))
        assert_close(client.sentence_similarity(QUERY, DOCUMENTS), expected)

    def test_boto3(self, server):
        invoke = partial(
            server.runtime().invoke_endpoint, EndpointName="e", CustomAttributes=f"x-api-key={ADMIN}"
        )
        reply = invoke(InferenceComponentName="dense", Body=json.dumps({"inputs": DOCUMENTS}))
        assert_close(json.load(reply["Body"]), normalize(embeddings_of("dense", DOCUMENTS)))
        reply = invoke(Body=json.dumps({"inputs": [QUERY] * 2, "adapters": ["dense", None]}))
        for found, name in zip(json.load(reply["Body"]), ("dense", None), strict=True):
            assert_close([found], normalize(embeddings_of(name, [QUERY])))

    def test_a_tenant_is_billed_and_kept_to_its_own(self, server):
        post = partial(server.post, headers={"X-Api-Key": KEY})
        reply = post("/lora/trained/v1/embeddings", {"input": DOCUMENTS})
        (line,) = usage_lines(server, reply)
        billed = [line[field] for field in ("tenant", "adapter", "prompt_tokens", "generated_tokens")]
        assert billed == ["acme", "trained", reply.json()["usage"]["prompt_tokens"], 0]
        assert post("/v1/embeddings", {"input": "a", "model": "dense"}).status_code == 404
        assert server.post("/embed", {"inputs": "a"}).status_code == 401

    def test_the_other_routes(self, server):
        post = partial(server.post, headers={"X-Api-Key": KEY})
        ids = post("/tokenize", {"prompt": QUERY, "model": "trained"}).json()["tokens"]
        assert ids == embedders.reference("minilm", None).tokenizer(QUERY)["input_ids"]
        assert [one["id"] for one in post("/tokenize", {"inputs": QUERY}).json()] == ids
        assert post("/detokenize", {"tokens": ids[:1]}).json()["prompt"] == "[CLS]"
        assert "option.task=text-generation" in post("/v1/completions", {"prompt": "a"}).text
        info = server.admin("GET", "/info").json()
        assert (info["model_type"], info["max_input_length"]) == ({"embedding": {"pooling": "mean"}}, 256)

    def test_beside_stock_vllm(self, server):
        calls = [
            ("/v1/embeddings", {"input": DOCUMENTS}),
            ("/v1/embeddings", {"input": QUERY, "encoding_format": "base64"}),
            ("/score", {"queries": QUERY, "documents": DOCUMENTS}),
        ]
        embedded, _, scored = beside_stock_vllm(bases.minilm(), server, calls)
        for replies, field in ((embedded, "embedding"), (scored, "score")):
            ours, theirs = ([one[field] for one in reply["data"]] for reply in replies)
            assert_close(ours, torch.tensor(theirs))
        assert embedded[0]["usage"] == embedded[1]["usage"]


class TestReranker:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls):
        adapters = ",".join(f"{name}={rerankers.reranker(name)}" for name in ("trained", "sigmoid"))
        with Server(bases.ms_marco(), dtype="float32", lora_adapters=adapters) as server:
            yield server

    @pytest.mark.parametrize("name", [None, "trained", "sigmoid"])
    def test_vllms_route_gives_cross_encoders_scores(self, name, server):
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        body = {"model": name, "query": QUERY, "documents": DOCUMENTS}
        results = client.post("/rerank", body=body, cast_to=object)["results"]
        expected, order = rerankers.scores(rerankers.reference(name), PAIRS).sort(descending=True)
        assert [one["index"] for one in results] == order.tolist()
        assert_close([one["relevance_score"] for one in results], expected)

    def test_inference_client(self, server):
        client = InferenceClient(f"{server.url}/lora/trained/predict", token="none")
        (only,) = client.text_classification(QUERY, function_to_apply="none")
        reference = rerankers.reference("trained")
        with torch.no_grad():
            expected = reference.transformers_model(**reference.tokenizer(QUERY, return_tensors="pt")).logits
        assert_close([[only.score]], expected)

    def test_boto3(self, server):
        def invoke(body):
            call = {"EndpointName": "e", "InferenceComponentName": "trained", "Body": json.dumps(body)}
            return json.load(server.runtime().invoke_endpoint(**call)["Body"])

        logits = logits_of("trained")
        assert_close(invoke({"query": QUERY, "texts": DOCUMENTS}), logits.sigmoid()[:, None])
        assert_close(invoke({"text": QUERY, "text_pair": DOCUMENTS[0]}), logits.sigmoid()[:1])
        ranks = invoke({"query": QUERY, "texts": DOCUMENTS, "raw_scores": True})
        assert_close([one["score"] for one in ranks], logits.sort(descending=True).values)

    def test_beside_stock_vllm(self, server):
        calls = [
            ("/classify", {"input": DOCUMENTS}),
            ("/score", {"text_1": QUERY, "text_2": DOCUMENTS}),
            ("/v2/rerank", {"query": QUERY, "documents": DOCUMENTS, "top_n": 2}),
        ]
        fields = (("data", "probs"), ("data", "score"), ("results", "relevance_score"))
        for replies, (items, field) in zip(
            beside_stock_vllm(bases.ms_marco(), server, calls), fields, strict=True
        ):
            ours, theirs = ([one[field] for one in reply[items]] for reply in replies)
            assert_close(ours, torch.tensor(theirs))
            assert replies[0]["usage"] == replies[1]["usage"]


def test_lorahost_batch(tmp_path):
    lines = [
        {"query": QUERY, "texts": DOCUMENTS, "adapters": "trained"},
        {"custom_id": "a", "url": "/score", "body": {"text_1": QUERY, "text_2": DOCUMENTS}},
        {"inputs": "Hello", "parameters": {"max_new_tokens": 1}},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = ("--dtype", "float32", "--lora-modules", f"trained={rerankers.reranker('trained')}")
    lorahost("batch", bases.ms_marco(), tmp_path / "in.jsonl", tmp_path / "out.jsonl", *flags, status=1)
    of_djl, of_openai, failed = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert_close(of_djl, logits_of("trained").sigmoid()[:, None])
    assert_close([one["score"] for one in of_openai["response"]["body"]["data"]], logits_of(None))
    assert failed["type"] == "WrongTask"


def test_deploys_own_check_refuses_none_of_the_trainers_adapters(tmp_path):
    for task, folders in (
        ("text-embedding", [embedders.embedder("minilm", name) for name in embedders.NAMES["minilm"]]),
        ("text-classification", map(rerankers.reranker, rerankers.NAMES)),
    ):
        variables = {"OPTION_TASK": task, "OPTION_ADAPTER_FEATURES": "dora"}
        server = DeployedServer(load_settings(tmp_path, variables=variables).settings, {}, False)
        for folder in folders:
            assert check_adapter(fetch_adapter(str(folder), tmp_path, max_size=2**30), server) == [], folder


def test_lorahost_deploy_on_the_stand_in_for_sagemaker(aws, prefix, tmp_path):  # noqa: F811
    aws.hosting.copy_class = RealCopy
    site = Deployment(aws, "embedder", shutil.copytree(bases.minilm(), tmp_path / "model"), prefix)
    site.deploy("--env", "OPTION_DTYPE=float32")
    assert "has answered" in site.run("add-adapter", "dense", embedders.embedder("minilm", "dense"))
    for component, name in (("dense", "dense"), (site.base, None)):
        assert_close(site.call(component, {"inputs": QUERY}), normalize(embeddings_of(name, [QUERY])))
