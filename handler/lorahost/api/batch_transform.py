"""SageMaker Batch Transform: /invocations with a body of JSON lines, and /execution-parameters."""

import asyncio
import io
from itertools import islice

from lorahost.api.batch_lines import Answer, Line, LineRunner, adapter_of, read_lines
from lorahost.api.call import Call
from lorahost.api.inference_routes import answer, check_model, is_plain_text, parse_body
from lorahost.api.json_body import SMALL_BODY, parse_json
from lorahost.errors import LorahostError, TooLarge
from lorahost.service.service import Service

MAX_LINES, _FEW_LINES = 200_000, 200
_CONTENT_TYPES = ("application/jsonl", "application/x-jsonl", "application/x-ndjson", "application/ndjson")
# SageMaker's own default.
_PAYLOAD_MB = 6


async def execution_parameters(service: Service, call: Call) -> None:
    await call.reply(
        {
            # The second keeps the batch full while the last lines of the first finish.
            "MaxConcurrentTransforms": 2,
            "BatchStrategy": "MULTI_RECORD",
            "MaxPayloadInMB": max(1, min(_PAYLOAD_MB, service.settings.max_request_size // 2**20)),
        }
    )


async def invocations(service: Service, call: Call) -> None:
    """Answers one request, or lines of them."""
    check_model(service, call)
    data, lines = await call.read(service.settings.max_request_size), None
    is_declared = call.headers.get("content-type", "").lower().startswith(_CONTENT_TYPES)
    is_transform = service.settings.batch_transform
    if (is_declared or is_transform or b"\n" in data.rstrip()) and not is_plain_text(call, data):
        given = (data, is_declared, is_transform)
        is_small = len(data) < SMALL_BODY and data.count(b"\n") + data.count(b"\r") < _FEW_LINES
        lines = _lines(*given) if is_small else await asyncio.to_thread(_lines, *given)
    if not lines:
        await answer(service, call, await parse_body(call, data, takes_list=service.engine.task.pools))
        return
    # Each line has its own place in the queue, its own deadline, and its own entry in the usage log.
    call.has_lines = True
    if call.deadline and not call.deadline.expired() and not call.ended_by:
        call.deadline.reschedule(None)
    answers: list[Answer] = []

    def keep(one: Answer) -> None:
        call.count_body_bytes(len(one.data))
        answers.append(one)

    with service.admission.body_of_lines(call.ticket):
        await LineRunner(service, call).run(iter(lines), keep)
    reply = b"".join(one.data + b"\n" for one in sorted(answers))
    await call.reply(reply, content_type="application/jsonlines")


def _lines(data: bytes, is_declared: bool, is_transform: bool) -> list[Line] | None:
    """The body's lines, grouped by adapter, or None if it is one request."""
    lines = read_lines(io.BufferedReader(io.BytesIO(data)), len(data))
    taken = list(islice(lines, MAX_LINES + 1))
    filled = list(islice((line.data for line in taken if line.data.strip()), 2))
    if len(filled) < 2:
        # In a job even a lone line must fail with status 200, or the whole file fails.
        are_lines = bool(filled) and (is_transform or (is_declared and b'"custom_id"' in filled[0]))
    else:
        # One request may be laid out over many lines, but then its first is not a whole object.
        are_lines = _is_object(filled[0]) or ((is_declared or is_transform) and not _is_object(data))
    if are_lines and len(taken) > MAX_LINES:
        raise TooLarge(f"The body has more than {MAX_LINES:,} lines. Split it, or lower MaxPayloadInMB.")
    return sorted(taken, key=adapter_of) if are_lines else None


def _is_object(data: bytes) -> bool:
    try:
        parse_json(data)
    except LorahostError:
        return False
    return True
