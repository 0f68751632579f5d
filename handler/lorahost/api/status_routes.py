"""Routes that only report."""

from prometheus_client import CONTENT_TYPE_LATEST

from lorahost import __version__
from lorahost.api.call import Call
from lorahost.checkpoint.pooling.pooler import PoolerConfig
from lorahost.service.service import Service
from lorahost.tasks import Task
from lorahost.text import Json

# As the hub names them.
_PIPELINE_TAGS = {
    Task.GENERATION: "text-generation",
    Task.EMBEDDING: "feature-extraction",
    Task.CLASSIFICATION: "text-classification",
}


async def ping(_service: Service, call: Call) -> None:
    await call.reply(b"")


async def info(service: Service, call: Call) -> None:
    settings = service.settings
    is_hub_id = settings.model_id and not settings.model_source.startswith(("/", "s3://", "."))
    await call.reply(
        {
            "model_id": settings.model_id if is_hub_id else settings.served_model_name,
            "model_sha": settings.revision,
            "model_pipeline_tag": _PIPELINE_TAGS[service.engine.task],
            "max_concurrent_requests": settings.job_queue_size,
            "max_best_of": settings.max_best_of,
            "max_stop_sequences": settings.max_stop_sequences,
            "max_input_tokens": service.engine.max_input_tokens,
            "max_total_tokens": service.engine.max_model_len,
            "validation_workers": 1,
            "max_client_batch_size": settings.max_choices,
            "router": "lorahost",
            "version": __version__,
            "sha": None,
            "docker_label": None,
        }
        | (await _as_tei(service, call) if service.engine.task.pools else {})
    )


async def _as_tei(service: Service, call: Call) -> Json:
    """TEI's further fields, which describe the base."""
    engine = service.engine
    async with service.lease(None, call.ticket, {}, "", runs=False) as lease:
        pooler = lease.session.pooler
    return {
        "served_model_name": service.settings.served_model_name,
        "model_type": _model_type(pooler),
        "max_input_length": min(
            engine.max_input_tokens, (pooler and pooler.max_tokens) or engine.max_input_tokens
        ),
        "max_batch_tokens": engine.batch_limits.tokens,
        "max_batch_requests": engine.batch_limits.sequences,
        "auto_truncate": True,
        "tokenization_workers": 1,
    }


def _model_type(pooler: PoolerConfig | None) -> Json:
    if pooler and pooler.task is Task.EMBEDDING:
        modes = ("last_token" if mode == "lasttoken" else mode for mode in pooler.modes)
        return {"embedding": {"pooling": "+".join(modes)}}
    labels = dict(enumerate(pooler.labels if pooler else ()))
    described = {"id2label": labels, "label2id": {label: index for index, label in labels.items()}}
    return {"reranker" if len(labels) == 1 else "classifier": described}


async def metrics(service: Service, call: Call) -> None:
    await call.reply(await service.metrics_page.text(), content_type=CONTENT_TYPE_LATEST)
