"""Tokenises a lone short prompt in the event loop, where vLLM would use three tasks and a thread.

That takes less of the loop's time than handing it over does. Only the base's tokenizer is used so: an
adapter's own may have patterns that take long on any text.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from vllm.renderers import BaseRenderer
from vllm.tokenizers.hf import ThreadSafeHFTokenizerMixin

from lorahost.engine import patch_table

# In characters, or in token ids.
SHORT_PROMPT = 1024


def tokenize_short_prompts_in_loop(renderer: BaseRenderer[Any]) -> None:
    # Other tokenizers may be written in Python, or may not be used beside the renderer's threads.
    if isinstance(renderer.tokenizer, ThreadSafeHFTokenizerMixin):
        completion = _by_size(renderer.render_cmpl, renderer.render_cmpl_async)
        patch_table.RENDER_COMPLETION.apply_to(renderer, completion)
        chat = _by_size(renderer.tokenize_prompts, renderer.tokenize_prompts_async)
        patch_table.TOKENIZE_PROMPTS.apply_to(renderer, chat)


def _by_size(
    in_loop: Callable[..., object], in_thread: Callable[..., Awaitable[object]]
) -> Callable[..., Awaitable[object]]:
    async def run(prompts: Sequence[object], *others: object, **named: object) -> object:
        if len(prompts) == 1 and _is_short(prompts[0]):
            return in_loop(prompts, *others, **named)
        return await in_thread(prompts, *others, **named)

    return run


def _is_short(prompt: object) -> bool:
    """A prompt with images or embeddings never is."""
    return (
        isinstance(prompt, dict)
        and prompt.keys() <= {"prompt", "prompt_token_ids"}
        and sum(map(len, prompt.values())) <= SHORT_PROMPT
    )
