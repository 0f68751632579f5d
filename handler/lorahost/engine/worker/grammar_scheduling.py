"""Lets the engine's steps go on without the sequences whose token mask is late."""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import partialmethod

from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from lorahost.engine import patch_table
from lorahost.engine.worker.remote_grammar import RemoteBackend, RemoteGrammar

# How long a step waits for all its masks together. An ordinary mask takes under a millisecond.
_WAIT_SECONDS = 0.02


def schedule_around_grammars() -> None:
    for patch, wrapper in (
        (patch_table.GRAMMAR_INIT, _grammar_init),
        (patch_table.SCHEDULE, _schedule),
        (patch_table.SCHEDULE_WAITING, _may_start),
        (patch_table.GRAMMAR_BITMASK, _grammar_bitmask),
    ):
        patch.apply(partialmethod(wrapper, getattr(patch.check(), patch.name)))


def _grammar_init(manager: StructuredOutputManager, original: Callable[..., None], request: Request) -> None:
    if manager.backend is None:
        config = manager.vllm_config
        backend = RemoteBackend(config, manager.tokenizer, config.model_config.get_vocab_size())
        patch_table.GRAMMAR_BACKEND.apply_to(manager, backend)
    original(manager, request)


def _schedule(
    scheduler: Scheduler, original: Callable[..., SchedulerOutput], *others: object, **named: object
) -> SchedulerOutput:
    """Leaves the running sequences that have no mask out of this step."""
    deadline = time.monotonic() + _WAIT_SECONDS
    for request, grammar in _with_grammars(scheduler.running):
        # Async scheduling plans a step before the last token is known, so it must expect the mask in time.
        is_ready = not grammar.is_slow if request.num_output_placeholders else grammar.has_mask(deadline)
        if not is_ready:
            # The step that is about to be planned is `current_step + 1`.
            step = max(request.next_decode_eligible_step, scheduler.current_step + 2)
            patch_table.NEXT_ELIGIBLE_STEP.apply_to(request, step)
        _end_if_failed(scheduler, request, grammar)
    return original(scheduler, *others, **named)


def _may_start(scheduler: Scheduler, original: Callable[..., bool], request: Request) -> bool:
    """Whether a waiting request may join this step."""
    if not original(scheduler, request):
        return False
    for _, grammar in _with_grammars([request]):
        if not grammar.has_mask():
            _end_if_failed(scheduler, request, grammar)
            return False
    if not (scheduler.lora_config and request.lora_request):
        return True
    # vLLM counts only this step's adapters, and would have too many when a skipped sequence returned.
    running = {one.lora_request.lora_int_id for one in scheduler.running if one.lora_request}
    return len(running | {request.lora_request.lora_int_id}) <= scheduler.lora_config.max_loras


def _grammar_bitmask(
    scheduler: Scheduler, original: Callable[..., GrammarOutput | None], step: SchedulerOutput
) -> GrammarOutput | None:
    """Takes back the token of each sequence for which async scheduling expected a mask in vain."""
    if not step.has_structured_output_requests:
        return None
    deadline = time.monotonic() + _WAIT_SECONDS
    scheduled = (scheduler.requests.get(request_id) for request_id in step.num_scheduled_tokens)
    running = [one for one in scheduled if one and one.status == RequestStatus.RUNNING]
    late = [(one, grammar) for one, grammar in _with_grammars(running) if not grammar.has_mask(deadline)]
    masks = original(scheduler, step)
    for request, grammar in late:
        # From now on it is scheduled only with its mask at hand, so this happens once.
        grammar.is_slow = True
        scheduler.running.remove(request)
        scheduler.prev_step_scheduled_req_ids.discard(request.request_id)
        scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)
    return masks


def _end_if_failed(scheduler: Scheduler, request: Request, grammar: RemoteGrammar) -> None:
    if grammar.has_failed:
        scheduler.grammar_compile_error_reqs.add(request.request_id)


def _with_grammars(requests: Iterable[Request]) -> Iterator[tuple[Request, RemoteGrammar]]:
    for request in requests:
        structured = request.structured_output_request
        if structured and isinstance(grammar := structured.grammar, RemoteGrammar):
            yield request, grammar
