"""Holds each sequence back until admission lets it in, and reports its tokens and its end.

This sits between vLLM's front end and the engine core, the first place where a request for `n` choices has
become `n` sequences, and the last where each token passes on its own.
"""

import asyncio
import hashlib
import json
from dataclasses import dataclass, field
from functools import partial

from vllm.v1.engine import EngineCoreOutputs, EngineCoreRequest, FinishReason
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from lorahost.engine import patch_table
from lorahost.engine.frontend.prefix_estimate import PrefixEstimate
from lorahost.engine.frontend.vllm_errors import validation_errors
from lorahost.engine.interface import ReportOutput, SequenceGate, SequenceRequest, TokenUsage


@dataclass
class Submission:
    """One prompt and its choices."""

    tenant: str
    gate: SequenceGate
    usage: TokenUsage
    # Whether an earlier submission has had this prompt's first choice.
    repeats_prompt: bool
    # The engine's id of each choice that has been handed over.
    ids: list[str] = field(default_factory=list)
    prefix_hashes: list[int] | None = None


@dataclass
class _Sequence:
    """One choice. `report` is set once it has been admitted."""

    submission: Submission
    is_first_choice: bool
    task: asyncio.Task[None]
    report: ReportOutput | None = None
    finished: asyncio.Event = field(default_factory=asyncio.Event)


class SequenceFeeder:
    """Takes over the engine core's methods that add and abort requests and that return outputs."""

    def __init__(self, llm: AsyncLLM) -> None:
        self._core, config = llm.engine_core, llm.vllm_config
        # By engine: how many sequences it had no room for in its last step.
        self._queued: dict[int, int] = {}
        self._states = llm.output_processor.request_states
        self._has_priorities = config.scheduler_config.policy == "priority"
        cache = config.cache_config
        tokens = (cache.num_gpu_blocks or 0) * cache.block_size if cache.enable_prefix_caching else 0
        # vLLM has added up the engines' blocks, and a prompt may go to any one of them.
        self._prefixes = PrefixEstimate(cache.block_size, tokens // config.parallel_config.data_parallel_size)
        # By our id of the request, and by the engine's id of the choice.
        self._submissions: dict[str, Submission] = {}
        self._sequences: dict[str, _Sequence] = {}
        self._add, self._abort = self._core.add_request_async, self._core.abort_requests_async
        self._next_outputs = self._core.get_output_async
        patch_table.ADD_SEQUENCE.apply_to(self._core, self._hold_back)
        patch_table.ABORT_SEQUENCES.apply_to(self._core, self._drop)
        patch_table.NEXT_ENGINE_OUTPUT.apply_to(self._core, self._count_outputs)

    @property
    def queued(self) -> int:
        return sum(self._queued.values())

    def expect(self, request_id: str, submission: Submission) -> None:
        self._submissions[request_id] = submission

    def forget(self, request_ids: set[str]) -> None:
        """Call it once these requests have finished or been aborted."""
        for request_id in request_ids & self._submissions.keys():
            self._cancel(self._submissions.pop(request_id).ids)

    async def _hold_back(self, request: EngineCoreRequest) -> None:
        if not (submission := self._submissions.get(request.external_req_id or "")):
            await self._add(request)
            return
        # No caller's own salt can give the one of another tenant.
        salt = json.dumps([submission.tenant, request.cache_salt])
        patch_table.CACHE_SALT.apply_to(request, hashlib.sha256(salt.encode()).hexdigest())
        task = asyncio.create_task(self._run(request))
        task.add_done_callback(partial(self._pass_on_failure, request.request_id))
        is_first = not submission.ids and not submission.repeats_prompt
        self._sequences[request.request_id] = _Sequence(submission, is_first, task)
        submission.ids.append(request.request_id)

    async def _run(self, request: EngineCoreRequest) -> None:
        sequence, sampling = self._sequences[request.request_id], request.sampling_params
        submission, embeddings = sequence.submission, request.prompt_embeds
        length = len(request.prompt_token_ids or ()) if embeddings is None else len(embeddings)
        wanted = SequenceRequest(
            prompt_tokens=length,
            max_tokens=(sampling and sampling.max_tokens) or 1,
            is_first_choice=sequence.is_first_choice,
            priority=request.priority if self._has_priorities else 0,
            expect_uncached=lambda: length - self._expect_cached(request, submission),
        )
        # vLLM would put it ahead of other tenants' sequences.
        patch_table.PRIORITY.apply_to(request, 0)
        async with submission.gate.admit(wanted) as sequence.report:
            with validation_errors():
                await self._add(request)
            submission.usage.prompt += length if sequence.is_first_choice else 0
            await sequence.finished.wait()

    def _expect_cached(self, request: EngineCoreRequest, submission: Submission) -> int:
        # Different images have the same token ids.
        if request.mm_features or request.prompt_embeds is not None:
            return 0
        if submission.prefix_hashes is None:
            scope = request.cache_salt, request.lora_request and request.lora_request.lora_name
            submission.prefix_hashes = self._prefixes.hashes(request.prompt_token_ids or (), scope)
        cached = self._prefixes.send(submission.prefix_hashes)
        return 0 if request.params.skip_reading_prefix_cache else cached

    def _pass_on_failure(self, sequence_id: str, task: asyncio.Task[None]) -> None:
        error, state = None if task.cancelled() else task.exception(), self._states.get(sequence_id)
        if isinstance(error, Exception) and state and state.queue:
            state.queue.put(error)

    async def _drop(self, sequence_ids: list[str]) -> None:
        # The tasks end, and so give their places to others, only after this message is on its way.
        self._cancel(sequence_ids)
        await self._abort(sequence_ids)

    def _cancel(self, sequence_ids: list[str]) -> None:
        for sequence_id in sequence_ids:
            if sequence := self._sequences.pop(sequence_id, None):
                sequence.task.cancel()

    async def _count_outputs(self) -> EngineCoreOutputs:
        outputs: EngineCoreOutputs = await self._next_outputs()
        if statistics := outputs.scheduler_stats:
            self._queued[outputs.engine_index] = statistics.num_waiting_reqs
        for output in outputs.outputs:
            if (sequence := self._sequences.get(output.request_id)) and sequence.report:
                reason = output.finish_reason
                if reason is not None and reason == FinishReason.ABORT:
                    # Not by us, so its engine is ending, as all do when one has died. vLLM would pass the
                    # tokens so far off as the answer.
                    raise EngineDeadError()
                usage, tokens = sequence.submission.usage, len(output.new_token_ids)
                cached = output.prefill_stats.num_cached_tokens if output.prefill_stats else 0
                usage.generated += tokens
                usage.cached += cached if sequence.is_first_choice else 0
                sequence.report(tokens, cached)
                if reason is not None:
                    sequence.finished.set()
        return outputs
