"""The request that start-up makes, so that a server is healthy only if its model answers."""

from typing import cast

from vllm.inputs import TokensPrompt
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.core_client import MPClient

from lorahost.engine.frontend.pooling import pooling_params
from lorahost.engine.frontend.pooling_inputs import EncodedInput
from lorahost.engine.frontend.request_submitter import RequestLimits, RequestSubmitter
from lorahost.engine.frontend.text_frontend import TextFrontend
from lorahost.engine.frontend.vllm_errors import OVERFLOWED, validation_errors
from lorahost.engine.sample_image import image_prompt
from lorahost.errors import GenerationFailed


async def answer_first_request(frontend: TextFrontend, *, with_image: bool) -> None:
    """Runs a prompt and one decoding step, as each has kernels of its own, on every engine. Or pools one.

    Raises what a caller would get.
    """
    llm, longest = frontend.llm, frontend.llm.model_config.max_model_len - 1
    prompt: TokensPrompt = {"prompt_token_ids": [0] * min(4, longest)}
    if with_image:
        ids, media = image_prompt(llm.renderer.get_mm_processor())
        prompt = {"prompt_token_ids": ids, "multi_modal_data": media}
    limits = RequestLimits(longest, frontend.base_vocab_size, True)
    submitter = RequestSubmitter(llm, None, limits, frontend.grammars)
    # vLLM's metrics are of callers' requests.
    loggers = llm._logger_ref
    loggers[0] = None
    try:
        for engine in range(len(cast(MPClient, llm.engine_core).core_engines)):
            if llm.model_config.runner_type == "pooling":
                await _pool(submitter, prompt["prompt_token_ids"], engine)
                continue
            with validation_errors(AssertionError, RuntimeError):
                (rendered,) = await llm.renderer.render_cmpl_async([prompt])
            sampling = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True)
            async for _ in submitter.generate(rendered, sampling, data_parallel_rank=engine):
                pass
    finally:
        loggers[0] = llm.logger_manager


async def _pool(submitter: RequestSubmitter, ids: list[int], engine: int) -> None:
    (vector,) = await submitter.pool(
        [(ids, pooling_params(["mean"], EncodedInput(ids)))], data_parallel_rank=engine
    )
    if not vector.isfinite().all():
        raise GenerationFailed(OVERFLOWED)
