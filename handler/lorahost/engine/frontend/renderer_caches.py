"""Keeps adapters' templates and tokenizers out of the caches that vLLM has for the whole process."""

from collections.abc import Callable
from functools import lru_cache
from weakref import WeakValueDictionary

from vllm.renderers import hf
from vllm.transformers_utils.processor import cached_get_processor, get_processor
from vllm.utils.func_utils import _supports_kw

from lorahost.engine import patch_table

_KEPT_PROCESSORS = 8
# By the tokenizer's `name_or_path`.
_processor_caches: WeakValueDictionary[str, Callable[..., object]] = WeakValueDictionary()


def own_processor_cache(tokenizer_name: str) -> object:
    """A cache for the image processors that are built on that tokenizer, used while the caller keeps it."""
    patch_table.PROCESSOR_CACHE.apply(_get_processor)
    _processor_caches[tokenizer_name] = cache = lru_cache(_KEPT_PROCESSORS)(get_processor)
    return cache


def _get_processor(*arguments: object, **options: object) -> object:
    name = getattr(options.get("tokenizer"), "name_or_path", "")
    cache: Callable[..., object] = _processor_caches.get(name, cached_get_processor)
    return cache(*arguments, **options)


def forget(template_or_tokenizer_name: str) -> None:
    """Drops what vLLM has cached under a template's text or a tokenizer's `name_or_path`."""
    for cache in (hf._CONTENT_FORMATS, hf._PROCESSOR_CHAT_TEMPLATES):
        for key in [key for key in list(cache) if template_or_tokenizer_name in key]:
            cache.pop(key, None)  # type: ignore[arg-type]
    # These cannot drop one entry. The first is behind `_CONTENT_FORMATS`, and the others are cheap to refill.
    hf._detect_content_format.cache_clear()
    hf._detect_developer_role_support.cache_clear()
    # Its keys are methods of a class that vLLM makes for each tokenizer, around that tokenizer.
    _supports_kw.cache_clear()
