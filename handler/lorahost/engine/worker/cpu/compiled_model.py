"""Lets vLLM load a model that it compiled on a CPU.

After loading, vLLM calls a method that only what it compiles for a GPU has. On a CPU that fails, and it
compiles the model again at every start.
"""

from pathlib import Path

from vllm import envs

from lorahost.engine import patch_table


def load_compiled_models() -> None:
    patch = patch_table.CPU_COMPILED_MODEL
    look_up = getattr(patch.check(), patch.name)

    def with_nothing_to_finalize(compiled: object, name: str) -> object:
        return (lambda _config: None) if name == "finalize_loading" else look_up(compiled, name)

    patch.apply(with_nothing_to_finalize)
    # The headers are too large to keep in option.compile_cache, and take many seconds to precompile.
    # Inductor's own switch for this is part of vLLM's key.
    if any(Path(envs.VLLM_CACHE_ROOT).glob("torch_compile_cache/torch_aot_compile/*/rank_*/model")):
        patch_table.CPU_PRECOMPILED_HEADERS.apply(lambda *_, **__: None)
