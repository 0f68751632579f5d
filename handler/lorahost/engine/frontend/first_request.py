"""The request that start-up makes, so that a server is healthy only if its model answers."""

from typing import Any

from vllm.sampling_params import SamplingParams

from lorahost.engine.frontend.request_submitter import RequestLimits, RequestSubmitter
from lorahost.engine.frontend.text_frontend import TextFrontend
from lorahost.engine.frontend.vllm_errors import validation_errors
from lorahost.engine.sample_image import sample_image


async def answer_first_request(frontend: TextFrontend, *, with_image: bool) -> None:
    """Runs a prompt and one decoding step, as each has kernels of its own. Raises what a caller would get."""
    llm = frontend.llm
    prompt: Any = {"prompt_token_ids": [0] * min(4, frontend.max_input_tokens)}
    if with_image:
        text = llm.renderer.get_mm_processor().dummy_inputs.get_dummy_text({"image": 1})
        prompt = {"prompt": text, "multi_modal_data": {"image": [sample_image()]}}
    submitter = RequestSubmitter(
        llm, None, RequestLimits(frontend.max_input_tokens, frontend.base_vocab_size, True)
    )
    # vLLM's metrics are of callers' requests.
    loggers = llm._logger_ref
    loggers[0] = None
    try:
        with validation_errors():
            (rendered,) = await llm.renderer.render_cmpl_async([prompt])
        async for _ in submitter.generate(
            rendered, SamplingParams(temperature=0, max_tokens=2, ignore_eos=True)
        ):
            pass
    finally:
        loggers[0] = llm.logger_manager
