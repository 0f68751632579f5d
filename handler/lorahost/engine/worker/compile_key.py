"""Takes the model's path out of the key of vLLM's compile cache.

That path is inside the working folder, which differs between users, machines and servers on one machine.
The key still holds the model's configuration and, through `additional_config`, its quantisation.
"""

import copy

from vllm.config import ModelConfig

from lorahost.engine import patch_table


def hash_models_without_their_path() -> None:
    compute_hash = ModelConfig.compute_hash

    def without_path(config: ModelConfig) -> str:
        config = copy.copy(config)
        patch_table.HASHED_MODEL_PATH.apply_to(config, "model")
        return compute_hash(config)

    patch_table.MODEL_HASH.apply(without_path)
