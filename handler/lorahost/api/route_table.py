"""Every HTTP route: its handler, its key, its dialect and what /openapi.json says of it."""

from collections.abc import Sequence
from typing import NamedTuple

from pydantic import BaseModel

from lorahost.api import (
    adapter_routes,
    batch_transform,
    local_adapter_routes,
    model_routes,
    status_routes,
    vllm_routes,
)
from lorahost.api.authentication import RouteKind
from lorahost.api.call import Dialect
from lorahost.api.inference_routes import inference, root
from lorahost.api.pooling import handlers, operations, tei_format, vllm_format
from lorahost.api.protocols.lmi_tgi import RouteOptions
from lorahost.api.protocols.lmi_tgi_parameters import Parameters
from lorahost.api.request_runner import Handler


class TextBody(BaseModel):
    """The body of LMI and TGI, for /openapi.json."""

    inputs: str | list[str]
    parameters: Parameters | None = None
    adapters: str | list[str | None] | None = None
    stream: bool = False


class VllmBody(BaseModel, extra="allow"):
    """A body that vLLM's own layer reads. `model` names the adapter."""

    model: str | None = None


class RouteRow(NamedTuple):
    """One method of one path. The path's arguments have the prefix `path_`."""

    method: str
    path: str
    handler: Handler
    kind: RouteKind
    dialect: Dialect
    summary: str
    body: type[BaseModel] | None = None
    # The fields of `adapter_request.Arguments` that it takes.
    arguments: Sequence[str] = ()

    @property
    def public_path(self) -> str:
        return self.path.replace("path_", "").replace(":path", "")


def route_rows(djl: Dialect) -> list[RouteRow]:
    """`djl` is the dialect that DJL's routes answer in."""
    return [
        *_text_rows(djl),
        *_also_by_adapter(_vllm_rows() + _pooling_rows()),
        *_status_rows(djl),
        *_adapter_rows(),
    ]


def _text_rows(djl: Dialect) -> list[RouteRow]:
    endpoint, summary = "/endpoints/{path_endpoint}", "Answer any body of the server's task, or JSON lines"
    runtime = (f"{endpoint}/invocations", f"{endpoint}/invocations-response-stream")
    rows = [
        RouteRow("POST", path, batch_transform.invocations, "inference", djl, summary, TextBody)
        for path in (
            "/invocations",
            "/predictions/{path_model:path}",
            "/models/{path_model}/invoke",
            *runtime,
        )
    ]
    for prefix in (endpoint, f"{endpoint}/inference-components/{{path_component}}"):
        path, summary = f"{prefix}/openai/v1/chat/completions", "SageMaker's OpenAI path"
        rows.append(RouteRow("POST", path, inference("messages"), "inference", "openai", summary, VllmBody))
    rows.append(RouteRow("POST", "/", root, "inference", "tgi", "Answer TGI's or TEI's body", TextBody))
    for path, streamed in (("/generate", False), ("/generate_stream", True)):
        handler = inference("inputs", RouteOptions(tgi=True, strict=True, streamed=streamed))
        rows.append(RouteRow("POST", path, handler, "inference", "tgi", "Generate from TGI's body", TextBody))
    return rows


def _vllm_rows() -> list[RouteRow]:
    conversation = vllm_routes.conversation
    posts: list[tuple[str, Handler, Dialect, str]] = [
        ("/v1/completions", inference("prompt"), "openai", "OpenAI's completions"),
        ("/v1/chat/completions", inference("messages"), "openai", "OpenAI's chat completions"),
        ("/v1/responses", conversation("responses"), "openai", "OpenAI's responses"),
        ("/v1/messages", conversation("messages"), "anthropic", "Anthropic's messages"),
        ("/v1/messages/count_tokens", conversation("count_tokens"), "anthropic", "Count a message's tokens"),
        ("/tokenize", vllm_routes.tokenize, "openai", "Tokenise `prompt` or `messages`, or TGI's `inputs`"),
        ("/detokenize", vllm_routes.detokenize, "openai", "Turn `tokens` into text"),
    ]
    rows = [
        RouteRow("POST", path, run, "inference", dialect, text, VllmBody)
        for path, run, dialect, text in posts
    ]
    rows.append(
        RouteRow(
            "GET",
            "/tokenizer_info",
            vllm_routes.tokenizer_info,
            "inference",
            "openai",
            "Describe the tokenizer",
        )
    )
    return rows


def _pooling_rows() -> list[RouteRow]:
    pooling, score, rerank = handlers.pooling, operations.VLLM_SCORE, operations.VLLM_RERANK
    embeddings, classify = pooling(operations.OPENAI_EMBEDDINGS), pooling(operations.VLLM_CLASSIFY)
    predict, similarity = pooling(operations.TEI_PREDICT), pooling(operations.TEI_SIMILARITY)
    # /v1/score is before /score, or /lora/NAME/v1/score would be for the adapter NAME/v1.
    posts: list[tuple[str, Handler, Dialect, str, type[BaseModel]]] = [
        ("/v1/embeddings", embeddings, "openai", "OpenAI's embeddings", vllm_format.EmbeddingsBody),
        ("/classify", classify, "openai", "Classify texts", vllm_format.ClassifyBody),
        ("/v1/score", pooling(score), "openai", "Score pairs of texts", vllm_format.ScoreBody),
        ("/score", pooling(score), "openai", "Score pairs of texts", vllm_format.ScoreBody),
        ("/v1/rerank", pooling(rerank), "openai", "Rank `documents`", vllm_format.RerankBody),
        ("/v2/rerank", pooling(rerank), "openai", "Rank `documents`", vllm_format.RerankBody),
        ("/rerank", handlers.rerank, "tei", "Rank `texts`, or as /v1/rerank", tei_format.TeiRerankBody),
        ("/embed", handlers.embed, "tei", "Embed from TEI's or LoRAX's body", tei_format.EmbedBody),
        ("/predict", predict, "tei", "Classify texts or pairs", tei_format.PredictBody),
        ("/similarity", similarity, "tei", "Compare sentences by cosine", tei_format.SimilarityBody),
    ]
    return [
        RouteRow("POST", path, run, "inference", dialect, text, body)
        for path, run, dialect, text, body in posts
    ]


def _also_by_adapter(rows: list[RouteRow]) -> list[RouteRow]:
    """For clients that take a base URL, and name no model on some of their calls."""
    return rows + [row._replace(path="/lora/{path_adapter:path}" + row.path) for row in rows]


def _status_rows(djl: Dialect) -> list[RouteRow]:
    ping, healthy = status_routes.ping, "200 while the engine takes work"
    return [
        RouteRow("GET", "/ping", ping, "probe", djl, healthy),
        RouteRow("POST", "/ping", ping, "probe", djl, healthy),
        RouteRow("GET", "/health", ping, "probe", "tgi", healthy),
        RouteRow("GET", "/", ping, "probe", "tgi", healthy),
        RouteRow(
            "GET",
            "/execution-parameters",
            batch_transform.execution_parameters,
            "probe",
            "djl",
            "Batch Transform's limits",
        ),
        RouteRow("GET", "/info", status_routes.info, "info", "tgi", "TGI's or TEI's limits"),
        RouteRow(
            "GET", "/v1/models", model_routes.models, "info", "openai", "List the base and the adapters"
        ),
        RouteRow(
            "GET", "/v1/models/{path_id:path}", model_routes.model, "info", "openai", "Describe one model"
        ),
        RouteRow("GET", "/version", model_routes.version, "info", "openai", "vLLM's version, and lorahost's"),
        RouteRow("GET", "/load", model_routes.load, "metrics", "openai", "Count the open requests"),
        RouteRow("GET", "/metrics", status_routes.metrics, "metrics", "djl", "Prometheus's series"),
    ]


def _adapter_rows() -> list[RouteRow]:
    routes, local, name = adapter_routes, local_adapter_routes, "/{path_name:path}"
    calls: list[tuple[str, str, Handler, str, Sequence[str]]] = [
        ("POST", "", routes.register, "Register an adapter", routes.REGISTER_TAKES),
        ("GET", "", routes.listing, "List the adapters", routes.LISTING_TAKES),
        (
            "POST",
            f"{name}/update",
            routes.update,
            "Switch to new weights, or roll them out",
            routes.UPDATE_TAKES,
        ),
        ("POST", f"{name}/rollback", routes.rollback, "Go back to an earlier version", routes.ROLLBACK_TAKES),
        ("POST", f"{name}/promote", routes.promote, "Make the candidate current", ()),
        ("GET", f"{name}/versions", routes.versions, "List an adapter's versions", ()),
        ("GET", name, routes.describe, "Describe an adapter", ()),
        ("DELETE", name, routes.unregister, "Unregister an adapter", ()),
    ]
    return [
        *(
            RouteRow(method, prefix + rest, handler, "admin", "djl", summary, arguments=takes)
            for prefix in ("/adapters", "/models/{path_model}/adapters")
            for method, rest, handler, summary, takes in calls
        ),
        RouteRow(
            "POST",
            "/v1/load_lora_adapter",
            local.load,
            "admin",
            "openai",
            "Load an adapter on this replica",
            local.Load,
        ),
        RouteRow(
            "POST",
            "/v1/unload_lora_adapter",
            local.unload,
            "admin",
            "openai",
            "Unload an adapter from this replica",
            local.Unload,
        ),
    ]
