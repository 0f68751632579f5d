"""Tokenises a lone short prompt in the event loop, where vLLM would use three tasks and a thread.

That takes less of the loop's time than handing it over does. A lone long one goes to the thread without the
tasks. Only the base's tokenizer is used so: an adapter's own may have patterns that take long on any text.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any, TypeGuard

from transformers import TokenizersBackend
from vllm.inputs import TextPrompt, TokensPrompt
from vllm.renderers import BaseRenderer, TokenizeParams
from vllm.tokenizers.hf import ThreadSafeHFTokenizerMixin

from lorahost.engine import patch_table

# In characters, or in token ids.
SHORT_PROMPT = 1024
# The methods through which a class of transformers could change how a text is encoded.
_ENCODING = {"__call__", "_encode_plus", "_convert_encoding", "_switch_to_input_mode"}


def tokenize_short_prompts_in_loop(renderer: BaseRenderer[Any]) -> None:
    # Other tokenizers may be written in Python, or may not be used beside the renderer's threads.
    if isinstance(renderer.tokenizer, ThreadSafeHFTokenizerMixin):
        completion = _by_size(renderer.render_cmpl, renderer.render_cmpl_async, renderer._executor)
        patch_table.RENDER_COMPLETION.apply_to(renderer, completion)
        chat = _by_size(renderer.tokenize_prompts, renderer.tokenize_prompts_async, renderer._executor)
        patch_table.TOKENIZE_PROMPTS.apply_to(renderer, chat)
        if _adds_nothing_to_its_backend(renderer.tokenizer):
            patch_table.TOKENIZE_PROMPT.apply_to(renderer, _with_backend(renderer))


def _adds_nothing_to_its_backend(tokenizer: object) -> TypeGuard[TokenizersBackend]:
    """A few models' classes change a text or its tokens, as Code Llama's does."""
    own = (kind for kind in type(tokenizer).__mro__[1:] if kind not in TokenizersBackend.__mro__)
    return isinstance(tokenizer, TokenizersBackend) and not any(vars(kind).keys() & _ENCODING for kind in own)


def _with_backend(renderer: BaseRenderer[Any]) -> Callable[[TextPrompt, TokenizeParams], TokensPrompt]:
    tokenizer, through_transformers = renderer.get_tokenizer(), renderer._tokenize_prompt
    backend = tokenizer.backend_tokenizer

    def tokenize(prompt: TextPrompt, params: TokenizeParams) -> TokensPrompt:
        # transformers sets these three for each call. Any that is not as a plain call needs it is left to it.
        is_plain = not (backend.truncation or backend.padding or backend.encode_special_tokens)
        # `encode` keeps the interpreter's lock, which no long text may.
        is_short = len(prompt["prompt"]) <= SHORT_PROMPT
        if is_short and is_plain and not (tokenizer.split_special_tokens or params.return_token_offsets):
            ids = backend.encode(prompt["prompt"], add_special_tokens=params.add_special_tokens).ids
            limit = params.get_encode_kwargs().get("max_length")
            if limit is None or len(ids) < limit:
                return renderer._build_tokens_prompt(ids, prompt)
        return through_transformers(prompt, params)

    return tokenize


def _by_size(
    blocking: Callable[..., object], vllms: Callable[..., Awaitable[object]], threads: Executor
) -> Callable[..., Awaitable[object]]:
    async def run(prompts: Sequence[object], *others: object, **named: object) -> object:
        if len(prompts) != 1 or (size := _size(prompts[0])) is None:
            return await vllms(prompts, *others, **named)
        work = partial(blocking, prompts, *others, **named)
        if size <= SHORT_PROMPT:
            return work()
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    return run


def _size(prompt: object) -> int | None:
    """None for a prompt with images or embeddings."""
    if isinstance(prompt, dict) and prompt.keys() <= {"prompt", "prompt_token_ids"}:
        return sum(map(len, prompt.values()))
    return None
