"""Bodies with `inputs`: LMI's, and TGI's."""

from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from lorahost.api.call import Call, Framing
from lorahost.api.leases import check_one_for_each, lease_listed, together
from lorahost.api.protocols.lmi_tgi_parameters import Parameters
from lorahost.api.protocols.lmi_tgi_responses import FAILED_LMI_STREAM, Completion, ResponseBuilder
from lorahost.engine.interface import GenerationParams, Sink, Step
from lorahost.errors import InvalidRequest
from lorahost.service.resolvers.resolver import AdapterRef
from lorahost.service.service import Lease, Service
from lorahost.text import Json


@dataclass(frozen=True)
class RouteOptions:
    """What the route and the settings decide about a reply."""

    tgi: bool
    # TGI's own routes hold parameters to TGI's ranges.
    strict: bool = False
    in_array: bool = False
    streamed: bool | None = None


async def generate_text(
    service: Service,
    call: Call,
    lease: Lease,
    body: Json,
    route: RouteOptions,
    each: list[AdapterRef | None] | None,
) -> Json | list[Json] | None:
    """Returns the reply, or streams it and returns None. `each`, if given, has an adapter for every input."""
    settings, parameters = service.settings, Parameters.read(body.get("parameters"))
    if route.strict:
        parameters.check_as_tgi(zero_is_greedy="adapter_source" in (body.get("parameters") or {}))
    inputs = _inputs(body, each)
    if len(inputs) * parameters.best_of > settings.max_choices:
        raise InvalidRequest(
            f"A request may ask for option.max_choices={settings.max_choices} completions at most."
        )
    is_list = isinstance(body["inputs"], list)
    framing = _framing(service, call, body, route, is_list=is_list)
    builder = ResponseBuilder(parameters, route.tgi)
    params = parameters.generation_params(settings, tgi=route.tgi, streamed=framing is not None)

    async def begin(own: Lease, texts: list[str]) -> list[list[Completion]]:
        own.gate.expect(len(texts) * len(params))
        prompts = [await own.session.encode(text, parameters.truncate) for text in texts]
        return [[_completion(own, *pair, one) for one in params] for pair in zip(texts, prompts, strict=True)]

    async def complete(completions: list[Completion]) -> Json:
        await together(_collect(builder, completion) for completion in completions)
        return await builder.whole(completions)

    async def with_own_adapter(text: str, ref: AdapterRef | None) -> tuple[Json, str]:
        async with lease_listed(service, call, ref) as own:
            return await complete((await begin(own, [text]))[0]), own.version or "base"

    if each:
        pairs = await together(with_own_adapter(*pair) for pair in zip(inputs, each, strict=True))
        call.answered_by([version for _, version in pairs])
        return [reply for reply, _ in pairs]
    begun = await begin(lease, inputs)
    if framing:
        await _stream(call, lease, framing, builder, begun[0][0])
        return None
    replies = await together(map(complete, begun))
    return replies if is_list or route.in_array else replies[0]


def _completion(lease: Lease, text: str, prompt: list[int], params: GenerationParams) -> Completion:
    return Completion(text, lease.session.generation(prompt, params), params.sampling.get("seed"))


async def _collect(builder: ResponseBuilder, completion: Completion) -> None:
    async with aclosing(completion.generation.steps()) as steps:
        async for step in steps:
            await builder.add(completion, step)


async def _stream(
    call: Call, lease: Lease, framing: Framing, builder: ResponseBuilder, completion: Completion
) -> None:
    call.failed_stream = {} if builder.tgi else FAILED_LMI_STREAM
    sink = None
    if not lease.formatters.output and (lines := call.sink(framing)):
        # Quicker than `emit`'s encoder, which must also take any text of a caller's or a formatter's.
        sink = Sink[Step](lines.is_ready, lambda step: lines.send(to_json(builder.line(completion, step))))
    async with aclosing(completion.generation.steps(sink)) as steps:
        async for step in steps:
            await builder.pace(step)
            await call.emit(framing, await lease.formatters.format_output(builder.line(completion, step)))


def _inputs(body: Json, each: list[AdapterRef | None] | None) -> list[str]:
    given = body.get("inputs")
    inputs: list[Any] = given if isinstance(given, list) else [given]
    if not inputs or not all(isinstance(text, str) and text for text in inputs):
        raise InvalidRequest("`inputs` must be a string that is not empty, or a list of such strings.")
    if each:
        check_one_for_each(each, len(inputs))
    return inputs


def _framing(
    service: Service, call: Call, body: Json, route: RouteOptions, *, is_list: bool
) -> Framing | None:
    formatter, asked = service.settings.output_formatter, body.get("stream")
    if not isinstance(asked, bool | None):
        raise InvalidRequest("`stream` must be true or false.")
    by_default = formatter != "json" and not route.strict and not is_list
    if not next(wish for wish in (route.streamed, asked, by_default) if wish is not None):
        return None
    if is_list:
        raise InvalidRequest("A list of inputs cannot be streamed. Send one request for each.")
    return "sse" if route.tgi or wants_events(service, call) else "jsonlines"


def wants_events(service: Service, call: Call) -> bool:
    return service.settings.output_formatter == "sse" or "text/event-stream" in call.headers.get("accept", "")
