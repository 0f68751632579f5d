"""The refusal of a request that is for another task than the server's."""

from lorahost.errors import WrongTask
from lorahost.service.service import Service
from lorahost.tasks import Task

_ROUTES = {
    Task.GENERATION: "/v1/chat/completions, /v1/completions or /invocations",
    Task.EMBEDDING: "/v1/embeddings, /embed or /invocations, or rerank by cosine on /v1/rerank",
    Task.CLASSIFICATION: "/classify, /predict, /rerank or /invocations",
}


def require_task(service: Service, *needed: Task) -> None:
    if service.engine.task not in needed:
        raise wrong_task(service, *needed)


def wrong_task(service: Service, *needed: Task) -> WrongTask:
    task = service.engine.task
    return WrongTask(
        f"This request needs a server with option.task={' or '.join(needed)}, and this one's task is {task}. "
        f"Here, use {_ROUTES[task]}."
    )
