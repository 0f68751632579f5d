"""The routes that embed, classify and rerank, over a stand-in for the engine and judged by torch."""

import asyncio
import base64
import json
import sys
from types import SimpleNamespace

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cosine_similarity, normalize

from lorahost.api.pooling import encoding
from lorahost.api.pooling.outputs import activated, normalized
from lorahost.api.request_runner import RequestRunner
from lorahost.djl.dispatcher import Dispatcher
from lorahost.engine.interface import PoolingOptions
from lorahost.service.formatters import Formatters
from lorahost.tenants.tenant import Tenant
from tests.server.djl_worker import Input, as_java_reads, djl_modules
from tests.service.pooling_engine import POOLERS, output_of, pooling
from tests.service.test_merges import MergingReplica, recipe

TEXTS = ["one", "two", "three"]
EMBEDDING_ROUTES = {
    "/v1/embeddings": {"input": "a"},
    "/embed": {"inputs": "a"},
    "/similarity": {"inputs": {"source_sentence": "a", "sentences": ["b"]}},
}
CLASSIFYING_ROUTES = {
    "/classify": {"input": "a"},
    "/predict": {"inputs": "a"},
    "/rerank": {"query": "a", "texts": ["b"]},
}
SCORING_ROUTES = {
    "/score": {"text_1": "a", "text_2": "b"},
    "/v1/score": {"data_1": "a", "data_2": "b"},
    "/v1/rerank": {"query": "a", "documents": ["b"]},
    "/v2/rerank": {"query": "a", "documents": "b"},
}
POOLING_ROUTES = EMBEDDING_ROUTES | CLASSIFYING_ROUTES | SCORING_ROUTES


@pytest.fixture
def serve(start):
    async def serve(base, **options):
        return await pooling(await start(**options), base)

    return serve


async def post(replica, path, body, status=200):
    return await replica.http("POST", path, status, body=body)


def outputs(model, inputs):
    return torch.stack([output_of(model, one) for one in inputs])


def assert_close(found, expected):
    torch.testing.assert_close(torch.tensor(found), expected, atol=1e-6, rtol=1e-5)


def message(error):
    return error["error"]["message"] if isinstance(error["error"], dict) else error["error"]


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1))
def test_a_number_reads_back_as_the_same_float32(values):
    row = numpy.array(values, "float32")
    assert (numpy.array(json.loads(json.dumps(encoding.numbers(row))), "float32") == row).all()


def test_numbers_of_every_size_read_back_and_usual_ones_are_short():
    bits = numpy.random.default_rng(0).integers(0, 0x7F800000, 100_000, "uint32")
    powers = numpy.arange(1, 255, dtype="uint32") << 23
    row = numpy.concatenate([bits, powers - 1, powers, powers + 1]).view("float32")
    assert (numpy.array(encoding.numbers(row), "float32") == row).all()
    assert (
        max(len(repr(one)) for one in encoding.numbers(numpy.linspace(0.01, 1, 999, dtype="float32"))) <= 12
    )


def test_extreme_values_give_finite_results():
    rows = numpy.array([[3e38, -3e38], [0, 0]], "float32")
    with numpy.errstate(over="raise", invalid="raise", divide="raise"):
        assert (
            activated(rows, "softmax").tolist() == activated(rows, "sigmoid").tolist() == [[1, 0], [0.5, 0.5]]
        )
        assert_close(normalized(rows), torch.tensor([[0.5**0.5, -(0.5**0.5)], [0, 0]]))


async def test_a_large_reply_is_whole_and_lets_other_calls_run(serve):
    texts = list(map(str, range(128)))
    found = await post(await serve("wide"), "/embed", {"inputs": texts, "normalize": False})
    assert torch.equal(torch.tensor(found), outputs("wide", texts))

    rows, done, seen = list(outputs("wide", texts).numpy()), [], set()
    writing = asyncio.create_task(encoding.encoded_rows(rows, done.append))
    while not writing.done():
        seen.add(len(done))
        await asyncio.sleep(0)
    assert len(seen) >= 32


@pytest.mark.parametrize(
    ("path", "model", "option", "asked", "is_unit"),
    [
        ("/v1/embeddings", "plain", None, {}, False),
        ("/v1/embeddings", "unit", None, {}, True),
        ("/v1/embeddings", "plain", True, {}, True),
        ("/v1/embeddings", "plain", None, {"use_activation": True}, True),
        ("/v1/embeddings", "plain", True, {"normalize": False}, False),
        ("/embed", "plain", None, {}, True),
        ("/embed", "plain", False, {}, False),
        ("/embed", "plain", False, {"normalize": True}, True),
        ("/embed", "unit", None, {"normalize": False}, False),
        ("/invocations", "plain", None, {}, True),
        ("/invocations", "plain", False, {}, False),
        ("/", "plain", None, {"parameters": {"normalize": False}}, False),
    ],
)
async def test_an_embedding_is_cut_and_then_normalised(path, model, option, asked, is_unit, serve):
    field = "input" if path == "/v1/embeddings" else "inputs"
    reply = await post(await serve(model, normalize=option), path, {field: TEXTS, "dimensions": 3} | asked)
    found = [one["embedding"] for one in reply["data"]] if field == "input" else reply
    cut = outputs(model, TEXTS)[:, :3]
    assert_close(found, normalize(cut) if is_unit else cut)


@pytest.mark.parametrize(
    ("dtype", "order", "as_numpy"), [("float32", "big", ">f4"), ("float16", "little", "<f2")]
)
async def test_base64_of_other_types(dtype, order, as_numpy, serve):
    body = {"input": "a", "encoding_format": "base64", "embed_dtype": dtype, "endianness": order}
    (one,) = (await post(await serve("plain"), "/v1/embeddings", body))["data"]
    assert base64.b64decode(one["embedding"]) == output_of("plain", "a").numpy().astype(as_numpy).tobytes()


@pytest.mark.parametrize(
    ("path", "body", "inputs", "options"),
    [
        ("/v1/embeddings", {"input": [5, 6]}, [[5, 6]], {"truncate": False}),
        ("/v1/embeddings", {"input": [[5], [6]], "truncate_prompt_tokens": -1}, [[5], [6]], {}),
        (
            "/v1/embeddings",
            {
                "input": "a",
                "truncate_prompt_tokens": 9,
                "truncation_side": "left",
                "add_special_tokens": False,
            },
            ["a"],
            {"max_tokens": 9, "truncation_side": "left", "add_special_tokens": False},
        ),
        ("/embed", {"inputs": ["a", [5]], "prompt_name": "query"}, ["a", [5]], {"prompt_name": "query"}),
        ("/embed", {"inputs": "a", "truncation_direction": "Left"}, ["a"], {"truncation_side": "left"}),
        ("/embed", {"inputs": "a", "truncate": False, "dimensions": None}, ["a"], {"truncate": False}),
        ("/invocations", ["a", "b"], ["a", "b"], {}),
        ("/predict", {"inputs": ["a", "b"]}, [("a", "b")], {}),
        ("/predict", {"inputs": [["a"], ["a", "b"]]}, ["a", ("a", "b")], {}),
        ("/predict", {"inputs": ["a", "b"], "parameters": {}}, ["a", "b"], {}),
        (
            "/score",
            {"queries": ["a", "b"], "items": ["c", "d"]},
            [("a", "c"), ("b", "d")],
            {"truncate": False},
        ),
    ],
)
async def test_what_reaches_the_engine(path, body, inputs, options, serve):
    base = "ranker" if path in ("/predict", "/score") else "plain"
    await post(replica := await serve(base), path, body)
    assert replica.calls == [(base, inputs, PoolingOptions(**options))]


@pytest.mark.parametrize(
    ("model", "of_vllm", "of_others"),
    [
        ("mood", lambda x: x.softmax(0), lambda x: x.softmax(0)),
        ("tags", torch.sigmoid, torch.sigmoid),
        ("price", torch.clone, torch.clone),
        ("ranker", torch.sigmoid, torch.sigmoid),
        ("raw-ranker", torch.clone, torch.sigmoid),
    ],
)
async def test_scores_follow_the_problem_and_the_routes_own_server(model, of_vllm, of_others, serve):
    replica, logits = await serve(model), output_of(model, "a")
    labels = POOLERS[model].labels
    (one,) = (await post(replica, "/classify", {"input": "a"}))["data"]
    assert_close(one["probs"], of_vllm(logits))
    assert (one["label"], one["num_classes"]) == (labels[logits.argmax()], len(labels))
    (raw,) = (await post(replica, "/classify", {"input": "a", "use_activation": False}))["data"]
    assert_close(raw["probs"], logits)

    order = logits.argsort(descending=True)
    for path, more, (label, score), expected in (
        ("/predict", {}, ("label", "score"), of_others(logits)),
        ("/predict", {"raw_scores": True}, ("label", "score"), logits),
        ("/invocations", {}, ("className", "probability"), of_others(logits)),
    ):
        found = await post(replica, path, {"inputs": "a"} | more)
        assert [one[label] for one in found] == [labels[index] for index in order]
        assert_close([one[score] for one in found], expected[order])


async def test_reranking_in_each_format(serve):
    replica = await serve("ranker")
    expected = outputs("ranker", [("q", text) for text in TEXTS]).sigmoid()
    order = expected[:, 0].argsort(descending=True).tolist()
    assert order != sorted(order)

    for path in ("/rerank", "/v1/rerank", "/invocations"):
        results = (await post(replica, path, {"query": "q", "documents": TEXTS, "top_n": 2}))["results"]
        assert [(one["index"], one["document"]["text"]) for one in results] == [
            (n, TEXTS[n]) for n in order[:2]
        ]
        assert_close([one["relevance_score"] for one in results], expected[order[:2], 0])
    for path in ("/rerank", "/", "/invocations"):
        ranks = await post(replica, path, {"query": "q", "texts": TEXTS, "return_text": True})
        assert [(one["index"], one["text"]) for one in ranks] == [(n, TEXTS[n]) for n in order]
        assert_close([one["score"] for one in ranks], expected[order, 0])
    scored = await post(replica, "/invocations", {"text_1": "q", "text_2": TEXTS})
    assert_close([one["score"] for one in scored["data"]], expected[:, 0])

    assert_close(await post(replica, "/invocations", {"query": "q", "texts": TEXTS}), expected)
    assert_close(await post(replica, "/invocations", [{"key": "q", "value": one} for one in TEXTS]), expected)
    assert_close(await post(replica, "/invocations", {"text": "q", "text_pair": "one"}), expected[0])


async def test_an_embedder_scores_by_cosine_and_embeds_the_query_once(serve):
    replica = await serve("plain")
    reply = await post(replica, "/score", {"queries": "q", "documents": TEXTS})
    expected = cosine_similarity(outputs("plain", ["q"]), outputs("plain", TEXTS))
    assert_close([one["score"] for one in reply["data"]], expected)
    assert replica.calls[0][1] == ["q", *TEXTS] and reply["usage"]["prompt_tokens"] == 12
    ranked = await post(replica, "/rerank", {"query": "q", "documents": TEXTS, "return_documents": False})
    assert ranked["results"] == [
        {"index": n, "relevance_score": reply["data"][n]["score"]} for n in expected.argsort(descending=True)
    ]


async def test_a_body_of_both_djl_and_tei_is_djls_unless_tei_is_asked_for(serve):
    of_djl, of_tei = await serve("mood"), await serve("mood", tgi_compat=True)
    batch = await post(of_djl, "/invocations", {"inputs": ["a", "b"], "parameters": {}})
    assert [list(one[0]) for one in batch] == [["className", "probability"]] * 2
    pair = await post(of_tei, "/invocations", {"inputs": ["a", "b"]})
    assert list(pair[0]) == ["score", "label"] and of_tei.calls[0][1] == [("a", "b")]
    assert await post(of_djl, "/invocations", {"inputs": ["a", "b"], "raw_scores": False}) == pair
    assert await post(of_djl, "/invocations", {"inputs": [["a", "b"]]}) == [pair]


async def test_replies_have_the_fields_of_vllms_own_classes(serve):
    from vllm.entrypoints.pooling.classify.protocol import ClassificationResponse
    from vllm.entrypoints.pooling.embed.protocol import EmbeddingResponse
    from vllm.entrypoints.pooling.scoring.protocol import RerankResponse, ScoreResponse

    embedder, ranker = await serve("plain"), await serve("ranker")
    for replica, path, kind in (
        (embedder, "/v1/embeddings", EmbeddingResponse),
        (ranker, "/classify", ClassificationResponse),
        (ranker, "/score", ScoreResponse),
        (ranker, "/v1/rerank", RerankResponse),
    ):
        reply = await post(replica, path, POOLING_ROUTES[path])
        read = kind.model_validate(reply)
        assert not read.model_extra
        assert read.model_dump() == reply


@pytest.mark.parametrize("path", POOLING_ROUTES)
async def test_every_way_of_naming_an_adapter(path, serve):
    base, name = ("plain", "unit") if path in EMBEDDING_ROUTES else ("headless", "ranker")
    replica, body = await serve(base), POOLING_ROUTES[path]
    version = (await replica.http("GET", f"/adapters/{name}"))["version"]
    for url, more, headers in (
        (path, {"model": name}, {}),
        (path, {"adapters": [name]}, {}),
        (path, {"parameters": {"adapter_id": name, "adapter_source": "local"}}, {}),
        (path, {}, {"X-Amzn-SageMaker-Adapter-Identifier": name}),
        (f"{path}?adapter={name}", {}, {}),
        (f"/lora/{name}{path}", {"model": "lmi"}, {}),
        ("/invocations", {"adapters": name}, {}),
        ("/predictions/lmi", {"model": f"{name}@{version[:8]}"}, {}),
    ):
        reply = await replica.request("POST", url, json=body | more, headers=headers)
        assert reply.headers.get("x-lorahost-adapter-version") == version, reply.text
        assert replica.calls.pop()[0] == name
    for more in ({"model": "absent"}, {"adapter": name}, {"parameters": {"model": name}}):
        assert (await replica.request("POST", path, json=body | more)).is_client_error
    assert not replica.calls


async def test_a_merge_answers_in_the_shape_of_its_body(tmp_path):
    async def merging(base):
        replica = MergingReplica(tmp_path / base)
        await replica.adapters.open({})
        return await pooling(replica, base)

    classifier, embedder = await merging("headless"), await merging("plain")
    found = await post(
        classifier, "/predict", {"inputs": "a", "parameters": {"merged_adapters": recipe("mood")}}
    )
    assert_close(found[0]["score"], output_of("1 mood", "a").softmax(0).max())
    merged = {"merged_adapters": recipe("unit")}
    found = await post(embedder, "/embed", {"inputs": "a", "parameters": merged})
    assert_close([found["embeddings"]], normalize(outputs("1 unit", ["a"])))
    found = await post(embedder, "/v1/embeddings", {"input": "a", "model": "lmi"} | merged)
    assert_close(found["data"][0]["embedding"], output_of("1 unit", "a"))


async def test_a_list_of_adapters_gives_each_input_its_own_labels(serve):
    replica, names = await serve("ranker"), ["tags", None, "mood", "tags"]
    reply = await replica.request("POST", "/classify", json={"input": [*TEXTS, "four"], "adapters": names})
    first, second, third, fourth = reply.json()["data"]
    assert_close([first["probs"], fourth["probs"]], outputs("tags", ["one", "four"]).sigmoid())
    assert_close(second["probs"], output_of("ranker", "two").sigmoid())
    assert third["label"] == ("sad", "calm", "glad")[output_of("mood", "three").argmax()]
    versions = reply.headers["x-lorahost-adapter-version"].split(",")
    assert (versions[0], versions[1], len(set(versions))) == (versions[3], "base", 3)
    assert len(replica.calls) == 3 and reply.json()["usage"]["prompt_tokens"] == 15

    failed = await post(
        replica, "/invocations", {"inputs": ["a", "refused"], "adapters": ["tags", "mood"]}, 424
    )
    assert "of 'mood': Input 0" in failed["error"]
    failed = await post(replica, "/predict", {"inputs": "a", "adapters": ["tags", "mood"]}, 422)
    assert "2 names for 1 inputs" in failed["error"]


@pytest.mark.parametrize(
    ("base", "path", "body", "status", "says"),
    [
        (
            "plain",
            "/v1/embeddings",
            {"input": "a", "instruction": "b"},
            400,
            "'instruction' is not supported",
        ),
        ("plain", "/v1/embeddings", {"messages": []}, 400, "'messages' is not supported"),
        ("plain", "/v1/embeddings", {"input": "a", "dimensions": 7}, 400, "have 6"),
        ("plain", "/v1/embeddings", {"input": "a", "dimensions": True}, 400, "dimensions"),
        ("plain", "/v1/embeddings", {"input": "a", "encoding_format": "bytes"}, 400, "'float' or 'base64'"),
        ("plain", "/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 0}, 400, "or -1"),
        (
            "plain",
            "/v1/embeddings",
            {"input": "a", "normalize": True, "use_activation": False},
            400,
            "Give one",
        ),
        ("plain", "/v1/embeddings", {"input": [1, "a"]}, 400, "input: must be a string, a list of token ids"),
        ("plain", "/v1/embeddings", {"input": [True]}, 400, "input: must be"),
        ("plain", "/v1/embeddings", {"input": ["a"] * 129}, 400, "option.max_choices=128"),
        ("plain", "/v1/embeddings", {"input": []}, 400, "is empty"),
        ("plain", "/v1/embeddings", {}, 400, "input: Field required"),
        ("plain", "/embed", {"inputs": "a", "stream": True}, 422, "not streamed"),
        ("plain", "/embed", {"inputs": "a", "parameters": 1}, 422, "must be an object"),
        ("plain", "/embed", {"inputs": "a", "truncate": True, "parameters": {"truncate": True}}, 422, "once"),
        ("plain", "/similarity", {"inputs": {"source_sentence": "a", "sentences": ["b"] * 129}}, 422, "129"),
        (
            "plain",
            "/score",
            {"text_1": "a", "text_2": ["b", "c"], "adapters": ["unit", "wide"]},
            400,
            "Name one",
        ),
        ("plain", "/invocations", {"text": "a"}, 424, "needs `inputs` or `input`"),
        ("plain", "/invocations", {"query": "a", "texts": ["b"]}, 424, "option.task=text-classification"),
        ("plain", "/invocations", {"messages": []}, 424, "option.task=text-generation"),
        (
            "plain",
            "/",
            {"inputs": "a", "parameters": {"max_new_tokens": 1}},
            424,
            "option.task=text-generation",
        ),
        ("ranker", "/score", {"text_1": ["a", "b"], "text_2": ["c"]}, 400, "2 texts for 1"),
        ("ranker", "/score", {"text_1": "a", "documents": "b"}, 400, "needs `queries` and `documents`"),
        (
            "ranker",
            "/v2/rerank",
            {"query": "a", "documents": "b", "max_tokens_per_doc": 5},
            400,
            "limits both",
        ),
        ("ranker", "/rerank", {"query": "a", "documents": [{"text": "b"}]}, 400, "a list of strings"),
        ("ranker", "/invocations", [{"text": "a", "value": "b"}], 424, "text_pair"),
        ("mood", "/predict", {"inputs": TEXTS}, 422, "one pair of texts"),
        ("mood", "/predict", {"inputs": [TEXTS]}, 422, "inputs: must be"),
        ("mood", "/v1/rerank", {"query": "a", "documents": ["b"]}, 400, "one label, and this one has 3"),
        ("headless", "/classify", {"input": "a"}, 400, "The base model has no head"),
        (
            "headless",
            "/predict",
            {"inputs": "a", "model": "headless"},
            424,
            "Neither 'headless' nor the base",
        ),
    ],
)
async def test_a_refusal_says_why_and_runs_nothing(base, path, body, status, says, serve):
    replica = await serve(base)
    assert says in message(await post(replica, path, body, status))
    assert not replica.calls and not replica.admission.tickets()


async def test_errors_are_teis_on_its_routes(serve):
    replica = await serve("plain")
    for path, body, status, kind in (
        ("/embed", {"inputs": []}, 400, "Empty"),
        ("/", {"inputs": "refused"}, 422, "Validation"),
        ("/predict", {"inputs": "a"}, 424, "Backend"),
        ("/embed", {"inputs": "a", "parameters": {"adapter_id": "absent"}}, 422, "validation"),
    ):
        error = await post(replica, path, body, status)
        assert (list(error), error["error_type"]) == (["error", "error_type"], kind)
    replica.engine.failure = "It died."
    assert (await post(replica, "/embed", {"inputs": "a"}, 503))["error_type"] == "Unhealthy"


async def test_a_route_of_another_task_is_refused_before_its_adapter_is_looked_for(start, serve):
    generator, embedder, classifier = await start(), await serve("plain"), await serve("mood")
    generating = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/generate")
    for replica, routes, needed in (
        (generator, SCORING_ROUTES, "text-classification or text-embedding"),
        *((one, EMBEDDING_ROUTES, "text-embedding") for one in (generator, classifier)),
        *((one, CLASSIFYING_ROUTES, "text-classification") for one in (generator, embedder)),
        *((one, {path: {} for path in generating}, "text-generation") for one in (embedder, classifier)),
    ):
        for path, body in routes.items():
            reply = await replica.request("POST", path, json=body | {"model": "absent"})
            assert reply.is_client_error and f"option.task={needed}," in message(reply.json()), path


async def test_formatters_work_on_any_of_these_bodies(serve):
    replica = await serve("plain")
    replica.service._formatters = Formatters(
        lambda body, tokenizer: {"input": body["sentence"]}, lambda reply: {"vector": reply.data[0].embedding}
    )
    for path in ("/invocations", "/v1/embeddings"):
        assert_close((await post(replica, path, {"sentence": "a"}))["vector"], output_of("plain", "a"))


async def test_json_lines_and_openais_batch_lines(serve):
    lines = [
        {"inputs": "a", "adapters": "unit"},
        {"custom_id": "x", "url": "/v1/embeddings", "body": {"input": "b"}},
        {"custom_id": "y", "url": "/v1/chat/completions", "body": {"messages": []}},
        {"inputs": []},
    ]
    reply = await (await serve("plain")).request(
        "POST", "/invocations", content="\n".join(map(json.dumps, lines))
    )
    first, second, third, fourth = map(json.loads, reply.text.splitlines())
    assert_close(first, outputs("unit", ["a"]))
    assert_close(second["response"]["body"]["data"][0]["embedding"], output_of("plain", "b"))
    assert (third["error"]["code"], fourth["type"]) == ("WrongTask", "EmptyInput")


async def test_through_djls_worker(serve, monkeypatch):
    for name, module in djl_modules().items():
        monkeypatch.setitem(sys.modules, name, module)
    dispatcher = Dispatcher(RequestRunner((await serve("plain")).service), {})
    for content_type, data in (("application/json", '["a"]'), ("text/plain", "a")):
        output = await dispatcher.invoke(Input({"Content-Type": content_type}, data=data, adapter="unit"))
        assert_close(json.loads(as_java_reads(output)["data"]), outputs("unit", ["a"]))


async def test_a_tenant_calls_only_its_own_and_is_billed_for_each(serve):
    replica, billed = await serve("mood"), []
    replica.service.tenants = SimpleNamespace(find={"key": Tenant("acme", adapters=("tags", "price"))}.get)
    replica.service.usage_log = SimpleNamespace(add=billed.append)

    async def status(*names):
        body = {"input": TEXTS[-len(names) :], "adapters": names}
        return (
            await replica.request("POST", "/classify", json=body, headers={"x-api-key": "key"})
        ).status_code

    assert await status("tags", "price") == 200
    assert [(one.tenant, one.adapter, one.prompt_tokens) for one in billed] == [
        ("acme", "tags", 3),
        ("acme", "price", 5),
    ]
    assert [await status(*names) for names in (["mood"], ["tags", "mood"], [None])] == [404, 404, 403]
    assert "mood" not in [model for model, *_ in replica.calls]


@pytest.mark.parametrize(
    ("base", "described", "tokens"),
    [
        ("plain", {"embedding": {"pooling": "mean"}}, 20),
        ("price", {"reranker": {"id2label": {"0": "price"}, "label2id": {"price": 0}}}, 64),
        ("headless", {"classifier": {"id2label": {}, "label2id": {}}}, 64),
    ],
)
async def test_info_has_teis_fields(base, described, tokens, serve):
    info = await (await serve(base)).http("GET", "/info")
    assert (info["model_type"], info["max_input_length"]) == (described, tokens)


async def test_openapi_describes_the_bodies(start):
    schemas = (await (await start()).http("GET", "/openapi.json"))["components"]["schemas"]
    assert schemas["EmbeddingsBody"]["required"] == ["input"]
    assert {"type": "string"} in schemas["EmbedBody"]["properties"]["inputs"]["anyOf"]


async def test_a_body_of_many_names_or_fields_is_refused_before_each_is_read(serve):
    replica, fields = await serve("plain", max_choices=2), dict.fromkeys(map(str, range(300)))
    for more, reason in (
        ({"adapters": ["unit", "unit", 3]}, "3 names, and option.max_choices=2"),
        (fields, "more than 256 fields"),
        ({"parameters": fields}, "more than 256 fields"),
    ):
        assert reason in message(await post(replica, "/invocations", {"input": "a"} | more, 424))
