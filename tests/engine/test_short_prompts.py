"""A short prompt gets the tokens and refusals that it would in vLLM's threads, where any other stays."""

import asyncio
import threading
from types import SimpleNamespace

import pytest
from tokenizers import processors
from vllm.renderers import TokenizeParams
from vllm.renderers.hf import HfRenderer
from vllm.tokenizers.hf import get_cached_tokenizer

from lorahost.engine.frontend.short_prompts import SHORT_PROMPT, tokenize_short_prompts_in_loop
from lorahost.engine.frontend.vllm_errors import validation_errors
from lorahost.errors import InvalidRequest
from tests.support.models import EOS, make_tokenizer

TEXT = "héllo zZ <|endoftext|> 世界"
RULES = [
    {"max_total_tokens": None},
    {"max_total_tokens": 100, "add_special_tokens": False},
    {"max_total_tokens": 100, "return_token_offsets": True},
    *({"max_total_tokens": limit} for limit in range(12, 22)),
    *(
        {"max_total_tokens": 100, "truncate_prompt_tokens": 5, "truncation_side": side}
        for side in (None, "left")
    ),
]


class Shouting(type(make_tokenizer())):
    def _encode_plus(self, text, **options):
        return super()._encode_plus(text.upper(), **options)


CHANGES = {
    "plain": lambda tokenizer: None,
    "saved with truncation": lambda tokenizer: tokenizer.backend_tokenizer.enable_truncation(3),
    "saved with padding": lambda tokenizer: tokenizer.backend_tokenizer.enable_padding(length=40),
    "splits special tokens": lambda tokenizer: setattr(tokenizer, "split_special_tokens", True),
    "has its own class": lambda tokenizer: setattr(tokenizer, "__class__", Shouting),
}


# What a renderer reads. A real one would have the model's class inspected in a new process.
CONFIG = SimpleNamespace(
    model_config=SimpleNamespace(
        renderer_num_workers=1, supports_multimodal_inputs=False, hf_config=None, enable_prompt_embeds=False
    ),
    parallel_config=SimpleNamespace(_api_process_rank=0),
)


def renderer_of(change="plain", *, is_patched):
    tokenizer = make_tokenizer()
    first = processors.TemplateProcessing("<|endoftext|> $A", special_tokens=[("<|endoftext|>", EOS)])
    tokenizer.backend_tokenizer.post_processor = first
    CHANGES[change](tokenizer)
    renderer = HfRenderer(CONFIG, get_cached_tokenizer(tokenizer))
    if is_patched:
        tokenize_short_prompts_in_loop(renderer)
    return renderer


async def rendered(renderer, prompts, rules):
    try:
        with validation_errors():
            inputs = await renderer.render_cmpl_async(prompts, TokenizeParams(**rules))
    except InvalidRequest as error:
        return str(error)
    return [one | {"arrival_time": 0} for one in inputs]


@pytest.mark.parametrize("change", CHANGES)
def test_tokens_and_refusals_are_vllms(change):
    renderers = [renderer_of(change, is_patched=is_patched) for is_patched in (True, False)]
    assert ("_tokenize_prompt" in vars(renderers[0])) == (change != "has its own class")
    cases = [(text, rules) for text in (TEXT, TEXT + "a" * SHORT_PROMPT) for rules in RULES]
    ours, vllms = (
        [asyncio.run(rendered(one, [{"prompt": text}], rules)) for text, rules in cases] for one in renderers
    )
    assert ours == vllms and {type(result) for result in ours} == {str, list}


@pytest.mark.parametrize(
    ("texts", "in_loop"),
    [(["a" * SHORT_PROMPT], True), (["a" * (SHORT_PROMPT + 1)], False), (["a", "b"], False)],
)
def test_only_a_lone_short_prompt_is_tokenised_in_the_loop(texts, in_loop, monkeypatch):
    renderer, threads = renderer_of(is_patched=True), set()
    build = renderer._build_tokens_prompt

    def noting(*arguments, **named):
        threads.add(threading.current_thread())
        return build(*arguments, **named)

    monkeypatch.setattr(renderer, "_build_tokens_prompt", noting)
    asyncio.run(rendered(renderer, [{"prompt": text} for text in texts], RULES[0]))
    assert threads and (threading.current_thread() in threads) == in_loop
