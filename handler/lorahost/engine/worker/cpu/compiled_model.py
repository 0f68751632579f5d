"""Lets vLLM load a model that it compiled on a CPU.

After loading, vLLM calls a method that only what it compiles for a GPU has. On a CPU that fails, and it
compiles the model again at every start.
"""

from lorahost.engine import patch_table


def load_compiled_models() -> None:
    patch = patch_table.CPU_COMPILED_MODEL
    look_up = getattr(patch.check(), patch.name)

    def with_nothing_to_finalize(compiled: object, name: str) -> object:
        return (lambda _config: None) if name == "finalize_loading" else look_up(compiled, name)

    patch.apply(with_nothing_to_finalize)
