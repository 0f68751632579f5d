"""The routes that embed, classify and rerank: read the body, choose the adapter, and run its operation."""

from collections.abc import Callable

from lorahost.api.call import Call
from lorahost.api.json_body import read_json
from lorahost.api.leases import lease_selected
from lorahost.api.pooling import operations
from lorahost.api.pooling.operations import Operation
from lorahost.api.pooling.runner import PoolingRunner
from lorahost.api.pooling.tei_format import is_from_lorax
from lorahost.api.request_runner import Handler
from lorahost.api.task_check import require_task
from lorahost.errors import MalformedRequest
from lorahost.service.service import Service
from lorahost.text import Json


def pooling(operation: Operation) -> Handler:
    """The handler of a route that has one kind of body."""

    async def handler(service: Service, call: Call) -> None:
        await answer_with(service, call, await _read_body(service, call), operation)

    return handler


async def embed(service: Service, call: Call) -> None:
    body, operation = await _read_body(service, call), operations.TEI_EMBED
    if is_from_lorax(body):
        call.dialect, operation = "tgi", operations.LORAX_EMBED
    await answer_with(service, call, body, operation)


async def rerank(service: Service, call: Call) -> None:
    body, operation = await _read_body(service, call), operations.TEI_RERANK
    if "documents" in body:
        call.dialect, operation = "openai", operations.VLLM_RERANK
    await answer_with(service, call, body, operation)


async def answer_with(service: Service, call: Call, body: Json, operation: Operation) -> None:
    require_task(service, *operation.tasks)
    await _answer(service, call, body, lambda _formatted: operation)


async def answer_any(service: Service, call: Call, body: Json, *, prefers_tei: bool) -> None:
    """Answers by the body's fields, as they are after any input formatter."""

    def choose(formatted: Json) -> Operation:
        operation = operations.operation_of(service, formatted, prefers_tei=prefers_tei)
        require_task(service, *operation.tasks)
        return operation

    await _answer(service, call, body, choose)


async def _answer(service: Service, call: Call, body: Json, choose: Callable[[Json], Operation]) -> None:
    # Selecting takes a merge out of `parameters`, and empty ones would pass for InferenceClient's.
    naming = body.copy()
    if isinstance(parameters := body.get("parameters"), dict):
        naming["parameters"] = parameters.copy()
    async with lease_selected(service, call, naming) as selection:
        lease = selection.lease
        body = await lease.formatters.format_input(body, lease.session.tokenizer)
        if not isinstance(body, dict):
            raise MalformedRequest("The input formatter must return a dict.")
        reply = await choose(body).reply(PoolingRunner(service, call, selection), body)
    await call.reply(await lease.formatters.format_output(reply))


async def _read_body(service: Service, call: Call) -> Json:
    return await read_json(await call.read(service.settings.max_request_size))
