"""The real clients of these routes, against the HTTP server over a stand-in for the engine."""

import asyncio
import json
from contextlib import asynccontextmanager

import boto3
import lorax
import openai
import pytest
from huggingface_hub import InferenceClient
from torch.nn.functional import cosine_similarity, normalize

from lorahost.api.connections import ConnectionLimits
from lorahost.api.http_server import HttpServer
from lorahost.api.request_runner import RequestRunner
from lorahost.api.routes import build_router
from tests.service.conftest import until
from tests.service.pooling_engine import output_of, pooling
from tests.service.test_pooling_routes import TEXTS, assert_close, outputs
from tests.support.server import free_port


@pytest.fixture
def listening(start):
    @asynccontextmanager
    async def listening(base):
        runner, port = RequestRunner((await pooling(await start(), base)).service), free_port()
        server = HttpServer(build_router(runner), "127.0.0.1", port, ConnectionLimits(100))
        serving = asyncio.create_task(server.serve())
        await until(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            server.should_exit = True
            await serving

    return listening


async def test_openais_sdk(listening):
    async with listening("plain") as url, openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none") as client:
        for more in ({}, {"encoding_format": "float"}):
            reply = await client.embeddings.create(model="unit", input=TEXTS, **more)
            assert_close([one.embedding for one in reply.data], outputs("unit", TEXTS))
            assert (reply.model, reply.usage.prompt_tokens, reply.data[2].index) == ("unit", 11, 2)
        reply = await client.embeddings.create(model="lmi", input=[7, 8], dimensions=2, user="someone")
        assert_close(reply.data[0].embedding, output_of("plain", [7, 8])[:2])
        with pytest.raises(openai.NotFoundError, match="No adapter is named 'absent'"):
            await client.embeddings.create(model="absent", input="a")
        with pytest.raises(openai.BadRequestError, match=r"option\.task=text-generation"):
            await client.completions.create(model="unit", prompt="a")


async def test_inference_client_and_loraxs_embed(listening):
    def drive(url):
        client, plain = InferenceClient(url, token="none"), outputs("plain", TEXTS)
        assert_close(client.feature_extraction(TEXTS), normalize(plain))
        asked = {"normalize": False, "dimensions": 2, "truncate": True, "truncation_direction": "left"}
        assert_close(client.feature_extraction("one", **asked), plain[:1, :2])
        assert_close(client.feature_extraction("a", model=f"{url}/lora/unit/embed"), outputs("unit", ["a"]))
        assert_close(client.sentence_similarity("one", TEXTS), cosine_similarity(plain[:1], plain))
        assert_close(lorax.Client(url).embed("one").embeddings, normalize(plain)[0])

    async with listening("plain") as url:
        await asyncio.to_thread(drive, url)


async def test_inference_client_classifies(listening):
    def drive(url):
        client, logits = InferenceClient(f"{url}/?adapter=mood", token="none"), output_of("mood", "a")
        found = {one.label: one.score for one in client.text_classification("a")}
        assert_close([found[label] for label in ("sad", "calm", "glad")], logits.softmax(0))
        (best,) = client.text_classification("a", top_k=1, function_to_apply="sigmoid")
        assert_close(best.score, logits.max().sigmoid())

    async with listening("headless") as url:
        await asyncio.to_thread(drive, url)


async def test_boto3_names_an_adapter_as_a_component(listening):
    def drive(url):
        client = boto3.client("sagemaker-runtime", endpoint_url=url)
        call = {"EndpointName": "e", "ContentType": "application/json", "Body": '{"inputs": "a"}'}
        reply = client.invoke_endpoint(**call, InferenceComponentName="price")
        (only,) = json.load(reply["Body"])
        assert only["className"] == "price" and reply["CustomAttributes"].startswith("adapter-version=")
        assert_close([only["probability"]], output_of("price", "a"))
        with pytest.raises(client.exceptions.ModelError, match="The base model has no head"):
            client.invoke_endpoint(**call, InferenceComponentName="e-base")

    async with listening("headless") as url:
        await asyncio.to_thread(drive, url)
